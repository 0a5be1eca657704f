"""Find the answers that their inputs contradict: those whose values should stand in the input, and do not.

Such an answer was made up, or belongs to another row. It would teach a student that the true values are none, and a
few of them make a field of spans look like one of labels.
"""

from collections import Counter
from collections.abc import Sequence

from alambique.task.example import Example
from alambique.task.fields import Path, leaves

MOSTLY, ALWAYS = 0.6, 0.97  # These shares of a field's values stand in the input.
FEWEST_WITNESSES = 30


def ungrounded(examples: Sequence[Example]) -> list[bool]:
    """Say for each example whether its input lacks most of its values of the fields that are always copied.

    A field is judged only by the rows whose other values are found. So one that is sometimes spelt in another way, as
    a city may be, never counts against a row.
    """
    rows = list(map(_found_values, examples))
    mostly = _fields_from(MOSTLY, [value for row in rows for value in row])
    rows = [[(path, found) for path, found in row if path in mostly] for row in rows]
    witnessed = []
    for row in rows:
        hits = sum(found for _, found in row)
        witnessed += [(path, found) for path, found in row if 2 * (hits - found) >= len(row) - 1 > 0]
    always = _fields_from(ALWAYS, witnessed) if len(witnessed) >= FEWEST_WITNESSES else set()
    return [sum(1 if found else -1 for path, found in row if path in always) < 0 for row in rows]


def _found_values(example: Example) -> list[tuple[Path, bool]]:
    text, values = example.prompt.text.casefold(), leaves(example.answer or "")
    return [(leaf.path, leaf.value.casefold() in text) for leaf in values if isinstance(leaf.value, str) and leaf.value]


def _fields_from(share: float, values: Sequence[tuple[Path, bool]]) -> set[Path]:
    """Return the fields that have at least this share of their values found."""
    counts = Counter(values)
    return {path for path, _ in counts if counts[path, True] >= share * (counts[path, True] + counts[path, False])}
