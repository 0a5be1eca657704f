"""Where a run stands after its last complete step: the part of a checkpoint that is not tensors."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from alambique.errors import InputError
from alambique.files import check_format

FORMAT = 1

Figures = dict[str, Any]  # one validation: at least valid_loss


@dataclass
class State:
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    done: bool = False
    skipped: int = 0
    position: dict[str, Any] = field(default_factory=dict)  # the batch source's
    pace: dict[str, Any] = field(default_factory=dict)  # the planner's
    unlogged: dict[str, Any] | None = None  # the last step's line, until its validation is over
    validated_tenths: int = 0
    baseline: Figures | None = None
    best: Figures | None = None
    latest: Figures | None = None

    def to_metadata(self) -> dict[str, str]:
        return {"alambique": json.dumps({"format": FORMAT} | asdict(self))}

    @staticmethod
    def read(checkpoint: Path) -> "State":
        try:
            with safe_open(checkpoint, "np") as file:
                stored = json.loads(file.metadata()["alambique"])
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{checkpoint} is damaged ({error}). Restore it, or choose another --out.") from error
        check_format(stored.pop("format", None), FORMAT, checkpoint)
        return State(**stored)
