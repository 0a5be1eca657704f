"""RUN/log.jsonl: a line a step, each step once, however often the run was cut short."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Line = dict[str, Any]


def _lines(path: Path) -> Iterator[tuple[Line, int]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for raw in file:
            try:
                line = json.loads(raw)
            except ValueError:
                return  # torn by a kill or a full disk
            if raw.endswith(b"\n"):
                yield line, len(raw)


def read_log(path: Path) -> list[Line]:
    return [line for line, _ in _lines(path)]


def rewind_log(path: Path, step: int) -> None:
    """Forget the steps after `step`, which a resumed run takes again."""
    kept = sum(size for line, size in _lines(path) if line["step"] <= step)
    with path.open("ab") as file:
        file.truncate(kept)


def append_log(path: Path, line: Line) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(line, ensure_ascii=False) + "\n")


def sync_log(path: Path) -> None:
    """Called before a checkpoint, so that after a power cut the log is never behind it."""
    with path.open("ab") as file:
        os.fsync(file.fileno())
