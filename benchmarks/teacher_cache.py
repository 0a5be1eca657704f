"""Distilling the 1.4M student from a cached teacher, against plain cross-entropy and a live teacher.

Without --teacher it measures speed, from the 91M shape (one step of training: its weights do not matter). With a
trained --teacher and --valid it measures quality too, and what distillation gains over a twin without a teacher.
"""

import tempfile
from pathlib import Path

import harness

STUDENT, TWIN = "mangaba-nano-1m-distill", "mangaba-nano-1m"


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--teacher", type=Path)
    parser.add_argument("--valid", nargs="+", default=[])
    parser.add_argument("--tokens", type=float, default=50_000)
    parser.add_argument("--keep", type=Path, help="keep the runs in this new folder")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = given.keep or Path(scratch)
        harness.prepare(given, work)
        teacher, brief = given.teacher or work / "teacher", {"data.valid_tokens": 500} if not given.teacher else {}
        if not given.teacher:
            settings = brief | {"train.batch": 1}
            harness.alambique(
                "train", "mangaba-base-91m", "--data", given.data, "--steps", 1, "--out", teacher, settings=settings
            )
        contenders = {
            "live": (STUDENT, "--teacher", {}),
            **({} if given.teacher else {"live-int8": (STUDENT, "--teacher", {"distill.frozen": "int8"})}),
            "filling": (STUDENT, "--teacher", {"distill.cache": "true"}),
            **({} if given.teacher else {"cached": (STUDENT, "--teacher", {"distill.cache": "true"})}),
            "plain": (TWIN, "--tokenizer", {}),
        }
        speeds, runs = {}, {}
        for name, (recipe, flag, settings) in contenders.items():
            options = "--data", given.data, flag, teacher, "--tokens", given.tokens, "--out", work / name
            runs[name] = harness.alambique("train", recipe, *options, settings=brief | settings).result
            speeds[name] = harness.tokens_per_second(work / name)
            print(f"{name:10} {speeds[name]:8,.0f} tokens/s, {runs[name]['seconds']:.0f} s in all", flush=True)
        filled = runs["filling"]["teacher_cache"]
        stored = sum(file.stat().st_size for file in (work / "cache" / "teachers").rglob("*.safetensors"))
        print(f"filling: {filled['fill_seconds']:.0f} s for {filled['filled_tokens']:,} tokens")
        print(f"size: {stored / filled['filled_tokens']:.1f} bytes a token")
        if "cached" in speeds:
            print(f"ratio: cached runs at {speeds['cached'] / speeds['plain']:.0%} of plain cross-entropy's speed")
            print(f"ratio: cached runs at {speeds['cached'] / speeds['live']:.1f}x live distillation's")
        texts = [word for valid in given.valid for word in ("--text", valid)]
        for model, other in (("filling", "live"), ("live", "plain")) if texts else ():
            for result in harness.alambique("eval", work / model, *texts, "--against", work / other).result["results"]:
                against = result["against"]
                print(
                    f"ratio: {model} / {other} on {result['data']}: {result['bpb']:.4f} / {against['bpb']:.4f} = "
                    f"{result['bpb'] / against['bpb']:.4f}, difference in {against['interval']}: {against['verdict']}"
                )


if __name__ == "__main__":
    main()
