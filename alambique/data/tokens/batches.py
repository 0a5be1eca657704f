"""Give one global batch a step, fixed by the seed and the data alone.

Rows are shuffled within windows of shards. The windows grow (1, 1, 2, 4, 8, 16, 16, …), so the first step waits for
one shard only, and a thread tokenises the next window while this one is trained on.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from alambique.data.rows.corpus import stable_order
from alambique.data.rows.split import describe_dropped
from alambique.data.tokens.shards import IGNORE, Shard, Shards
from alambique.errors import InputError

MAX_WINDOW = 16

Row = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Batch:
    """Holds rows of (inputs, labels), of any lengths. A row's content is its identity: no seed ever recuts it.

    With `packs`, that many rows at a time lie end to end, unseen by each other, and count and slice as one.
    """

    rows: Sequence[Row]
    packs: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.packs or self.rows)

    def __getitem__(self, part: slice) -> "Batch":
        if not self.packs:
            return Batch(self.rows[part])
        first = sum(self.packs[: part.start or 0])
        return Batch(self.rows[first : first + sum(self.packs[part])], self.packs[part])

    @property
    def tokens(self) -> int:
        return sum(len(inputs) for inputs, _ in self.rows)

    @property
    def targets(self) -> int:
        return sum(int((labels != IGNORE).sum()) for _, labels in self.rows)

    def padded(self) -> tuple[np.ndarray, np.ndarray]:
        """Return inputs and labels, [rows, longest] each, padded on the right, where causal attention never looks.

        An empty batch gives one row without a target, for a process that has to take part in a step all the same.
        """
        shape = max(len(self), 1), max((len(inputs) for inputs, _ in self.rows), default=1)
        inputs, labels = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
        for index, (row, wanted) in enumerate(self.rows):
            inputs[index, : len(row)], labels[index, : len(row)] = row, wanted
        return inputs, labels

    def packed(self) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """Return what `padded` does with a pack to a line, and the length of each stretch of those lines in order."""
        packs = [self[index : index + 1].rows for index in range(len(self))]
        lines = [(np.concatenate([row[0] for row in rows]), np.concatenate([row[1] for row in rows])) for rows in packs]
        inputs, labels = Batch(lines).padded()
        lengths = [
            length
            for rows, (line, _) in zip(packs, lines, strict=True)
            for length in (*(len(row) for row, _ in rows), inputs.shape[1] - len(line))
            if length
        ]
        return inputs, labels, lengths


@dataclass
class Cursor:
    epoch: int = 0
    first_shard: int = 0
    offset: int = 0
    rows: int = 0
    tokens: int = 0
    credit: float = 0.0  # rows that the mixture owes this source


def shards_read(cursor: Mapping[str, Any]) -> int | None:
    """Return how many of a source's shards a stream has drawn on by this position, or None for all of them."""
    first = cursor["first_shard"]
    return None if cursor["epoch"] else first + _window_size(first) if cursor["rows"] else 0


def _window_size(first: int) -> int:
    return min(max(first, 1), MAX_WINDOW)


class Stream:
    """Gives one source's rows, without end."""

    def __init__(self, shards: Shards, seed: int) -> None:
        self.shards, self.seed, self.cursor = shards, seed, Cursor()
        self._open: tuple[int, int] | None = None
        self._window: list[Shard] = []
        self._ends = self._order = np.empty(0, np.int64)
        self._ahead: threading.Thread | None = None

    def next_examples(self) -> list[Row]:
        """Return the next row: one example, unless rows are packed."""
        cursor = self.cursor
        while self._open != (cursor.epoch, cursor.first_shard) or cursor.offset >= len(self._order):
            if self._open == (cursor.epoch, cursor.first_shard):
                self._leave_window()
            self._open_window()
        position = int(self._order[cursor.offset])
        index = int(self._ends.searchsorted(position, "right"))
        examples = self._window[index].examples(position - int(self._ends[index]) + len(self._window[index]))
        cursor.offset, cursor.rows = cursor.offset + 1, cursor.rows + 1
        cursor.tokens += sum(len(inputs) for inputs, _ in examples)
        return examples

    def _leave_window(self) -> None:
        cursor, ended = self.cursor, not self._window or self._window[-1].last
        if ended and not cursor.rows:
            cause = describe_dropped(self._window[-1].counts)
            raise InputError(f"source {self.shards.corpus.name} has nothing to train on ({cause}).")
        cursor.first_shard = 0 if ended else cursor.first_shard + len(self._window)
        cursor.epoch, cursor.offset = cursor.epoch + ended, 0

    def _open_window(self) -> None:
        cursor = self.cursor
        self._window = self._load(cursor.first_shard)
        self._ends = np.cumsum([0, *map(len, self._window)])[1:]
        self._open = cursor.epoch, cursor.first_shard
        self._order = stable_order(sum(map(len, self._window)), self.seed, self.shards.corpus.name, *self._open)
        if self._window and not self._window[-1].last:
            self._ahead = threading.Thread(target=self._prepare, args=(cursor.first_shard + len(self._window),))
            self._ahead.start()

    def _load(self, first: int) -> list[Shard]:
        window = []
        for index in range(first, first + _window_size(first)):
            if (shard := self.shards.get(index)) is None:
                break
            window.append(shard)
            if shard.last:
                break
        return window

    def _prepare(self, first: int) -> None:
        with suppress(Exception):  # met again, and raised, at the step that needs the window
            self._load(first)

    def close(self) -> None:
        self.shards.close()
        if self._ahead:
            self._ahead.join()


class Mixture:
    """Gives each row to the source that is furthest behind its share, so the shares hold to within a row."""

    def __init__(
        self, streams: Mapping[str, Stream], stages: Sequence[tuple[float, Mapping[str, float]]], rows: int
    ) -> None:
        self.streams, self._stages, self._rows = streams, stages, rows

    def next_batch(self, progress: float) -> Batch:
        weights = next(weights for start, weights in reversed(self._stages) if progress >= start)
        total = sum(weights.values())
        active = [(self.streams[name], weight / total) for name, weight in sorted(weights.items()) if weight]
        rows = []
        for _ in range(self._rows):
            for stream, share in active:
                stream.cursor.credit += share
            owed = max((stream for stream, _ in active), key=lambda stream: stream.cursor.credit)
            owed.cursor.credit -= 1
            rows.append(owed.next_examples())
        packs = [len(examples) for examples in rows]
        return Batch([example for examples in rows for example in examples], packs if max(packs) > 1 else ())

    def position(self) -> dict[str, Any]:
        return {name: asdict(stream.cursor) for name, stream in self.streams.items()}

    def seek(self, position: dict[str, Any]) -> None:
        for name, cursor in position.items():
            self.streams[name].cursor = Cursor(**cursor)

    def close(self) -> None:
        for stream in self.streams.values():
            stream.close()


def by_length(lengths: Sequence[int], max_tokens: int, max_rows: int | None = None) -> Iterator[list[int]]:
    """Yield batches of indexes whose rows are alike in length, longest first, so that little of each is padding."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    while waiting:
        count = max(1, min(max_tokens // lengths[waiting[-1]], max_rows or len(waiting)))
        yield waiting[-count:]
        del waiting[-count:]
