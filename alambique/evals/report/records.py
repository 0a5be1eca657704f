"""What the report takes from a run's summary and scores. Checked here, so that the page can trust every type."""

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ValidationError

from alambique.config.locations import public_name
from alambique.errors import InputError
from alambique.runs import gates

# The folders of an absolute path inside a sentence.
FOLDERS = re.compile(r"(?<![^\s(\"'=])(?:~?/|[A-Za-z]:\\)(?:[^\s/\\]+[/\\])+(?=[^\s/\\])")

Text = Annotated[str, AfterValidator(lambda text: FOLDERS.sub("", text))]
Name = Annotated[str, AfterValidator(lambda text: FOLDERS.sub("", public_name(text)))]
Interval = tuple[float, float] | None


class Gate(BaseModel):
    name: Text
    task: str = ""
    data: Name | None = None
    limit: Text
    value: float | None = None
    passed: bool | None = None
    at_least: float | None = None
    at_most: float | None = None
    against: str | None = None  # a location: never shown

    @property
    def outcome(self) -> str:
        return gates.outcome(self.model_dump())


class Facts(BaseModel):
    steps: int = 0
    tokens: int = 0
    seconds: float = 0
    parameters: int | None = None
    trainable_parameters: int | None = None
    corpus: Text | None = None
    base: Name | None = None
    teacher: Name | None = None
    kept_step: int | None = None
    valid_loss: float | None = None
    valid_bpb: float | None = None
    valid_accuracy: float | None = None
    base_valid_loss: float | None = None
    base_valid_bpb: float | None = None
    sources: dict[str, dict[str, Any]] = {}
    gates: list[Gate] = []


class Leak(BaseModel):
    items: int
    share: float


class Comparison(BaseModel):
    model: Name
    difference: float
    interval: Interval = None
    verdict: str


class Score(BaseModel):
    task: str
    data: Name
    n: int | None = None
    bpb: float | None = None
    accuracy: float | None = None
    score: float | None = None
    chance: float | None = None
    interval: Interval = None
    skipped: dict[str, int] = {}
    leak: Leak | None = None
    against: Comparison | None = None
    fingerprint: str = ""

    @property
    def measure(self) -> str:
        return "bpb" if self.bpb is not None else "accuracy" if self.accuracy is not None else "score"

    @property
    def value(self) -> float | None:
        return getattr(self, self.measure)


Record = TypeVar("Record", bound=BaseModel)


def checked(kind: type[Record], stored: Any, file: Path) -> Record:
    try:
        return kind.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "a result"
        raise InputError(f"{file}: {key}: {first['msg'].lower()}. Restore the file.") from error
