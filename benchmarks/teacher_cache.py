"""Distilling the 1.4M student from a cached teacher, against plain cross-entropy and a live teacher.

Without --teacher it measures speed, from the 91M shape (one step of training: its weights do not matter). With a
trained --teacher and --valid it measures quality instead, and what distillation gains over a twin without a teacher:
at equal tokens or, with --minutes, in equal time, which includes filling the cache.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import harness

CACHED, LIVE = {"distill.cache": "true"}, {"distill.cache": "false"}
ROUNDS = 8  # cached and plain runs take turns, since a shared machine's speed drifts


@dataclass(frozen=True)
class Students:
    work: Path
    teacher: Path
    data: str
    budget: tuple[str, float]
    shared: dict[str, object]

    def train(self, name: str, settings: dict[str, Any] | None) -> float:
        """Without `settings`, the twin that has no teacher. Returns tokens a second."""
        recipe = ("mangaba-nano-1m", "--tokenizer") if settings is None else ("mangaba-nano-1m-distill", "--teacher")
        options = "--data", self.data, *self.budget, "--out", self.work / name
        run = harness.alambique(
            "train", *recipe, self.teacher, *options, settings=self.shared | (settings or {})
        ).result
        speed = harness.tokens_per_second(self.work / name)
        print(f"{name:10} {speed:8,.0f} tokens/s, {run['seconds']:.0f} s in all", flush=True)
        if (filled := run.get("teacher_cache")) and filled["filled_tokens"]:
            stored = sum(file.stat().st_size for file in (self.work / "cache" / "teachers").rglob("*.safetensors"))
            cost = f"{filled['fill_seconds']:.0f} s for {filled['filled_tokens']:,} tokens"
            print(f"filling took {cost}, at {stored / filled['filled_tokens']:.1f} bytes a token")
        return speed


def compare_speed(students: Students) -> None:
    options = "--data", students.data, "--steps", 1, "--out", students.teacher
    harness.alambique("train", "mangaba-base-91m", *options, settings=students.shared | {"train.batch": 1})
    live = students.train("live", LIVE)
    students.train("live-int8", LIVE | {"distill.frozen": "int8"})
    students.train("filling", CACHED)
    rounds = [(students.train(f"cached-{n}", CACHED), students.train(f"plain-{n}", None)) for n in range(ROUNDS)]
    cached, plain = map(median, zip(*rounds, strict=True))
    print(f"ratio: cached runs at {cached / plain:.0%} of plain cross-entropy's speed, and {cached / live:.1f}x live's")


def compare_quality(students: Students, valid: list[str]) -> None:
    pairs = [("default", "plain")] if "--minutes" in students.budget else [("cached", "live"), ("live", "plain")]
    for name, settings in (("default", {}), ("live", LIVE), ("cached", CACHED), ("plain", None)):
        if any(name in pair for pair in pairs):
            students.train(name, settings)
    texts = [word for text in valid for word in ("--text", text)]
    for model, other in pairs:
        compared = harness.alambique("eval", students.work / model, *texts, "--against", students.work / other)
        for result in compared.result["results"]:
            against = result["against"]
            print(
                f"ratio: {model} / {other} on {result['data']}: {result['bpb']:.4f} / {against['bpb']:.4f} = "
                f"{result['bpb'] / against['bpb']:.4f}, difference in {against['interval']}: {against['verdict']}"
            )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--teacher", type=Path)
    parser.add_argument("--valid", nargs="+", default=[])
    parser.add_argument("--tokens", type=float, help="by default 40,000, or a million with --teacher")
    parser.add_argument("--minutes", type=float, help="with --teacher, each student's time, in place of --tokens")
    parser.add_argument("--keep", type=Path, help="keep the runs in this new folder")
    given = parser.parse_args()
    if bool(given.teacher) != bool(given.valid):
        parser.error("--teacher and --valid go together")
    with tempfile.TemporaryDirectory() as scratch:
        work = given.keep or Path(scratch)
        harness.prepare(given, work)
        if given.teacher:
            budget = ("--minutes", given.minutes) if given.minutes else ("--tokens", given.tokens or 1e6)
            compare_quality(Students(work, given.teacher, given.data, budget, {}), given.valid)
        else:
            brief: dict[str, object] = {"data.valid_tokens": 500, "train.valid_steps": 10**6}
            compare_speed(Students(work, work / "teacher", given.data, ("--tokens", given.tokens or 4e4), brief))


if __name__ == "__main__":
    main()
