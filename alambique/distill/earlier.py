"""Open the finished job that `--from` names: its task, rows, split and paid answers."""

import io
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any

from alambique.backends.reply import Reply
from alambique.data.files.finding import find_files
from alambique.data.rows.readers import read_rows
from alambique.data.rows.review_sheet import is_review
from alambique.distill.answering import answer_rows
from alambique.distill.job import STATE_FILE, Job, read_state
from alambique.distill.records import TeacherRecord
from alambique.errors import InputError
from alambique.files import atomic_file, fingerprint
from alambique.release.versions import precedence
from alambique.students.loading import open_predictor
from alambique.task.calls import is_call
from alambique.task.conflicts import input_key, is_unfixed, row_key
from alambique.task.description import Task
from alambique.task.example import Example, read_examples
from alambique.task.files import read_own_examples
from alambique.task.frame import Frame, OtherTask, learn_frame
from alambique.task.split import Split, split_examples
from alambique.teacher.journal import Journal, journal_path, read_entries
from alambique.teacher.labeller import Labeller, key_of
from alambique.teacher.provenance import with_journal_origins

JOURNALS_FILE = ".earlier.journal"  # It holds the journals of all earlier versions.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Earlier:
    job: Job
    result: dict[str, Any]
    frame: Frame
    split: Split
    unanswered: list[Example]
    comparable: bool = True  # Its student reads the inputs that the split holds.

    @staticmethod
    def open(folder: Path) -> "Earlier":
        if not (folder / STATE_FILE).is_file():
            raise InputError(f"--from {folder}: no {STATE_FILE} there. Give the --out folder of a finished distill.")
        job = Job(folder, read_state(folder), 0.0)
        if not (result := job.state.result):
            raise InputError(f"--from {folder}: that job has not finished. Run its command again first.")
        for path in (job.train, job.test, job.release, *([job.dev] if job.state.rows else [])):
            if not path.exists():
                raise InputError(f"--from {folder}: its {path.name} is missing. Restore it.")
        train, dev, test, unanswered = map(read_own_examples, (job.train, job.dev, job.test, job.unanswered))
        if job.state.rows:
            return Earlier(job, result, Frame.load(folder), Split(train, dev, test), unanswered)
        # A job of format 1 had no dev rows, no origins in its files, and no frame: its student read whole calls.
        train, test = _with_origins(train, job.labelled), _with_origins(test, job.labelled)
        frame = learn_frame(train)[0]
        split = split_examples(frame.apply(train), frame.apply(test))
        return Earlier(job, result, frame, split, [], not any(map(is_call, test)))

    @property
    def rows(self) -> list[Example]:
        return [*self.split.train, *self.split.dev, *self.split.test]

    @cached_property
    def keys(self) -> set[str]:
        return set(map(row_key, self.rows))

    @property
    def fingerprint(self) -> str:
        return fingerprint([(row.prompt.text, row.answer) for row in self.rows])

    @property
    def had_valid(self) -> bool:
        return self.job.state.settings.get("--valid", fingerprint([])) != fingerprint([])

    @property
    def next_version(self) -> str:
        major, minor, _ = precedence(self.job.state.settings["--version"])[0]
        return f"{major}.{minor + 1}.0"

    def fixes(self) -> list[str]:
        """Return the path of the job's own sheet, which people fill in where it lies, if it has any rows."""
        sheet = self.job.review
        return [str(sheet)] if sheet.is_file() and any(read_rows(find_files(str(sheet))[0], is_review)) else []

    def next_rows(self, rows: Sequence[Example]) -> list[Example]:
        """Return the rows that still lack an answer, and then `rows`, less those that only ask what is known."""
        self._warn_of_edited_answers(list(filter(is_unfixed, rows)))
        known, kept = set(self.keys), []
        for row in filterfalse(is_unfixed, rows):
            with suppress(OtherTask):  # Applying the frame leaves such a row out, and says why.
                if row.answer is None:
                    key = input_key(self.frame.read_example(row)[0])
                    if key in self.keys:
                        continue
                    known.add(key)
            kept.append(row)
        return [*(row for row in self.unanswered if row_key(row) not in known), *kept]

    def _warn_of_edited_answers(self, unfixed: Sequence[Example]) -> None:
        answers = {(row_key(row), input_key(row.answer or "")) for row in self.rows} if unfixed else set()
        for row in unfixed:
            if row.answer and (row_key(row), input_key(row.answer)) not in answers:
                problem = (
                    '%s, %s: its "answer" is not the earlier job\'s, and changes nothing. Put a fix under "corrected".'
                )
                log.warning(problem, row.row.file, row.row.place)
                return

    def answers_to(self, task: Task, test: Sequence[Example], device: str, seconds: float) -> list[str | None] | None:
        """Return the earlier student's answers to the first rows of `test`, or to all if the time allows."""
        if not self.comparable:
            log.warning("The two versions are not compared, since the earlier one read each call with its prompt.")
            return None
        with open_predictor(str(self.job.release), device) as predictor:
            return answer_rows(predictor, task, test, seconds, "earlier version's test").texts

    def teacher_on(self, test: Sequence[Example]) -> TeacherRecord | None:
        """Return the earlier teacher, with those answers to `test` that it gave."""
        if not (teacher := self.result["teacher"]):
            return None
        answers = self._teacher_answers
        unscored = [place for place, row in enumerate(test) if row_key(row) not in answers]
        facts = teacher["name"], teacher["parameters"], teacher["answers_per_second"], teacher.get("licence")
        if len(unscored) == len(test):
            return TeacherRecord(*facts, None)
        return TeacherRecord(*facts, [answers.get(row_key(row)) for row in test], unscored)

    @cached_property
    def _teacher_answers(self) -> dict[str, str | None]:
        record = self.job.state.rows and self.job.state.rows.teacher
        if not (record and record.answers and len(record.answers) == len(self.split.test)):
            return {}
        pairs, unscored = zip(map(row_key, self.split.test), record.answers, strict=True), set(record.unscored)
        return dict(pair for place, pair in enumerate(pairs) if place not in unscored)

    def copy_journals(self, job: Job) -> None:
        """Keep every earlier version's paid replies in `job`, whose successors may need them."""
        if found := list(filter(Path.is_file, (self.job.folder / JOURNALS_FILE, journal_path(self.job.labelled)))):
            with atomic_file(job.folder / JOURNALS_FILE) as scratch:
                scratch.write_bytes(b"".join(path.read_bytes() for path in found))

    def recall_replies(self, job: Job, labeller: Labeller, request: dict[str, Any]) -> None:
        """Give the labeller what the same teacher has answered before, so that none of it is asked again."""
        if not (file := job.folder / JOURNALS_FILE).is_file():
            return
        *_, settings = (each["settings"] for each in read_entries(journal_path(job.labelled)) if "settings" in each)
        del settings["--examples"]  # They change with every fix.
        replies = Journal(job.labelled, io.BytesIO(), list(read_entries(file)), settings, request).replies
        if replies:  # The teacher answered these rows with their system prompt, which the split no longer holds.
            for row in self.split.test:
                if (answer := self._teacher_answers.get(row_key(row))) is not None:
                    replies.setdefault(key_of(row.prompt), Reply(labeller.prompt.shape.as_reply(answer), True))
        labeller.journal.replies = replies | labeller.journal.replies


def _with_origins(rows: list[Example], labelled: Path) -> list[Example]:
    answered = with_journal_origins(read_examples(str(labelled))) if labelled.is_file() else []
    taught = {row_key(row) for row in answered if row.origin == "teacher"}
    return [replace(row, origin="teacher") if row_key(row) in taught else row for row in rows]
