"""Give the trainer a source's rows with their values swapped anew at every pass."""

import random
from dataclasses import replace
from itertools import chain

import numpy as np

from alambique.data.rows.corpus import HeldOut, stable_order
from alambique.data.rows.documents import Document
from alambique.data.tokens.batches import Row, Stream
from alambique.data.tokens.chat import AnswerEncoder, whole_answers
from alambique.data.tokens.shards import IGNORE, Shards
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import InputError
from alambique.task.swapping import Pair, Swapper

MAX_ROWS = 2_000_000  # The rows are held in memory.


def is_single_turn(document: Document) -> bool:
    return len(document.turns) >= 2 and document.turns[-2][0] == "user" and document.turns[-1][0] == "assistant"


def last_pair(document: Document) -> Pair:
    return document.parts[-2], document.parts[-1]


class SwappingStream(Stream):
    """Tokenises each example as it comes up. What it gives depends on the seed and the cursor alone."""

    def __init__(
        self, shards: Shards, seed: int, held_out: HeldOut, vocabulary: Vocabulary, context: int, rate: float
    ) -> None:
        super().__init__(shards, seed)
        self._documents: list[Document] = []
        for document in chain.from_iterable(block.documents for block in shards.corpus.blocks(held_out)):
            if not is_single_turn(document) or len(self._documents) == MAX_ROWS:
                raise InputError(
                    f"source {shards.corpus.name}: data.swap takes up to {MAX_ROWS:,} rows, each a prompt with its "
                    "answer. Give such rows, or use --set data.swap=0."
                )
            self._documents.append(document)
        self._swapper = Swapper(list(map(last_pair, self._documents)), rate)
        self._encoder, self._context = AnswerEncoder(vocabulary), context
        self._shuffled = -1, np.empty(0, np.int64)
        self._last: tuple[tuple[int, int], Row | None] = (-1, -1), None

    def next_examples(self) -> list[Row]:
        """Return the next row: one example, or as many as fit if rows are packed."""
        cursor, examples, room = self.cursor, list[Row](), self._context
        while not examples or self.shards.pack_to:
            if (example := self._example()) is not None:
                if len(example[0]) > room:
                    break
                examples.append(example)
                room -= len(example[0])
            passes, cursor.offset = divmod(cursor.offset + 1, len(self._documents))
            cursor.epoch += passes
        cursor.rows, cursor.tokens = cursor.rows + 1, cursor.tokens + self._context - room
        return examples

    def _example(self) -> Row | None:
        """Return the example at the cursor, or None if its answer does not fit the context."""
        place = epoch, offset = self.cursor.epoch, self.cursor.offset
        if self._last[0] == place:  # It did not fit in the row before.
            return self._last[1]
        key = self.seed, self.shards.corpus.name, epoch
        if self._shuffled[0] != epoch:
            self._shuffled = epoch, stable_order(len(self._documents), *key)
        index = int(self._shuffled[1][offset])
        document = self._documents[index]
        prompt, answer = self._swapper.vary(index, random.Random(repr((*key, offset))))
        varied = replace(document, turns=(*document.turns[:-2], ("user", prompt), ("assistant", answer)))
        ids, learn = self._encoder.encode(varied)
        if len(ids) > self._context + 1:
            ids, learn = whole_answers(self._encoder.encode(document), self._context)
        tokens = np.array(ids, np.int64)
        example = (tokens[:-1], np.where(learn[1:], tokens[1:], IGNORE)) if any(learn[1:]) else None
        self._last = place, example
        return example
