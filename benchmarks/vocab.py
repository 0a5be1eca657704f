"""Does a vocabulary from `alambique vocab` cut a tuned model's time in llama.cpp, and at what cost in accuracy?

    python benchmarks/vocab.py --data SNIPS --work DIR

SNIPS is a folder with train.jsonl.gz and test.jsonl. The model is tuned on the same rows with the same recipe, with
its own vocabulary and with each adapted one; then llama-server answers the test prompts with each in turn.
Whatever is finished in DIR is kept, so the same command goes on after an interruption, also on another machine.
"""

import argparse
import gzip
import json
import random
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from harness import alambique, parser, prepare, read_log
from vocab_server import completing

from alambique.models.resolve import resolve
from alambique.task.bootstrap import paired_difference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
ORIGINAL = "original"
DEVELOPMENT_ROWS = 700
WATCHED_ROWS = 200  # This many of them are the validation set during training.
BLOCK = 10  # The models alternate after this many prompts, so that all meet the same machine noise.

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        return [json.loads(line) for line in file]


def split(data: Path, work: Path) -> None:
    """Hold development rows out of the training file, so that no setting is chosen on the test rows."""
    tested = {row["prompt"] for row in read_rows(data / "test.jsonl")}
    rows = list(
        {row["prompt"]: row for row in read_rows(data / "train.jsonl.gz") if row["prompt"] not in tested}.values()
    )
    random.Random(0).shuffle(rows)
    parts = {"development": rows[:DEVELOPMENT_ROWS], "watched": rows[:WATCHED_ROWS], "train": rows[DEVELOPMENT_ROWS:]}
    for name, part in parts.items():
        (work / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


def adapted(work: Path, model: str | Path, name: str, flags: str) -> Path:
    out = work / "bases" / name
    if not out.exists():
        alambique("vocab", model, "--data", work / "train.jsonl", "--out", out, *shlex.split(flags))
    return out


def count(model: str | Path, rows: list[Row]) -> tuple[int, int]:
    """Count the tokens of all prompts, and of all completions without their end token."""
    vocabulary = resolve(str(model)).vocabulary
    read, written = (sum(len(vocabulary.encode(row[key])) for row in rows) for key in ("prompt", "completion"))
    return read, written


def tune(arguments: argparse.Namespace, name: str, flags: str | None) -> None:
    """Adapt the model unless `flags` is None, tune it and release it."""
    work, run, release = arguments.work, arguments.work / "runs" / name, arguments.work / "releases" / name
    if not release.exists():
        model = arguments.model if flags is None else adapted(work, arguments.model, name, flags)
        passes = arguments.passes if flags is None else arguments.adapted_passes
        tokens = round(passes * sum(count(model, read_rows(work / "train.jsonl"))))
        given = "--base", model, "--data", work / "train.jsonl", "--valid", work / "watched.jsonl", "--tokens", tokens
        settings = {"lora.frozen": "int8", "data.valid_tokens": 10**6, "train.valid_steps": max(250, tokens // 4000)}
        settings |= dict(pair.split("=", 1) for pair in arguments.set)
        alambique("train", "smollm2-135m-task", *given, "--out", run, settings=settings)
        alambique("release", run, "--version", "0.1.0", "--format", "gguf", "--name", "model", "--out", release)
    show_validation_curve(run)


def show_validation_curve(run: Path) -> None:
    """Print a run's validation curve in bits per byte, which compares across vocabularies."""
    log = read_log(run)
    curve = [f"{line['step'] / log[-1]['step']:.0%}: {line['valid_bpb']:.5f}" for line in log if "valid_bpb" in line]
    print(f"{run.name}, {log[-1]['step']:,} steps. Validation bits per byte at {', '.join(curve)}")


def answer(arguments: argparse.Namespace, names: list[str], rows: list[Row]) -> dict[str, list[Row]]:
    deadline = time.monotonic() + 60 * arguments.pause_after
    files = {name: arguments.work / f"answers-{arguments.split}-{name}.jsonl" for name in names}
    done = {name: read_rows(file)[: len(rows)] if file.exists() else [] for name, file in files.items()}
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(
                completing(arguments.work / "releases" / name / "model-Q8_0.gguf", arguments.threads)
            )
            for name in names
            if len(done[name]) < len(rows)
        }
        for stop in range(BLOCK, len(rows) + BLOCK, BLOCK):
            if time.monotonic() > deadline:
                sys.exit(f"Paused before prompt {stop - BLOCK}. The same command goes on.")
            for name, complete in servers.items():
                new = [complete(row["prompt"]) for row in rows[len(done[name]) : stop]]
                done[name] += new
                with files[name].open("a") as file:
                    file.writelines(json.dumps(row) + "\n" for row in new)
    return done


def intent(text: str) -> object:
    """Return the intent in `text`, or None if it is not JSON with an intent."""
    try:
        return json.loads(text)["intent"]
    except (ValueError, LookupError, TypeError):
        return None


def report(answers: dict[str, list[Row]], rows: list[Row]) -> None:
    def column(name: str, key: str) -> np.ndarray:
        return np.array([row[key] for row in answers[name]])

    right = {name: (column(name, "text") == [row["completion"] for row in rows]).astype(float) for name in answers}
    spent = {name: column(name, "prompt_ms") + column(name, "predicted_ms") for name in answers}
    for name in answers:
        print(
            f"{name}: exact match {right[name].mean():.1%}; {column(name, 'prompt_ms').mean():.1f} ms to "
            f"read ({column(name, 'prompt_n').mean():.1f} tokens) and {column(name, 'predicted_ms').mean():.1f} ms to "
            f"answer ({column(name, 'predicted_n').mean():.1f} tokens), {column(name, 'wall_ms').mean():.1f} ms in all"
        )
        named = [intent(row["text"]) for row in answers[name]]
        right_intent = np.mean([found == intent(row["completion"]) for found, row in zip(named, rows, strict=True)])
        print(f"  right intent {right_intent:.1%}, malformed {named.count(None) / len(rows):.1%}")
        if name != ORIGINAL:
            saved = paired_difference(spent[ORIGINAL] - spent[name], spent[ORIGINAL], lower_is_better=False)
            gained = paired_difference(100 * (right[name] - right[ORIGINAL]), np.ones(len(rows)), lower_is_better=False)
            print("  time saved {:.1%} (95% interval {:.1%} to {:.1%})".format(saved["difference"], *saved["interval"]))
            print("  accuracy {:+.1f} points ({:+.1f} to {:+.1f})".format(gained["difference"], *gained["interval"]))


def count_tokens(arguments: argparse.Namespace, rows: list[Row]) -> None:
    """Compare choosing tokens by cost and by frequency, at equal budgets. This needs no training."""
    for budget in arguments.budgets:
        for by in ("cost", "frequency"):
            flags = f"--by {by} --macros {budget} --merges {budget}"
            folder = adapted(arguments.work, arguments.model, f"{by}-{budget}", flags)
            read, written = (tokens / len(rows) for tokens in count(folder, rows))
            print(
                f"by {by}, budgets of {budget}: {read:.1f} tokens a prompt, {written + 1:.1f} a completion with its end"
            )


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--data", type=Path, required=True)
    options.add_argument("--work", type=Path, required=True)
    options.add_argument("--model", default=MODEL)
    options.add_argument("--variant", action="append", metavar="NAME=FLAGS", help="flags for `alambique vocab`")
    options.add_argument("--passes", type=float, default=2, help="over the rows, with the original vocabulary")
    options.add_argument("--adapted-passes", type=float, default=4, help="with an adapted one, whose rows are shorter")
    options.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every run's recipe")
    options.add_argument("--jobs", type=int, default=1, help="models to tune at once")
    options.add_argument("--budgets", type=int, nargs="*", default=[64, 1024], help="at which to compare criteria")
    options.add_argument("--split", choices=["test", "development"], default="test")
    options.add_argument("--limit", type=int, help="prompts to answer")
    options.add_argument("--threads", type=int, default=2)
    options.add_argument("--pause-after", type=float, default=float("inf"), metavar="MINUTES", help="of answering")
    arguments = options.parse_args()
    work = arguments.work = arguments.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    prepare(arguments, work)
    split(arguments.data, work)
    variants = {ORIGINAL: None} | dict(pair.split("=", 1) for pair in arguments.variant or ["adapted="])
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(lambda name: tune(arguments, name, variants[name]), variants))
    rows = read_rows((arguments.data if arguments.split == "test" else work) / f"{arguments.split}.jsonl")[
        : arguments.limit
    ]
    report(answer(arguments, list(variants), rows), rows)
    count_tokens(arguments, rows)


if __name__ == "__main__":
    main()
