"""Cut a text into words, and describe the words and the whole text by hashed features.

A feature is known by its hash alone, so a model holds no list of the words that it was trained on.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from zlib import crc32

import numpy as np

# Thai, Lao, Burmese, Khmer, kana and Han have no spaces, so each of their characters is a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_MARKS = "\u0300-\u036f\u0900-\u0963"
WORD = re.compile(rf"\d+|(?:[^\W\d_{_UNSPACED}]|[{_MARKS}])+|\S")
WORD_FEATURES = 4
LONGEST_WORD = 40
_MIX = np.int64(1_000_003)

Bounds = list[tuple[int, int]]


def split_words(text: str) -> Bounds:
    """Return each word's start and end. A text with no words has one empty word."""
    return [match.span() for match in WORD.finditer(text)] or [(0, 0)]


def hashed(feature: str) -> int:
    return crc32(feature.encode("utf-8", "replace"))


@lru_cache(1 << 16)
def _features(word: str, gap: str) -> tuple[int, ...]:
    word = unicodedata.normalize("NFC", word)
    lower = word.lower()
    shape = "".join("0" if c.isdigit() else "A" if c.isupper() else "a" if c.isalpha() else c for c in word)
    shape = re.sub(r"(0{5})0+|([Aa])\2+", lambda run: run[1] or run[2] * 2, shape)
    return hashed("w" + lower), hashed("p" + lower[:3]), hashed("s" + lower[-3:]), hashed("h" + gap + shape)


def word_keys(text: str, words: Bounds) -> np.ndarray:
    """Return [words, 4]: the hashes of each word, its prefix, its suffix, and its shape with the space before it."""
    keys = [_features(text[start : min(end, start + LONGEST_WORD)], _gap(text, start)) for start, end in words]
    return np.array(keys, np.int64)


def _gap(text: str, start: int) -> str:
    before = text[start - 1] if start else " "
    return "\n" if before == "\n" else " " if before.isspace() else ""


def context_keys(keys: np.ndarray) -> np.ndarray:
    """Return the features of each word and those of its neighbours, for a linear tagger."""
    padded = np.zeros((len(keys) + 4, WORD_FEATURES), np.int64)
    padded[2:-2] = keys[:, :WORD_FEATURES]
    word, shape = padded[:, 0], padded[:, 3]
    pairs = word[1:-2] * _MIX + word[2:-1]
    columns = [word[:-4], word[1:-3], word[3:-1], word[4:], shape[1:-3], shape[3:-1], pairs[:-1], pairs[1:]]
    found = np.column_stack([keys, *columns, np.zeros(len(keys), np.int64)])
    return found * 16 + np.arange(found.shape[1])


@lru_cache(1 << 16)
def _pieces(word: str) -> tuple[int, ...]:
    word = f" {unicodedata.normalize('NFC', word)} "
    return tuple(hashed(word[at : at + size]) for size in range(2, 6) for at in range(len(word) - size + 1))


def text_keys(text: str, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a text's distinct features and their counts. Odd ones are pieces of words, even ones words and pairs."""
    chunks: Sequence[str] = text.lower().split()
    pieces = np.fromiter(chain.from_iterable(_pieces(chunk[:LONGEST_WORD]) for chunk in chunks), np.int64)
    word = keys[:, 0]
    return np.unique(np.concatenate([2 * word, 2 * (word[:-1] * _MIX + word[1:]), 2 * pieces + 1]), return_counts=True)


def split_windows(text: str, words: Bounds, size: int) -> list[tuple[int, int]]:
    """Return runs of at most `size` words, each cut at the likeliest end of a sentence in its second half."""

    def ending(at: int) -> tuple[bool, bool, bool, int]:
        gap, last = text[words[at - 1][1] : words[at][0]], text[slice(*words[at - 1])]
        stop = last in ".!?;。！？" and text[words[at][0]].isupper()
        after_abbreviation = at > 1 and words[at - 2][1] - words[at - 2][0] < 4
        return "\n" in gap, stop and not after_abbreviation, stop or last in ",。", at

    cuts = [0]
    while len(words) - cuts[-1] > size:
        cuts.append(max(range(cuts[-1] + (size + 1) // 2, cuts[-1] + size + 1), key=ending))
    return list(zip(cuts, [*cuts[1:], len(words)], strict=True))
