"""Run `distill` with its default settings on public tasks, beside TF-IDF with an SVM and a CRF.

DATA holds snips/ and tasks/NAME/, each with train and test files in JSON lines. Each student is scored on the test
split through `alambique predict` on its release, by a scorer of this file's own. `snips:500` is a seeded sample of 500
training rows. What is in the work folder is reused.
"""

import gzip
import json
import random
import runpy
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peer_classic
from harness import alambique, parser
from sacrebleu import sentence_chrf

TASKS = {
    "snips": "exact", "snips:500": "exact", "hwu64": "exact", "lener-br": "F1", "wnut17": "F1", "banking77": "exact",
    "told-br": "exact", "goemotions": "F1", "sgd-calls": "exact", "disfl-qa": "chrF",
}  # fmt: skip
TIMED_ROWS, JOINED = 300, 8

Row = tuple[str, Any]


def read(data: Path, task: str, split: str) -> list[dict[str, Any]]:
    name, _, count = task.partition(":")
    file = next((data / name if name == "snips" else data / "tasks" / name).glob(f"{split}.jsonl*"))
    rows = list(map(json.loads, (gzip.decompress if file.suffix == ".gz" else bytes)(file.read_bytes()).splitlines()))
    return random.Random(0).sample(rows, int(count)) if count and split == "train" else rows


def pair(row: dict[str, Any]) -> Row:
    answer = row.get("completion", row.get("label", row.get("labels")))
    return row.get("prompt", row.get("text")), json.loads(answer) if str(answer).startswith('{"') else answer


def values(answer: Any, field: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(answer, dict) and answer.keys() == {"name", "value"}:
        yield f"{field}.{answer['name']}", answer["value"]
    elif isinstance(answer, dict):
        yield from (value for key, inner in answer.items() for value in values(inner, f"{field}.{key}"))
    elif isinstance(answer, list):
        yield from (value for item in answer for value in values(item, field))
    elif answer is not None:
        yield field, str(answer)


def score(metric: str, got: list[Counter], wanted: list[Counter]) -> float:
    pairs = list(zip(got, wanted, strict=True))
    if metric == "exact":
        return 100 * statistics.mean(ours == theirs for ours, theirs in pairs)
    if metric == "F1":
        return 200 * sum((a & b).total() for a, b in pairs) / sum(a.total() + b.total() for a, b in pairs)
    return statistics.mean(sentence_chrf(next(iter(a), ("", ""))[1], [next(iter(b))[1]]).score for a, b in pairs)


def bags(answers: list[Any]) -> list[Counter]:
    return [Counter(values(answer)) for answer in answers]


def write(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path


def speed(release: Path, texts: list[str]) -> tuple[float, float]:
    """Return the median milliseconds of one request on one thread, and the rows a second in bulk."""
    load, times = runpy.run_path(str(release / "predict.py"))["load"], []
    alone = load(release, threads=1)
    for text in texts[:TIMED_ROWS]:
        started = time.perf_counter()
        alone.predict([text])
        times.append(time.perf_counter() - started)
    together, started = load(release), time.perf_counter()
    together.predict(texts[TIMED_ROWS:])
    return 1000 * statistics.median(times), len(texts[TIMED_ROWS:]) / (time.perf_counter() - started)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--data", type=Path, required=True)
    options.add_argument("--work", type=Path, required=True)
    options.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    options.add_argument("--minutes", type=float, default=5)
    options.add_argument("--size", help="passed on to distill")
    options.add_argument("--split", default="test", help="choose settings with valid, never with test")
    options.add_argument("--no-peer", action="store_true")
    arguments = options.parse_args()
    print("| task | metric | peer | student | seconds | release | ms a request | rows a second | coverage, right |")
    for task in arguments.tasks:
        name = "-".join(map(str, [*task.split(":"), arguments.split, arguments.minutes, arguments.size or "any"]))
        (folder := arguments.work / name).mkdir(parents=True, exist_ok=True)
        train, test = (read(arguments.data, task, split) for split in ("train", arguments.split))
        files = write(folder / "rows.jsonl", train), write(folder / "held-out.jsonl", test)
        flags = "--minutes", arguments.minutes, *(["--size", arguments.size] if arguments.size else [])
        job = alambique("distill", "--data", files[0], "--valid", files[1], *flags, "--out", folder / "job").result
        (texts, answers), release, metric = zip(*map(pair, test), strict=True), Path(job["release"]), TASKS[task]

        def predicted(file: Path, release: Path = release) -> list[Counter]:
            alambique("predict", release, "--data", file, "--out", out := file.with_suffix(".answers.jsonl"))
            return bags([json.loads(line)["prediction"] for line in out.read_text("utf-8").splitlines()])

        wanted, peer = bags(list(answers)), ""
        if metric == "chrF":
            peer = f"{score(metric, bags(list(texts)), wanted):.1f}, a copy"
        elif not arguments.no_peer:
            known, right = zip(*map(pair, train), strict=True)
            peer = f"{score(metric, peer_classic.answer(known, bags(list(right)), texts), wanted):.1f}"
        size, sure = sum(file.stat().st_size for file in release.iterdir() if file.is_file()), job["confidence"]
        timed = "{:.1f} | {:,.0f}".format(*speed(release, list(texts))) if (release / "predict.py").exists() else " | "
        cells = task, metric, peer, f"{score(metric, predicted(files[1]), wanted):.1f}", f"{job['seconds']:.0f}"
        trusted = f"{sure['share']:.0%}, {sure['accuracy']:.1%}" if sure else "none"
        print(f"| {' | '.join(cells)} | {size / 1e6:.1f} MB | {timed} | {trusted} |", flush=True)
        if task == "lener-br":
            starts = range(0, len(texts), JOINED)
            file = write(folder / "joined.jsonl", [{"prompt": " ".join(texts[at : at + JOINED])} for at in starts])
            whole = [sum(wanted[at : at + JOINED], Counter()) for at in starts]
            print(
                f"| {task}, {JOINED} rows joined | {metric} | | {score(metric, predicted(file), whole):.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
