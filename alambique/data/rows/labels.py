"""Recognise labels that differ only in how they were typed or exported, and cells that hold several labels."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from alambique.data.files.header import plain_name
from alambique.formatting import first_few

GAP = re.compile(r"(?<=\w)[\s_-]+(?=[^\W\d])|\s+")  # A sign stays, so that A+ is not A- and -1 is not 1.
WHOLE_NUMBER = re.compile(r"(-?)\+?0*(\d+)(?:[.,]0{1,2})?")
INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\xad"))
EXPORTED = {"verdadeiro": "true", "falso": "false"}  # A spreadsheet writes a boolean in its user's language.

log = logging.getLogger(__name__)


def _typed(label: str) -> str:
    """Fold case, spacing, a final full stop and a number's format, and keep the accents."""
    text = unicodedata.normalize("NFKC", label).translate(INVISIBLE).casefold().strip()
    if number := WHOLE_NUMBER.fullmatch(text):
        return number[1] + number[2]
    text = GAP.sub(" ", text[:-1] if text.endswith(".") and text[-2:-1].isalpha() else text)
    return EXPORTED.get(text, text)


def _bare(typed: str) -> str:
    """Remove the accents of Latin letters. In other scripts a mark often makes another letter."""
    return "".join(plain_name(letter) if "\xc0" <= letter <= "\u024f" else letter for letter in typed)


def _groups(labels: Iterable[str]) -> list[list[str]]:
    """Return the spellings of each label. Accents may be left out, but other accents make another word (avó, avô)."""
    by_letters: dict[str, dict[str, list[str]]] = {}
    for label in dict.fromkeys(labels):
        typed = _typed(label)
        by_letters.setdefault(_bare(typed), {}).setdefault(typed, []).append(label)
    groups = []
    for forms in by_letters.values():
        rivals = any(len({a for a in letters if a != _bare(a)}) > 1 for letters in zip(*forms, strict=False))
        groups += list(forms.values()) if rivals else [[label for each in forms.values() for label in each]]
    return groups


def _tidiness(label: str) -> tuple[bool, bool, bool, int]:
    """Rank equally common spellings: ordinary letters first, then with accents, not in capitals, and short."""
    return unicodedata.is_normalized("NFKC", label), not label.isascii(), not label.isupper(), -len(label)


def join_spellings(labels: Sequence[str], place: str) -> dict[str, str]:
    """Return the spelling that replaces each rarer one of the same label, and log what was joined."""
    counts, chosen, notes = Counter(labels), dict[str, str](), []
    for group in _groups(counts):
        if len(group) > 1:
            best = max(group, key=lambda label: (counts[label], *_tidiness(label)))
            others = [label for label in group if label != best]
            chosen |= dict.fromkeys(others, best)
            notes.append(f"{best!r:.60} (also {first_few([f'{label!r:.60}' for label in others], 8)})")
    if notes:
        log.warning("%s: spellings of one label were joined: %s.", place, first_few(notes, 20))
    return chosen


def respellings(labels: Iterable[str], known: Sequence[str]) -> dict[str, str]:
    """Return the `known` spelling of each label that is written in another way."""
    exact = set(known)
    if not (strangers := [label for label in labels if label not in exact]):
        return {}
    chosen: dict[str, str] = {}
    for group in _groups([*known, *strangers]):
        if len(matches := [label for label in group if label in exact]) == 1:
            chosen |= {label: matches[0] for label in group if label not in exact}
    return chosen


def same_label(label: str, known: Sequence[str]) -> str | None:
    return label if label in known else respellings([label], known).get(label)


def label_parts(label: str) -> list[str]:
    return [part.strip() for part in re.split("[|;,]", label) if part.strip()]


def several_labels(labels: Sequence[Any]) -> ValueError:
    return ValueError(
        f"the row has several labels ({first_few([f'{label!r:.40}' for label in labels])}), and a decision has one. "
        'Keep one, or give "votes" as an object of label to number.'
    )


def first_combined(labels: Iterable[str]) -> tuple[str, ValueError] | None:
    """Return the first label that only lists other labels, as `a, b` does beside `a` and `b`, with its error."""
    distinct = list(dict.fromkeys(labels))
    alone = {_bare(_typed(label)) for label in distinct}
    for label in distinct:
        parts = label_parts(label)
        is_number = re.fullmatch(r"\d+,\d+", label)  # It may have a decimal comma.
        if len(parts) > 1 and not is_number and all(_bare(_typed(part)) in alone for part in parts):
            return label, several_labels(parts)
    return None
