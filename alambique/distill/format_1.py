"""Migrate a job of format 1, which had one student and no dev rows."""

import logging
from pathlib import Path
from typing import Any

from alambique.distill.records import State

KEPT_FOLDER = "format-1"

log = logging.getLogger(__name__)


def upgraded(stored: dict[str, Any], folder: Path) -> State:
    """Return the state. A finished job keeps its result, and another begins again with its teacher's answers."""
    stages = stored["stages"]
    if "release" not in stages:
        return State(stored["settings"])
    rows, scores, release = stages["rows"], stages["scores"], folder / "release"
    files = [file for pattern in ("*.gguf", "*.onnx", "*.safetensors") for file in release.glob(pattern)]
    shipped = {"file": str(files[0]), "bytes": files[0].stat().st_size} if files else {"file": None, "bytes": 0}
    result = scores | {key: rows[key] for key in ("kind", "scored_on", "rows", "labelling")}
    result |= {
        "teacher": rows["teacher"] and {key: value for key, value in rows["teacher"].items() if key != "scores"},
        "student": scores["student"] | shipped,
        "recipe": rows["student"]["recipe"],
        "seconds": stages["release"]["seconds"],
        "advice": [
            "This job was scored without baselines, on the rows that set its threshold. Run it with a new --out."
        ],
        "baselines": [],
        "candidates": [],
        "fields": [],
        "reason": None,
    }
    return State(stored["settings"], stored["seconds"], result=result)


def set_old_work_aside(folder: Path) -> None:
    """Move what an unfinished job of format 1 had trained out of the way. It was validated on its test rows."""
    if (folder / "dev.jsonl").exists() or not (folder / "train.jsonl").exists():
        return
    names = (
        "student",
        "first",
        "vocab",
        "shrunk",
        "release",
        "own.jsonl",
        "train.jsonl",
        "test.jsonl",
        "predictions.jsonl",
    )
    (folder / KEPT_FOLDER).mkdir(exist_ok=True)
    for name in names:
        if (folder / name).exists():
            (folder / name).rename(folder / KEPT_FOLDER / name)
    log.warning(
        "This job was begun without dev rows, so it trains anew. Its work so far is in %s.", folder / KEPT_FOLDER
    )
