"""Read a job's rows, and split those that have answers."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from alambique.data.rows.columns import OPTIONS
from alambique.data.rows.logs import MARK
from alambique.distill.earlier import Earlier
from alambique.distill.few_rows import FEW_ROWS, split_few, with_written
from alambique.distill.records import ScoredOn
from alambique.distill.sides import extend_split, is_picked
from alambique.errors import InputError
from alambique.fields.dataset import check_lengths
from alambique.files import fingerprint
from alambique.formatting import counted
from alambique.task.calls import is_from_serve
from alambique.task.conflicts import is_from_review, is_unfixed, row_key, with_fixes
from alambique.task.example import Example, read_rows_by_flag
from alambique.task.split import Split, held_out_size, split_examples
from alambique.teacher.provenance import with_journal_origins

FEWEST_ROWS = 20
FEWEST_TEST_ROWS = 20  # With fewer of the user's labels than this, agreement on many rows says more.
FEWEST_TO_SPARE = 100  # With fewer other rows, fixes and the log of `serve` may be held out too.
REFUSED = ("other_task", "too_long")
OWN = ("given", "corrected")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rows:
    data: list[Example]
    examples: list[Example]
    valid: list[Example]
    earlier: Earlier | None = None  # Its rows are not among the others.

    @staticmethod
    def read(
        specs: Mapping[str, Sequence[str]],
        columns: Mapping[str, str] | None,
        settings: Mapping[str, Any],
        earlier: Earlier | None = None,
    ) -> "Rows":
        reading = settings.get("data.blank", "auto"), settings.get("data.join_labels", True)
        data, examples, valid = map(with_journal_origins, read_rows_by_flag(specs, columns, *reading).values())
        if earlier:
            data = earlier.next_rows(_without_refused_calls(data))
        elif not all(map(is_from_review, data)):  # The task's columns are learned from the first row.
            data = sorted((row for row in data if not is_unfixed(row)), key=is_from_review)
        rows = Rows(data, examples, valid, earlier)
        for row in (*rows.data[:1], *rows.examples[:1]):
            with row.row.blamed():
                if row.row.column(OPTIONS, "options"):
                    raise ValueError("the row lists its own options. For such rows, use `alambique train dinah-mini`.")
        check_lengths([*rows.data, *rows.examples, *rows.valid])
        return rows

    def check_enough(self) -> None:
        _check_enough(
            [*self.data, *self.examples, *self.earlier_train],
            f"a student needs at least {FEWEST_ROWS} different rows, and hundreds to do well. "
            "A --teacher that takes instructions can write more.",
        )

    @property
    def answered(self) -> list[Example]:
        """Return the rows that came with an answer, apart from those of --valid."""
        return [row for row in (*self.examples, *self.data) if row.answer is not None]

    @property
    def earlier_train(self) -> list[Example]:
        return self.earlier.split.train if self.earlier else []

    @property
    def unanswered(self) -> list[Example]:
        blank = [row for row in self.data if row.answer is None]
        answered = set(map(row_key, (*self.answered, *self.valid))) if blank else ()
        return [row for row in blank if row_key(row) not in answered]

    def fingerprints(self) -> dict[str, str | None]:
        by_flag = {"--data": self.data, "--examples": self.examples, "--valid": self.valid}
        return {"--from": self.earlier.fingerprint if self.earlier else None} | {
            flag: fingerprint([(row.prompt.messages, row.answer) for row in rows]) for flag, rows in by_flag.items()
        }

    def split(self, examples: list[Example], valid: list[Example], testable: list[Example] | None = None) -> Split:
        """Split the rows, as the student reads them. Only those that are `testable`, by default all, may be tests."""
        if earlier := self.earlier:
            if self.answered and not examples:
                raise InputError("every new row is of another task than that of --from. Leave out --from to learn it.")
            allowed = set(map(id, examples if testable is None else testable))
            # A test that the user chose stays theirs, and one of their own answers takes no teacher's.
            origins = () if valid or earlier.had_valid else {*OWN, *(row.origin for row in earlier.split.test)}
            return extend_split(
                earlier.split, examples, valid, lambda row: id(row) in allowed and row.origin in origins
            )
        usual, picked = [row for row in examples if not is_picked(row)], list(filter(is_picked, examples))
        if not picked or len(usual) < max(FEWEST_ROWS, min(len(picked), FEWEST_TO_SPARE)):
            return split_rows(with_fixes(examples), valid, testable)
        split = split_rows(usual, valid, testable and [row for row in testable if not is_picked(row)])
        return extend_split(split, picked, [], lambda row: False)

    def check_answered(self) -> None:
        _check_enough(
            [*self.answered, *self.earlier_train],
            f"only {len(self.answered):,} of the rows have an answer. Give --teacher, or name the column of answers "
            "with --column label=NAME or --column completion=NAME.",
        )


def _without_refused_calls(rows: list[Example]) -> list[Example]:
    """Drop what `serve` logged as not for its student. Another tool_choice, for one, shows in nothing else."""
    kept = [row for row in rows if not (is_from_serve(row) and row.row.fields[MARK].get("reason") in REFUSED)]
    if dropped := len(rows) - len(kept):
        log.warning("Left out %s that serve found to be of another task, or too long.", counted(dropped, "call"))
    return kept


def _check_enough(rows: Sequence[Example], problem: str) -> None:
    keys: set[str] = set()
    for row in rows:
        keys.add(row_key(row))
        if len(keys) >= FEWEST_ROWS:
            return
    raise InputError(problem)


def split_rows(examples: list[Example], valid: list[Example], testable: list[Example] | None = None) -> Split:
    """Split the rows. The test is of the user's own answers if enough of those are `testable`."""
    if written := [row for row in examples if row.origin == "written"]:
        real = [row for row in examples if row.origin != "written"]
        are_few = len(real) < min(max(len(written), FEWEST_ROWS), FEW_ROWS)
        return with_written((split_few if are_few else split_rows)(real, valid, testable), written)
    own = [row for row in (examples if testable is None else testable) if row.origin in OWN]
    # Where a teacher supplies the bulk, the user's own labels are worth more as a test than as training.
    size = min(max(held_out_size(len(examples)), FEWEST_TEST_ROWS), len(own) // 2)
    if len(own) == len(examples):
        split = split_examples(examples, valid)
    elif size >= FEWEST_TEST_ROWS:
        split = split_examples(examples, valid, own, size)
    else:
        taught = [row for row in examples if row.origin not in OWN]
        if not valid and len(taught) < FEWEST_ROWS and testable is not None and len(own) < FEWEST_ROWS:
            raise InputError("too few rows are left to test on, apart from those that the teacher saw. Give --valid.")
        split = split_examples(examples, valid, taught if len(taught) >= FEWEST_ROWS else own)
    kept = len(split.train) + len(split.dev) + (0 if valid else len(split.test))
    if left_out := len(examples) - kept:
        log.info("Left out %s, as near-copies of dev or test rows.", counted(left_out, "row"))
    return split


def scored_on(test: Sequence[Example]) -> ScoredOn:
    origins = Counter(row.origin for row in test)
    return "written" if origins["written"] else "agreement" if origins["teacher"] else "labels"
