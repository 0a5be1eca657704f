"""Choose one answer for an input that has several: a fix beats a given answer, which beats a teacher's."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from alambique.data.rows.precedence import PRECEDENCE, standing
from alambique.data.rows.review_sheet import is_review
from alambique.task.example import Example


def input_key(text: str) -> str:
    """Return what an input has in common with its copies, however they were typed."""
    return " ".join(text.casefold().split())


def row_key(row: Example) -> str:
    return input_key(row.prompt.text)


def is_from_review(row: Example) -> bool:
    return is_review(row.row.fields)


def is_unfixed(row: Example) -> bool:
    """Say whether a row of review.xlsx has nothing under `corrected`, so that it only repeats an older row."""
    return row.origin != "corrected" and is_from_review(row)


def with_one_answer(rows: Sequence[Example], keys: Collection[str]) -> list[Example]:
    """Return the rows with only the winner for each input in `keys`, in the first one's place. Later rows win ties."""
    if not keys:
        return list(rows)
    kept: dict[str | int, Example] = {}
    for number, row in enumerate(rows):
        key = found if (found := row_key(row)) in keys else number
        if (old := kept.get(key)) is None:
            kept[key] = row
        elif _rank(row) >= _rank(old):
            # A spreadsheet may have changed the input's spacing, and does not know what its answer was called.
            kept[key] = replace(row, prompt=old.prompt, answer_role=old.answer_role) if is_from_review(row) else row
    return list(kept.values())


def with_fixes(rows: Sequence[Example]) -> list[Example]:
    """Return the rows with each fix in place of the answers that it corrects. Other repeats may be votes, and stay."""
    return with_one_answer(rows, {row_key(row) for row in rows if row.origin == "corrected" or is_from_review(row)})


def without_replaced(rows: Sequence[Example]) -> list[Example]:
    """Return the rows without those whose very input has another answer that wins."""
    claims = [(row.prompt.text, _rank(row), row.answer) for row in rows if row.answer is not None]
    stands = iter(standing(claims))
    return [row for row in rows if row.answer is None or next(stands)]


def _rank(row: Example) -> int:
    return -2 if row.answer is None else -1 if is_unfixed(row) else PRECEDENCE[row.origin]
