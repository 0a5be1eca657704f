"""Spans of a text, as (type, start, end) in characters, and the JSON answer that they stand for."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from alambique.data.rows.cells import is_blank, structure

Span = tuple[str, int, int]

WITHIN_A_WORD = re.compile("[A-Za-zÀ-ÖØ-öø-ɏ\u0300-\u052f]{2}")


def checked_spans(spans: Iterable[Sequence[Any]], text: str) -> tuple[Span, ...]:
    """Return the spans in the text's order, each once, without the spaces that a selection caught at its ends."""
    found = set()
    for kind, start, end in spans:
        if not (type(start) is int and type(end) is int and 0 <= start < end <= len(text)):
            raise ValueError(
                f"the span {start!r:.20} to {end!r:.20} is not within the text's {len(text):,} characters. Give "
                "offsets in characters, with the end excluded."
            )
        if is_blank(kind):
            raise ValueError(f"the span {start} to {end} has no type. Give it one, or remove it.")
        if words := text[start:end].strip():
            start = text.index(words, start)
            found.add((str(kind).strip(), start, start + len(words)))
    return tuple(sorted(found, key=lambda span: (span[1], span[2], span[0])))


def cuts_a_word(text: str, start: int, end: int) -> bool:
    """Say whether a span starts or ends between two letters of an alphabet that puts spaces between words."""
    return any(at > 0 and WITHIN_A_WORD.match(text, at - 1) for at in (start, end))


def spans_answer(spans: Iterable[Span], text: str, types: Iterable[str]) -> dict[str, list[str]]:
    """Return the words of each of `types`, so that every row of a file has the same keys."""
    answer: dict[str, list[str]] = {kind: [] for kind in sorted(types)}
    for kind, start, end in spans:
        answer[kind].append(text[start:end])
    return answer


def read_spans(cell: Any, raw: str, shown: str) -> tuple[Span, ...]:
    """Return the spans that a cell lists for the text `raw`, as offsets into `shown`, the input that holds that text.

    The input has its accents composed and its line ends unified, and may have a passage before the text.
    """
    if is_blank(spans := structure(cell)):
        return ()
    if not (isinstance(spans, list) and all(isinstance(span, list | tuple) and len(span) == 3 for span in spans)):
        raise ValueError(f"the spans {cell!r:.60} are not a list of [type, start, end]. Write them so.")
    spans = checked_spans(spans, raw)
    if raw == shown:
        return spans
    if (shift := shown.rfind(_normal(raw).rstrip("\0"))) < 0 and spans:
        raise ValueError('its spans point into "text", which is not the input. Add --column text=text.')
    return tuple((kind, shift + len(_normal(raw[:a])), shift + len(_normal(raw[:b]))) for kind, a, b in spans)


def _normal(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
