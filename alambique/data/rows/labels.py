"""The project's one normaliser of labels: which spellings mean the same label, and which label a reply names."""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

from alambique.data.files.header import plain_name
from alambique.formatting import first_few

GAP = re.compile(r"(?<=\w)[\s_-]+(?=[^\W\d])|\s+")  # A sign stays, so that A+ is not A- and -1 is not 1.
WHOLE_NUMBER = re.compile(r"(-?)\+?0*(\d+)(?:[.,]0{1,2})?")
INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\xad"))
EXPORTED = {"verdadeiro": "true", "falso": "false"}  # A spreadsheet writes a boolean in its user's language.
WRAPPERS = " \t\n\"'`*_“”‘’«»[]"  # A chat model quotes a label, or sets it in Markdown.
CODE_CHARS = 4  # In a label this short, case may be the whole difference, as in US and us.
STRAY_SHARE = 0.1
COMPARED_ROWS = 300
SIGNIFICANT = 1e-3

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


def _code(label: str) -> str:
    """Fold what `_typed` does, except case and leading zeros, which can tell one code from another."""
    text = unicodedata.normalize("NFKC", label).translate(INVISIBLE).strip()
    return re.sub(r"^\+|[.,]0{1,2}$", "", text) if WHOLE_NUMBER.fullmatch(text) else text.removesuffix(".")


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


def _wording_differs(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Say whether some word is commoner in one set of texts than chance allows, by its hypergeometric probability."""
    sides = [Counter(word for text in side for word in set(text[:1000].casefold().split())) for side in (ours, theirs)]
    words = sides[0].keys() | sides[1].keys()
    return any(
        math.comb(len(ours), a) * math.comb(len(theirs), b) / math.comb(len(ours) + len(theirs), a + b) * len(words)
        < SIGNIFICANT
        for a, b in {(sides[0][word], sides[1][word]) for word in words}
    )


def _shown_apart(group: list[str], counts: Counter[str], texts: dict[str, list[str]]) -> list[list[str]]:
    """Split a group of codes where the rows show them to be distinct labels.

    That is so if their inputs are worded differently, or if two paddings of a number are both in regular use.
    """
    codes: dict[str, list[str]] = {}
    for label in sorted(group, key=lambda label: -counts[label]):
        codes.setdefault(_code(label), []).append(label)
    numeric = bool(WHOLE_NUMBER.fullmatch(_typed(group[0])))
    if not numeric and (len(_typed(group[0])) > CODE_CHARS or _typed(group[0]) in ("true", "false")):
        return [group]
    distinct: set[str] = set()
    for (first, *_), (second, *_) in combinations(codes.values(), 2):
        regular = numeric and counts[second] >= STRAY_SHARE * counts[first]
        if regular or _wording_differs(texts.get(first, []), texts.get(second, [])):
            distinct |= {first, second}
    main, *others = codes.values()
    strays = [label for each in others if each[0] not in distinct for label in each]
    return [main + strays, *(each for each in others if each[0] in distinct)]


def join_spellings(
    labels: Sequence[str], place: str, inputs: Sequence[str] = (), known: Sequence[str] = ()
) -> dict[str, str]:
    """Return the spelling that replaces each rarer one of the same label, and log what was joined and kept apart.

    `inputs` are the texts that carry `labels`. Spellings of the `known` labels are left to `respellings`.
    """
    counts, chosen, joined, apart = Counter(labels), dict[str, str](), list[str](), list[str]()
    texts: dict[str, list[str]] = {label: [] for label in counts}
    for label, text in zip(labels, inputs, strict=False):
        if len(texts[label]) < COMPARED_ROWS:
            texts[label].append(text)
    settled = set(known)
    for alike in _groups([*counts, *known]):
        if len(alike) == 1 or not settled.isdisjoint(alike):
            continue
        groups = _shown_apart(alike, counts, texts)
        apart += [" and ".join(repr(group[0]) for group in groups[:8])] if len(groups) > 1 else []
        for group in groups:
            best = max(group, key=lambda label: (counts[label], *_tidiness(label)))
            if others := [label for label in group if label != best]:
                chosen |= dict.fromkeys(others, best)
                joined.append(f"{best!r:.60} (also {first_few([f'{label!r:.60}' for label in others], 8)})")
    if joined:
        advice = "The recipe key data.join_labels=false keeps them apart."
        log.warning("%s: spellings of one label were joined: %s. %s", place, first_few(joined, 20), advice)
    if apart:
        log.info("%s: these look alike, but the rows use them as different labels: %s.", place, first_few(apart, 20))
    return chosen


def respellings(labels: Iterable[str], known: Sequence[str]) -> dict[str, str]:
    """Return the `known` spelling of each label that is written in another way, where only one of them fits."""
    exact = set(known)
    if not (strangers := [label for label in labels if label not in exact]):
        return {}
    chosen: dict[str, str] = {}
    for group in _groups([*known, *strangers]):
        matches = [label for label in group if label in exact]
        for label in group:
            fitting = [match for match in matches if _code(match) == _code(label)] or matches
            if label not in exact and len(fitting) == 1:
                chosen[label] = fitting[0]
    return chosen


def same_label(label: str, known: Sequence[str]) -> str | None:
    return label if label in known else respellings([label], known).get(label)


def match_label(said: str, labels: Sequence[str]) -> str | None:
    """Return the label that a reply means, or None if it is none of them or could be two.

    Case, spacing, accents, quotes, Markdown and a lead-in such as "Label:" are forgiven. Signs and digits never are.
    """
    said = said.strip()
    for text in (said, said.partition(":")[2].strip() or said):
        bare = text.strip(WRAPPERS)
        for form in (text, bare, re.sub(r"[.!]$", "", bare).strip(WRAPPERS)):
            if (label := same_label(form, labels)) is not None:
                return label
    return None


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
