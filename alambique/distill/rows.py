"""Sort the user's rows and a teacher's answers into training rows and test rows that neither model has seen."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from alambique.backends.answerers import decides, local_model
from alambique.data.rows.columns import OPTIONS
from alambique.data.rows.documents import Document
from alambique.errors import InputError
from alambique.evals.leaks import find_leaks
from alambique.evals.overlap import telltale
from alambique.files import fingerprint, write_text
from alambique.formatting import counted, json_lines
from alambique.models.resolve import ModelRef
from alambique.task.example import Example, read_rows_by_flag
from alambique.task.spec import AnswerShape
from alambique.teacher.labeller import Labeller
from alambique.teacher.labelling import check_teacher, label_rows
from alambique.teacher.prompt import shape_of

FEWEST_ROWS = 20
FEWEST_TEST_ROWS = 20  # With fewer of the user's labels than this, agreement on many rows says more.
MOST_TEST_ROWS = 1000
TEST_SHARE = 0.1
# Of the answers that a first student gives, alone or with each row's neighbours, these shares are learned.
CONFIDENT_SHARE, SPREAD_SHARE = 0.8, 0.93

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rows:
    data: list[Example]
    examples: list[Example]
    valid: list[Example]

    @staticmethod
    def read(specs: Mapping[str, Sequence[str]], columns: Mapping[str, str] | None) -> "Rows":
        rows = Rows(*read_rows_by_flag(specs, columns).values())
        for row in (*rows.data[:1], *rows.examples[:1]):
            with row.row.blamed():
                if row.row.column(OPTIONS, "options"):
                    raise ValueError("the row lists its own options. For such rows, use `alambique train dinah-mini`.")
        if len({_key(row) for row in (*rows.data, *rows.examples)}) < FEWEST_ROWS:
            raise InputError(f"a student needs at least {FEWEST_ROWS} different rows, and hundreds to do well.")
        return rows

    @property
    def own(self) -> list[Example]:
        """Return the rows that the user answered, apart from those of --valid."""
        return [row for row in (*self.examples, *self.data) if row.answer is not None]

    @property
    def unanswered(self) -> list[Example]:
        answered = set(map(_key, (*self.own, *self.valid)))
        return [row for row in self.data if _key(row) not in answered]

    def fingerprints(self) -> dict[str, str]:
        by_flag = {"--data": self.data, "--examples": self.examples, "--valid": self.valid}
        return {
            flag: fingerprint([(row.prompt.messages, row.answer) for row in rows]) for flag, rows in by_flag.items()
        }


@dataclass(frozen=True)
class Division:
    train: list[Example]
    test: list[Example]
    own_labels: bool = True  # If this is False, the test rows' answers are the teacher's.

    @property
    def shape(self) -> AnswerShape:
        return shape_of([*self.train, *self.test])


def divide(rows: Rows) -> Division:
    """Divide the rows that the user answered."""
    if len(set(map(_key, rows.own))) < FEWEST_ROWS:
        raise InputError(
            f"only {len(rows.own):,} of the rows have an answer. Give --teacher, or name the column of answers with "
            "--column label=NAME or --column completion=NAME."
        )
    test = rows.valid or _held_out(rows.own, _test_size(len(rows.own)))
    return Division(_without(rows.own, test), test)


def divide_with_teacher(rows: Rows, teaching: Labeller, out: Path) -> tuple[Division, dict[str, Any]]:
    """Have the teacher answer what the user did not, and return the division and the labelling's counts."""
    own, asked = rows.own, rows.unanswered
    checked = check_teacher(teaching, rows.examples or own)
    answered, counts = label_rows(teaching, rows.data, own, out)
    wanted = set(map(_key, asked))
    taught = [row for row in answered if _key(row) in wanted]
    candidates = _unseen(rows.valid or own, teaching)
    if rows.valid and len(candidates) < len(rows.valid):
        seen = len(rows.valid) - len(candidates)
        log.warning("The teacher has seen %s of --valid, which the scores leave out.", counted(seen, "row"))
    if rows.valid:
        test = candidates
    else:
        # Where the teacher supplies the bulk, the user's own labels are worth more as a test than as training.
        test = _held_out(candidates, min(max(_test_size(len(own) + len(taught)), FEWEST_TEST_ROWS), len(own) // 2))
    if not (own_labels := len(test) >= (1 if rows.valid else FEWEST_TEST_ROWS)):
        if len(taught) < FEWEST_ROWS:
            raise InputError("too few rows are left to test on, apart from those that the teacher saw. Give --valid.")
        test = _held_out(taught, _test_size(len(taught)))
    train = _without([*own, *taught], [*test, *rows.valid])
    return Division(train, test, own_labels), counts | {"examples": checked}


def with_own_answers(division: Division, rows: Rows, teaching: Labeller, out: Path) -> Division:
    """Add a first generator's surest answers to the training rows."""
    asked = rows.unanswered
    label_rows(teaching, asked, division.train, out)
    answers = zip(asked, teaching.ask([row.prompt for row in asked]), strict=True)
    made = [(replace(row, answer=each.answer), each.reply.confidence or 0.0) for row, each in answers]
    return _with_surest(division, made, CONFIDENT_SHARE)


def with_spread_labels(division: Division, rows: Rows, first: ModelRef, device: str) -> Division:
    """Add the rows that a first decision model and their neighbours label most surely."""
    from alambique.decide.model import load_decider
    from alambique.decide.propagation import spread_labels

    asked, known = rows.unanswered, [(row.prompt.text, row.answer or "") for row in division.train]
    votes = spread_labels(load_decider(first, device), known, [row.prompt.text for row in asked])
    made = [(replace(row, answer=vote[0]), vote[1]) for row, vote in zip(asked, votes, strict=True) if vote]
    return _with_surest(division, made, SPREAD_SHARE)


def _with_surest(division: Division, made: Iterable[tuple[Example, float]], share: float) -> Division:
    """Add the surest `share` of the rows. Labels are ranked one at a time, or the rare and hard ones would vanish."""
    by_label, has_labels = defaultdict(list), division.shape.kind == "label"
    for row, _ in sorted(made, key=lambda pair: -pair[1]):
        if row.answer is not None:
            by_label[row.answer if has_labels else ""].append(row)
    sure = [row for group in by_label.values() for row in group[: round(share * len(group))]]
    return replace(division, train=[*division.train, *sure])


def write_rows(path: Path, rows: Iterable[Example], as_decisions: bool) -> None:
    """Write rows so that `train` and `eval` lay them out as they would the user's own file."""

    def plain(row: Example) -> dict[str, Any]:
        if as_decisions:
            return {"text": row.prompt.text, "label": row.answer}
        if row.prompt.bare:
            return {"prompt": row.prompt.text, "completion": row.answer}
        messages = [*row.prompt.messages, {"role": "assistant", "content": row.answer}]
        return Document.of(messages, "instruction", row.prompt.variables).to_row()

    write_text(path, json_lines(map(plain, rows)))


def _key(row: Example) -> str:
    """Return what a row has in common with its copies, however they were typed."""
    return " ".join(row.prompt.text.casefold().split())


def _test_size(rows: int) -> int:
    return min(MOST_TEST_ROWS, max(int(TEST_SHARE * rows), min(2 * FEWEST_TEST_ROWS, rows // 5)))


def _held_out(rows: Sequence[Example], count: int) -> list[Example]:
    """Choose `count` different rows by their hash. A label's only row is never taken."""
    distinct = {_key(row): row for row in reversed(rows)}
    ranked = [distinct[key] for key in sorted(distinct, key=fingerprint)]
    last_of_label = {row.answer: id(row) for row in ranked} if shape_of(ranked).kind == "label" else {}
    return [row for row in ranked if last_of_label.get(row.answer) != id(row)][:count]


def _without(rows: Iterable[Example], others: Collection[Example]) -> list[Example]:
    taken = set(map(_key, others))
    if not (kept := [row for row in rows if _key(row) not in taken]):
        raise InputError("every training row is in --valid too. Validate on other rows.")
    return kept


def _unseen(rows: Sequence[Example], teaching: Labeller) -> list[Example]:
    """Return the rows that the teacher was neither shown as examples nor, as far as is known, trained on."""
    shown = set(map(_key, teaching.prompt.shots))
    teacher = teaching.teacher
    texts = [row.prompt.text if decides(teacher) else telltale(row.prompt.text, row.answer or "") for row in rows]
    leaks = find_leaks(model, [[text] for text in texts]) if (model := local_model(teacher)) else [None] * len(rows)
    seen = [leak and leak["items"] for leak in leaks]
    return [row for row, was_seen in zip(rows, seen, strict=True) if not was_seen and _key(row) not in shown]
