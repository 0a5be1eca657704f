"""Split a job that has few real rows, and add written ones. Those are held out only if no real row is left for it."""

from collections.abc import Sequence
from math import ceil

from alambique.files import fingerprint
from alambique.task.example import Example
from alambique.task.split import FEWEST_ROWS, Drawing, Split, apart_from, held_out_size, split_examples

FEW_ROWS = 200  # From here on, the usual split holds out as many.
TEST_SHARE, DEV_SHARE = 0.4, 0.3  # Written rows do the training, and the other real ones show the teacher their style.


def split_few(real: Sequence[Example], valid: Sequence[Example], testable: Sequence[Example] | None = None) -> Split:
    """Hold out most of the real rows. Any side may be empty, until `with_written` fills it."""
    rows = sorted(apart_from(valid, real), key=lambda row: fingerprint(row.prompt.text))
    distinct = [rows[at] for at in Drawing([row.prompt.text for row in rows]).draw(range(len(rows)), len(rows), True)]
    allowed = set(map(id, real if testable is None else testable))
    taught = [row for row in distinct if row.origin == "teacher"]
    own = [row for row in distinct if row.origin != "teacher" and id(row) in allowed]
    size = min(FEWEST_ROWS, ceil(TEST_SHARE * len(distinct)))
    test = list(valid) or (own if len(own) >= size else [*taught, *own] or distinct)[:size]
    others = [row for row in reversed(distinct) if not any(row is each for each in test)]
    dev = others[: min(FEWEST_ROWS, ceil(DEV_SHARE * len(distinct)))]
    return Split(apart_from([*dev, *test], rows), dev, test)


def with_usual_sizes(split: Split, keeps_test: bool) -> Split:
    """Give held-out rows back to training, for a job whose written rows did not come."""
    size = max(1, held_out_size(len(split.train) + len(split.dev) + (0 if keeps_test else len(split.test))))
    test, spare = (split.test, []) if keeps_test else (split.test[:size], split.test[size:])
    return Split([*split.train, *split.dev[size:], *spare], split.dev[:size], test)


def with_written(split: Split, written: Sequence[Example]) -> Split:
    """Return the split with written rows among those that train."""
    if written and not (split.dev and split.test):
        drawn = split_examples(apart_from([*split.train, *split.dev], written), split.test)
        split = Split(split.train, split.dev or drawn.dev, drawn.test)
    return Split([*split.train, *apart_from([*split.dev, *split.test], written)], split.dev, split.test)
