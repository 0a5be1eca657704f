"""Lay the rows that tokens are chosen on end to end as bytes, each with its price and whether it is a copy."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby, islice
from typing import Self

import numpy as np

from alambique.data.rows.corpus import Corpus
from alambique.data.rows.documents import Document
from alambique.data.tokens.chat import AnswerEncoder
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import InputError
from alambique.vocab.table import Table

SAMPLE_CHARS = 4 << 20
HELD_OUT_SHARE = 0.05
WORD = re.compile(r"\w+")
ATOM = re.compile(r" ?\w+| ?\S|\s")  # where a macro token may begin and end
ENCODED_AT_ONCE = 4096


@dataclass(frozen=True, slots=True)
class Field:
    """Holds a stretch of one row, between special tokens, that is all read or all generated."""

    text: str
    generated: bool
    row: int


def draw(corpus: Corpus) -> tuple[list[Document], list[Document], int]:
    """Return rows to choose on, rows held out, and the number of distinct rows. The lowest digests are drawn."""
    drawn: list[Document] = []
    rows = 0
    for block in corpus.blocks({}):
        rows += len(block.documents)
        drawn = _first(sorted(drawn + _first(block.documents), key=Document.digest))
    if rows < 2:
        problem = "one row, and one must be held out" if rows else "no usable row"
        raise InputError(f"{corpus.files[0]}: {problem}. Add prompts with completions, chats or text.")
    held = max(1, round(HELD_OUT_SHARE * len(drawn)))
    return drawn[held:], drawn[:held], rows


def _first(documents: list[Document]) -> list[Document]:
    count = np.searchsorted(np.cumsum([document.size for document in documents]), SAMPLE_CHARS)
    return documents[: max(2, int(count))]


def examples(documents: Iterable[Document], vocabulary: Vocabulary) -> Iterator[tuple[list[int], list[bool]]]:
    """Yield each row's ids as training gives them, and which are generated: the answers, or all of a plain text."""
    encoder = AnswerEncoder(vocabulary)
    for document in documents:
        if document.kind == "text":
            ids = [*vocabulary.encode(document.text), vocabulary.end]
            yield ids, [True] * len(ids)
        else:
            yield encoder.encode(document)


def fields_of(documents: Sequence[Document], vocabulary: Vocabulary) -> list[Field]:
    added = vocabulary.backend.get_added_tokens_decoder()
    fields = []
    for row, example in enumerate(examples(documents, vocabulary)):
        for generated, run in groupby(zip(*example, strict=True), lambda pair: None if pair[0] in added else pair[1]):
            if generated is not None:
                fields.append(Field(vocabulary.decode([token for token, _ in run])[:SAMPLE_CHARS], generated, row))
    return fields


class Sample:
    """Holds the sample, in arrays that have an element for each byte of `text`."""

    def __init__(self, fields: Sequence[Field], decode_cost: float) -> None:
        self.fields, self.decode_cost = fields, decode_cost
        self.rows = len({field.row for field in fields})
        encoded = [field.text.encode() for field in fields]
        self.text = b"".join(encoded)
        self.field = np.repeat(np.arange(len(fields), dtype=np.int32), [len(text) for text in encoded])
        self.row = np.array([field.row for field in fields], np.int32)[self.field]
        self.generated = np.array([field.generated for field in fields], bool)[self.field]
        self.price = np.where(self.generated, decode_cost, 1.0)

    def head(self, size: int) -> Self:
        """Return the first rows, of about `size` bytes."""
        if size >= len(self.text):
            return self
        return type(self)([field for field in self.fields if field.row <= self.row[size]], self.decode_cost)

    @cached_property
    def edge(self) -> np.ndarray:
        """Say whether a word or a sign begins at this byte, with one more element for the end."""
        edge = np.zeros(len(self.text) + 1, bool)
        edge[np.cumsum([0, *(len(atom.encode()) for field in self.fields for atom in ATOM.findall(field.text))])] = True
        return edge

    @cached_property
    def copied(self) -> np.ndarray:
        """Score each byte so that a word averages 1 if the row's other side always has it too, and 0 if by chance.

        So a name that the answer repeats scores 1, and a key that every prompt's instructions spell scores 0.
        """
        words: dict[tuple[int, bool], set[str]] = {}
        for field in self.fields:
            words.setdefault((field.row, field.generated), set()).update(WORD.findall(field.text))
        rows = Counter((word, generated) for (_, generated), found in words.items() for word in found)
        scores, lengths = [], []
        for field in self.fields:
            other = words.get((field.row, not field.generated), ())
            for atom in ATOM.findall(field.text):
                word = atom.lstrip(" ")
                chance = rows.get((word, not field.generated), 0) / self.rows
                scores.append(((word in other) - chance) / (1 - chance) if chance < 0.5 else 0)
                lengths.append(len(atom.encode()))
        return np.repeat(np.array(scores, np.float32), lengths)

    def encode(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids that the real tokenizer gives, and the byte at which each starts."""
        batches = (table.backend.encode_batch_fast(texts, add_special_tokens=False) for texts in self.batches())
        ids = np.fromiter(chain.from_iterable(encoding.ids for batch in batches for encoding in batch), np.int64)
        return ids, np.cumsum(table.lengths[ids]) - table.lengths[ids]

    def batches(self) -> Iterator[list[str]]:
        texts = (field.text for field in self.fields)
        while batch := list(islice(texts, ENCODED_AT_ONCE)):
            yield batch

    def cost(self, table: Table) -> float:
        return float(self.price[self.encode(table)[1]].sum())
