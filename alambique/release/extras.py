"""Read the files that `distill` puts beside a student: its verdict, schema and frame, and when to trust it."""

from typing import Any

from alambique.digests import read_record
from alambique.errors import InputError
from alambique.files import check_format
from alambique.models.resolve import ModelRef
from alambique.task.frame import FRAME_FILE

SCHEMA_FILE, CONFIDENCE_FILE, VERDICT_FILE = "schema.json", "confidence.json", "verdict.json"
CONFIDENCE_FORMAT = VERDICT_FORMAT = 1


def read_extras(model: ModelRef) -> dict[str, dict[str, Any]]:
    """Return the contents of whichever of these files the model's run or release holds, by file name."""
    home = model.run.path if model.run else model.folder
    names = SCHEMA_FILE, CONFIDENCE_FILE, VERDICT_FILE, FRAME_FILE
    found = {name: read_record(home / name) for name in names if (home / name).is_file()}
    if VERDICT_FILE in found:
        check_format(found[VERDICT_FILE].get("format"), VERDICT_FORMAT, home / VERDICT_FILE)
    if (confidence := found.get(CONFIDENCE_FILE)) is not None:
        check_format(confidence.get("format"), CONFIDENCE_FORMAT, home / CONFIDENCE_FILE)
        for key in ("threshold", "share", "accuracy", "target", "n"):
            if not isinstance(confidence.get(key), int | float):
                raise InputError(f"{home / CONFIDENCE_FILE}: {key} is not a number. Restore the file, or delete it.")
    return found
