"""Settle rows that answer one input differently: a fix beats a given answer, which beats a teacher's."""

import logging
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from alambique.data.rows.columns import ORIGIN, is_header
from alambique.data.rows.corpus import Corpus
from alambique.data.rows.documents import Unwanted, to_document
from alambique.data.rows.readers import passes, read_rows
from alambique.formatting import counted, human_size

PRECEDENCE = {"written": 0, "teacher": 0, "given": 1, "corrected": 2}
MOST_BYTES = 200_000_000  # A larger source would hold up the start of training for minutes.

Claim = tuple[Hashable, int, Hashable]  # It holds an input, the precedence of a row's origin, and that row's answer.

log = logging.getLogger(__name__)


def precedence_of(row: Any) -> int:
    origin = row.get(ORIGIN) if isinstance(row, dict) else None
    return PRECEDENCE.get(str(origin).strip().lower(), PRECEDENCE["given"])


def standing(claims: Sequence[Claim]) -> list[bool]:
    """Say of each claim whether its answer is the one that its input keeps. Among equals the later wins."""
    kept = {asked: answer for asked, _, answer in sorted(claims, key=lambda claim: claim[1])}
    stands = [kept[asked] == answer for asked, _, answer in claims]
    if replaced := stands.count(False):
        log.warning(
            "Left out %s whose input has a corrected or later answer. To keep all, use --set data.one_answer=false.",
            counted(replaced, "row"),
        )
    return stands


def replaced_documents(corpora: Iterable[Corpus]) -> set[int]:
    """Return the digests of the documents whose answer another one replaces."""
    claims = [claim for corpus in corpora for claim in _claims(corpus)]
    return {digest for (_, _, digest), stands in zip(claims, standing(claims), strict=True) if not stands}


def _claims(corpus: Corpus) -> Iterator[tuple[int, int, int]]:
    reading, large = corpus.reading, corpus.size > MOST_BYTES
    known = partial(is_header, named=reading.columns, field=reading.field)
    for pieces in corpus.pieces:
        if (file := pieces[0].file).kind in ("txt", "md"):
            continue
        for _, row in read_rows(file, known, named=reading.columns):
            with suppress(ValueError, RecursionError, Unwanted):  # Training names the row that is at fault.
                document = to_document(row, reading.field, reading.columns, None, reading.blank == "none")
                if document.text:
                    break
                if document.turns and large:
                    log.warning(
                        "Source %s is over %s, so its conflicting rows stay.", corpus.name, human_size(MOST_BYTES)
                    )
                    return
                if document.has_answer and (reading.where is None or passes(row, reading.where)):
                    asked = tuple(text for _, text in document.turns[:-1]), str(document.variables)
                    yield hash(asked), precedence_of(row), document.digest()
