"""Keep the folder of a `distill` command: which stages are done, what they found, and the time that they took."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from alambique.digests import read_record, write_record
from alambique.distill.format_1 import upgraded
from alambique.distill.records import State
from alambique.errors import InputError
from alambique.files import PARTIAL, check_can_be_folder, check_format, locked, remove_partials

FORMAT = 2
STATE_FILE, LOCK_FILE = "distill.json", ".lock"
_STATE = TypeAdapter(State)

# A flag may be corrected until a stage that depends on it has been stored.
_TEACHER_FLAGS = ("--teacher", "--api-model", "--system", "--max-requests", "--write")
_ROWS_FLAGS = ("--data", "--examples", "--valid", *_TEACHER_FLAGS, "--labels, --schema or --tools", "--task", "--from")
_STUDENT_FLAGS = ("--base", "--size", "--minutes", "--quant", "--format", "--set")
_RELEASE_FLAGS = ("--version", "--accuracy")

log = logging.getLogger(__name__)


class Job:
    def __init__(self, folder: Path, state: State, started: float) -> None:
        self.folder, self.state, self._since = folder, state, started
        self.labelled, self.train, self.dev, self.test, self.unanswered, self.predictions = (
            folder / f"{name}.jsonl" for name in ("labelled", "train", "dev", "test", "unanswered", "predictions")
        )
        self.candidates, self.student, self.release = (folder / name for name in ("candidates", "student", "release"))
        self.sample = self.candidates / "sample.jsonl"
        self.report, self.review = folder / "report.html", folder / "review.xlsx"

    @property
    def seconds(self) -> float:
        """Return the time that counts against --minutes, over all invocations."""
        return self.state.seconds + time.monotonic() - self._since

    @property
    def trained_on(self) -> Path:
        """Return train.jsonl, or the sample that stands in for it when the minutes are too few for all its rows."""
        return self.sample if self.sample.exists() else self.train

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        self.save()
        try:
            yield
        finally:
            self._since = time.monotonic()

    def save(self) -> None:
        self.state.seconds, self._since = self.seconds, time.monotonic()
        write_record(self.folder / STATE_FILE, {"format": FORMAT} | _STATE.dump_python(self.state, mode="json"))


def read_state(folder: Path) -> State:
    stored = read_record(file := folder / STATE_FILE)
    if stored.get("format") == 1:
        return upgraded(stored, folder)
    check_format(stored.get("format"), FORMAT, file)
    try:
        return _STATE.validate_python(stored)
    except ValidationError as error:
        raise InputError(f"{file}: {error.errors()[0]['loc'][0]} is damaged. Restore the file.") from error


@contextmanager
def open_job(folder: Path, settings: Mapping[str, Any], started: float) -> Iterator[Job]:
    """Begin a job in `folder`, or resume the one that was begun there with the same `settings`, keyed by flag."""
    check_can_be_folder(folder)
    exists, ours = (folder / STATE_FILE).exists(), (LOCK_FILE, PARTIAL)
    if not exists and folder.is_dir() and any(not each.name.startswith(ours) for each in folder.iterdir()):
        raise InputError(
            f"{folder} is not empty and has no {STATE_FILE}. Nothing is overwritten: choose another --out."
        )
    with locked(folder / LOCK_FILE, f"{folder} is in use by another process. Wait for it, or choose another --out."):
        remove_partials(folder)
        state = read_state(folder) if (folder / STATE_FILE).exists() else State()
        _check_same(folder, state, settings)
        state.settings, state.seconds = dict(settings), state.seconds if state.rows or state.result else 0.0
        job = Job(folder, state, started)
        if state.result:
            yield job
            return
        job.save()
        try:
            yield job
        finally:
            job.save()


def _check_same(folder: Path, state: State, settings: Mapping[str, Any]) -> None:
    begun = state.result or state.running or any(each.score is not None for each in state.standings)
    fixed = [
        *_ROWS_FLAGS * bool(state.rows or state.result),
        *_STUDENT_FLAGS * bool(begun),
        *_RELEASE_FLAGS * bool(state.result),
    ]
    for flag in fixed:
        if flag in state.settings and state.settings[flag] != settings.get(flag):
            kept = f" Its teacher's answers can be reused: give --data {folder / 'labelled.jsonl'}."
            raise InputError(
                f"{folder} was begun with another {flag}. Undo the change to go on, or choose another --out."
                + (kept if (folder / "labelled.jsonl").exists() else "")
            )
    if not begun:
        state.standings = []
