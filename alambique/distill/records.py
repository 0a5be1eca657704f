"""Define what each stage of a job finds. distill.json stores these, and `distill --json` prints the last."""

from dataclasses import dataclass, field
from typing import Any, Literal

from alambique.students.protocol import Candidate, Standing
from alambique.task.description import Task
from alambique.task.metrics import FieldScore, Metric
from alambique.task.threshold import Coverage

ScoredOn = Literal["labels", "agreement", "written"]


@dataclass(frozen=True)
class TeacherRecord:
    name: str
    parameters: int | None
    answers_per_second: float | None
    licence: str | None
    answers: list[str | None] | None  # These are to the test rows, if those have the user's own answers.
    unscored: list[int] = field(default_factory=list)  # These test rows were not reached, or the server failed on them.


@dataclass(frozen=True)
class RowsRecord:
    task: Task
    scored_on: ScoredOn
    counts: dict[str, int]
    digests: dict[str, str]  # These are of the files that were written, by name.
    schema: dict[str, Any] | None
    teacher: TeacherRecord | None = None
    labelling: dict[str, Any] | None = None
    schema_is_declared: bool = False  # Then the next version keeps it.
    previous: list[str | None] | None = None  # These are the earlier version's answers to the first test rows.


@dataclass(frozen=True)
class Entry:
    """One line of a table of scores."""

    name: str
    score: float | None
    parameters: int | None = None
    seconds: float | None = None
    chosen: bool = False


@dataclass(frozen=True)
class StudentRecord:
    metric: Metric
    score: float
    interval: list[float] | None
    n: int
    exact: float | None  # This share of the answers is wholly right. Under chrF there is none.
    parameters: int
    answers_per_second: float
    training_score: float
    file: str
    bytes: int
    sha256: str
    file_scored: bool  # If this machine cannot run the file, the weights that it was made from were scored.


@dataclass(frozen=True)
class Verdict:
    student: StudentRecord
    teacher: dict[str, Any] | None
    against_teacher: dict[str, Any] | None
    baselines: list[Entry]
    candidates: list[Entry]
    fields: list[FieldScore]
    confidence: Coverage | None
    accuracy: float  # Sure answers were to reach this.
    good_enough: bool
    reason: str | None  # This says why it is not good enough.
    scored_on: ScoredOn
    advice: list[str]
    against_previous: dict[str, Any] | None = None


@dataclass
class State:
    settings: dict[str, Any] = field(default_factory=dict)  # These are the flags, or hashes of them.
    seconds: float = 0.0
    rows: RowsRecord | None = None
    running: Candidate | None = None
    standings: list[Standing] = field(default_factory=list)
    winner: Standing | None = None
    verdict: Verdict | None = None
    result: dict[str, Any] | None = None
