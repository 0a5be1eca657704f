"""Make batches of decisions. Each time that a row is drawn, its options are subsampled and shuffled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from alambique.data.rows.corpus import stable_order
from alambique.data.tokens.batches import Cursor, Mixture
from alambique.decide.dataset import own_tokens
from alambique.decide.fields import Row
from alambique.decide.portable import Layout


@dataclass(frozen=True)
class DecisionBatch:
    rows: Sequence[Row]
    sizes: Sequence[int]  # These are the rows' lengths in tokens.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice) -> "DecisionBatch":
        return DecisionBatch(self.rows[part], self.sizes[part])

    @property
    def tokens(self) -> int:
        return sum(self.sizes)


def vary(row: Row, *key: object) -> Row:
    """Return the row with a shuffled subset of its options, chosen by a hash of `key`.

    Half of the time it keeps all options, and otherwise any number from two up. The right option and the teacher's
    favourite are always kept.
    """
    total = len(row.options)
    draw = int(stable_order(2 * (total - 1), "count", *key)[0])
    best = [row.right[0], max(row.stored, key=row.stored.__getitem__, default=row.right[0])]
    drawn = [row.options[index] for index in stable_order(total, "which", *key)]
    options = list(dict.fromkeys(best + drawn))[: draw + 2]
    return replace(row, options=tuple(options[index] for index in stable_order(len(options), "order", *key)))


class _Stream:
    def __init__(self, name: str, rows: Sequence[Row], layout: Layout, seed: int) -> None:
        self._key, self._rows, self._layout, self.cursor = (seed, name), rows, layout, Cursor()
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def next_examples(self) -> list[tuple[Row, int]]:
        cursor = self.cursor
        cursor.epoch, cursor.offset = divmod(cursor.rows, len(self._rows))
        if self._epoch != cursor.epoch:
            self._epoch, self._order = cursor.epoch, stable_order(len(self._rows), *self._key, cursor.epoch)
        row = vary(self._rows[self._order[cursor.offset]], *self._key, cursor.rows)
        size = own_tokens(self._layout, row)
        cursor.rows, cursor.tokens = cursor.rows + 1, cursor.tokens + size
        return [(row, size)]


class DecisionSource:
    """Gives the training loop batches of decisions. Sources are mixed by the same rule as text."""

    def __init__(
        self,
        sets: Mapping[str, Sequence[Row]],
        layout: Layout,
        stages: Sequence[tuple[float, Mapping[str, float]]],
        rows: int,
        seed: int,
    ) -> None:
        streams: Any = {name: _Stream(name, each, layout, seed) for name, each in sets.items()}
        self._mixture = Mixture(streams, stages, rows)
        self.position, self.seek = self._mixture.position, self._mixture.seek

    def next_batch(self, progress: float) -> DecisionBatch:
        return DecisionBatch(*zip(*self._mixture.next_batch(progress).rows, strict=True))

    def close(self) -> None:
        """Do nothing, since this source has no prefetch thread to stop."""
