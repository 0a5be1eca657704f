"""Define what differs between kinds of student, so that the contest never asks which kind it has."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

from alambique.config.contest import Contest
from alambique.config.loading import build_contest, read_table
from alambique.models.resolve import ModelRef
from alambique.recipes.builtin import CONTEST_FILE
from alambique.runtime.prediction import Predictor
from alambique.task.description import Task
from alambique.task.example import Example

ShippedAs = Literal["onnx", "gguf"]
# If a field student could score no more than this, it cannot write many of the answers.
LOW_CEILING = {"accuracy": 0.9, "f1": 0.9, "chrf": 0.85}
FEWEST_TO_TEACH = 50
Settings = dict[str, Any]  # It maps a recipe's dotted keys to their values.


@dataclass(frozen=True)
class Wishes:
    """Holds what the user asked of the student."""

    minutes: float
    format: ShippedAs | None = None
    base: ModelRef | None = None
    size: int | None = None
    quant: str | None = None
    device: str = "auto"
    overrides: Settings = field(default_factory=dict)
    licence: Path | None = None

    @cached_property
    def contest(self) -> Contest:
        return build_contest(read_table(CONTEST_FILE), self.overrides)

    @property
    def is_offline(self) -> bool:
        return self.overrides.get("fields.encoder") is False


@dataclass(frozen=True)
class Brief:
    task: Task
    wishes: Wishes
    train: Sequence[Example]
    unanswered: Sequence[Example]
    folder: Path  # Each candidate's run is a folder in this one.
    dev_rows: int = 0
    train_file: Path = Path()

    @property
    def can_teach(self) -> bool:
        """Say whether so many rows lack an answer that one student should answer them for another."""
        return len(self.unanswered) >= FEWEST_TO_TEACH

    @cached_property
    def is_english(self) -> bool:
        """Say whether nearly all of the text is English. Rows are joined, since one short row says little."""
        import py3langid

        texts = [row.prompt.text[:300] for row in self.train[:: 1 + len(self.train) // 400]]
        found = [py3langid.classify(" ".join(texts[start : start + 5]))[0] for start in range(0, len(texts), 5)]
        return found.count("en") >= 0.9 * len(found)


@dataclass(frozen=True)
class Candidate:
    name: str
    student: str  # This is its kind's name.
    recipe: str
    settings: Settings
    minutes: float | None = None
    base: str | None = None
    teacher: str | None = None  # This run gives it logits.
    data: tuple[str, ...] = ()  # These files hold rows beside those of train.jsonl.
    competes: bool = True  # One that is over --size, or in another format, only teaches.


@dataclass(frozen=True)
class Standing:
    candidate: Candidate
    score: float | None  # This is on the dev rows. It is None if the candidate could not be trained.
    parameters: int = 0
    seconds: float = 0.0
    ceiling: float = 1.0  # No student of its kind could score more, since it cannot write the other answers.
    ended_by_clock: bool = False
    curve: list[list[float]] = field(default_factory=list)  # It holds numbers of rows, each with its dev score.
    loss: float | None = None  # It is given where it can be compared between candidates.
    rows: int = 0  # The score is on this many of the first dev rows.
    parts: list[str] = field(default_factory=list)  # These models were worth joining in it.

    @property
    def title(self) -> str:
        name = self.candidate.name
        return (
            f"{name} + linear" if len(self.parts) > 1 else name + " (not kept)" * (self.parts == ["linear"] != [name])
        )


@dataclass(frozen=True)
class Export:
    quants: tuple[Any, ...] = ()
    int8: bool = True


class Student(Protocol):
    name: str
    format: ShippedAs

    def check(self, task: Task | None, wishes: Wishes) -> bool:
        """Say whether this kind may take part, and refuse what would fail later. Unanswered rows have no task yet."""

    def sample(self, wishes: Wishes) -> Candidate:
        """Return a candidate like those that it will propose, on which --set can be checked before there are rows."""

    def propose(self, brief: Brief, standings: Sequence[Standing], seconds: float) -> Candidate | None:
        """Return the next candidate that is worth some of the `seconds` left, or None."""

    def exports(self, wishes: Wishes) -> list[Export]:
        """Return the ways to release it, from the fewest bits to the most."""

    def owns(self, model: ModelRef) -> bool: ...

    def open(self, model: ModelRef, device: str, longest: int | None = None) -> AbstractContextManager[Predictor]:
        """Load a run or a release. No answer is expected to have more than `longest` bytes."""

    def shipped(self, release: Path, longest: int) -> tuple[Path, AbstractContextManager[Predictor] | None]:
        """Return the file that users run, and that very file as a predictor if this machine can run it."""
