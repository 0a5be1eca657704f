"""Lay out documents for scoring, so that every token is a target exactly once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from alambique.data.rows.documents import Document
from alambique.data.rows.messages import is_learned
from alambique.data.tokens.batches import Row
from alambique.data.tokens.chat import AnswerEncoder
from alambique.data.tokens.shards import IGNORE
from alambique.data.tokens.template import written_out
from alambique.data.tokens.tokenizer import Vocabulary


@dataclass
class ScoringSet:
    rows: list[Row] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)  # the document of each row
    bytes: list[int] = field(default_factory=list)  # by document: UTF-8 bytes of its text, or of its answers
    targets: list[int] = field(default_factory=list)  # by document
    unknown: int = 0

    @property
    def tokens(self) -> int:
        return sum(len(inputs) for inputs, _ in self.rows)


def windows(ids: Sequence[int], learn: Sequence[bool], context: int) -> Iterator[Row]:
    """Yield half-overlapping rows. After the first, each scores only what the one before did not reach."""
    inputs = np.array(ids[:-1], np.int64)
    labels = np.where(np.array(learn[1:], bool), np.array(ids[1:], np.int64), IGNORE)
    start = scored = 0
    while scored < len(inputs):
        stop = min(start + context, len(inputs))
        wanted = labels[start:stop].copy()
        wanted[: scored - start] = IGNORE
        if (wanted != IGNORE).any():
            yield inputs[start:stop], wanted
        start, scored = start + max(context // 2, 1), stop


def scoring_set(
    documents: Sequence[Document], vocabulary: Vocabulary, context: int, max_tokens: int | None = None
) -> ScoringSet:
    """Lay documents out for scoring. With `max_tokens`, take only as many as reach it, and cut a longer text."""
    found = ScoringSet()
    encoder, start, taken = AnswerEncoder(vocabulary), vocabulary.document_start, 0
    for document, text_ids in zip(documents, vocabulary.encode_all([d.text for d in documents]), strict=True):
        if max_tokens and taken >= max_tokens:
            break
        if document.turns:
            ids, learn = encoder.encode(document)
            text = "".join(written_out(message) for message in document.messages if is_learned(message))
        else:
            text = document.text
            if max_tokens and len(text_ids) > max_tokens:
                text = text[: len(text) * max_tokens // len(text_ids)]
                text_ids = vocabulary.encode(text)
            ids, learn = start + text_ids, [False] * len(start) + [True] * len(text_ids)
        rows = list(windows(ids, learn, context))
        if rows:
            found.rows += rows
            found.owners += [len(found.bytes)] * len(rows)
            found.bytes.append(len(text.encode()))
            found.targets.append(sum(learn[1:]))
            found.unknown += 0 if vocabulary.unknown is None else ids[len(start) :].count(vocabulary.unknown)
            taken += len(ids)
    return found
