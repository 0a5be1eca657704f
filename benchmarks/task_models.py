"""Make and score the teachers and students of the distillation benchmarks. What is in the work folder is reused."""

import argparse
import gzip
import json
import random
from pathlib import Path
from typing import Any

import numpy as np
from harness import alambique

from alambique.task.bootstrap import paired_difference
from alambique.task.metrics import Grades

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M@93efa2f097d58c2a74874c7e644dbc9b0cee75a2"

Row = dict[str, Any]


def parser(description: str | None) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    found.add_argument("--work", type=Path, required=True, help="a folder for the models; the same command resumes")
    return found


def read_rows(path: Path) -> list[Row]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def shuffled(rows: list[Row]) -> list[Row]:
    return random.Random(0).sample(rows, len(rows))


def write_rows(path: Path, rows: list[Row]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def distilled(data: Path, out: Path, minutes: float, *flags: object) -> dict[str, Any]:
    result = alambique("distill", "--data", data, "--minutes", minutes, "--out", out, *flags).result
    student, rows = result["student"], result["rows"]["train"]
    print(
        f"{out.name}: {student['parameters']:,} parameters from {rows:,} rows in {result['seconds']:.0f} s", flush=True
    )
    return result


def marks(name: str, model: object, test: Path, work: Path, task: str = "--answers") -> np.ndarray:
    """Print a model's score on the test rows, and return which of them it gets right."""
    if not (predictions := work / f"{name}.predictions.jsonl").exists():
        alambique("eval", model, task, test, "--predictions", predictions)
    right = np.array([row["correct"] for row in read_rows(predictions)], float)
    print(
        f"{name}: {Grades('accuracy', right, np.ones(len(right)), right).score()} of {len(right):,} test rows",
        flush=True,
    )
    return right


def show_difference(what: str, first: np.ndarray, second: np.ndarray) -> None:
    found = paired_difference(first - second, np.ones(len(first)), lower_is_better=False)
    low, high = found["interval"]
    print(
        f"{what}: {100 * found['difference']:+.1f} points (paired 95% interval {100 * low:+.1f} to {100 * high:+.1f})"
    )
