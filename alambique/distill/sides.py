"""Add rows to a split that exists. Its rows keep their sides, so that two versions can be compared on its test."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence

from alambique.distill.conforming import conformed
from alambique.formatting import counted
from alambique.task.calls import is_from_serve
from alambique.task.conflicts import row_key, with_one_answer
from alambique.task.example import Example
from alambique.task.fields import parse_structure
from alambique.task.split import DEV_SHARE, MOST_ROWS, TEST_SHARE, Drawing, Split, rank_of

SIDES = ("train", "dev", "test")

log = logging.getLogger(__name__)


def is_picked(row: Example) -> bool:
    """Say whether a row is there because a model found it hard. Such rows are no fair sample to score on."""
    return row.origin == "corrected" or is_from_serve(row)


def extend_split(
    split: Split, rows: Sequence[Example], valid: Sequence[Example], may_test: Callable[[Example], bool]
) -> Split:
    """Return the split with `rows` in it, and with `valid` in its test.

    A row whose input is there already may replace that one's answer. Dev and test take their usual shares of the rest.
    """
    old = [*split.train, *split.dev, *split.test]
    before = {row_key(row): (side, row) for side in SIDES for row in getattr(split, side)}
    testable, wanted = {row_key(row) for row in rows if may_test(row)}, set(map(row_key, valid))
    held_out = {key for key, (side, _) in before.items() if side != "train"}
    added = conformed([*(row for row in rows if not (is_from_serve(row) and row_key(row) in held_out)), *valid], old)
    keys = set(map(row_key, added))
    sides: dict[str, list[Example]] = {side: [] for side in (*SIDES, "new")}
    changed = Counter[str]()
    for row in with_one_answer([*old, *added], keys):
        side, was = before.get(key := row_key(row), ("new", row))
        sides[side].append(row)
        changed[side] += key in keys and _value(row) != _value(was)
    new = _place(sides, wanted, testable)
    _report(changed, new)
    return Split(sides["train"], sorted(sides["dev"], key=rank_of)[::-1], sorted(sides["test"], key=rank_of))


def _value(row: Example) -> object:
    return row.answer if (value := parse_structure(row.answer or "")) is None else value


def _place(sides: dict[str, list[Example]], wanted: set[str], testable: set[str]) -> dict[str, list[Example]]:
    """Move the new rows to their sides, and return them by side, with those that were left out."""
    new = sorted(sides.pop("new"), key=rank_of)
    drawing = Drawing([row.prompt.text for row in (*new, *sides["dev"], *sides["test"], *sides["train"])])
    groups, placed = drawing.groups, dict[int, str]()
    drawing.take(range(len(new), len(groups)))

    def hold_out(side: str, places: Sequence[int], share: float) -> None:
        room = min(int(share * len(places)), MOST_ROWS - len(sides[side])) if share < 1 else len(places)
        placed.update(dict.fromkeys(drawing.draw(places, room, any_size=share == 1), side))

    keys = list(map(row_key, new))
    fair = [at for at, row in enumerate(new) if not (is_picked(row) or row.origin == "written" or keys[at] in wanted)]
    hold_out("test", [at for at, key in enumerate(keys) if key in wanted], 1)
    hold_out("test", [at for at in fair if keys[at] in testable], TEST_SHARE)
    hold_out("dev", fair[::-1], DEV_SHARE)
    held = {*groups[len(new) : len(groups) - len(sides["train"])], *(groups[at] for at in placed)}
    found: dict[str, list[Example]] = {side: [] for side in (*SIDES, "left out")}
    for at, row in enumerate(new):
        found[placed.get(at, "left out" if groups[at] in held or keys[at] in wanted else "train")].append(row)
    for side in SIDES:
        sides[side] += found[side]
    return found


def _report(changed: Counter[str], new: dict[str, list[Example]]) -> None:
    counts = {side: len(rows) for side, rows in new.items()}
    log.info(
        "%s replaced. Of %s, %s.",
        counted(changed.total(), "answer"),
        counted(sum(counts.values()), "new row"),
        "{train:,} train, {dev:,} join dev, {test:,} join the test, and {left out:,} are near-copies of rows on "
        "another side".format_map(counts),
    )
    for side in SIDES[1:]:
        if changed[side]:
            log.warning(
                "The new answer of %s corrects the %s set, and was not trained on.",
                counted(changed[side], f"{side} row"),
                side,
            )
    if fixes := sum(row.origin == "corrected" for row in new["left out"]):
        log.warning("Not trained on, as near-copies of dev or test rows: %s.", counted(fixes, "corrected row"))
