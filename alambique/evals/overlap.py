"""How much of each test item also stands in the training text, by runs of eight words, whatever their case.

The items' hashes are held in memory and the training text streams past them, so its size costs only time.
"""

import hashlib
import re
from collections.abc import Iterable, Sequence

import numpy as np

RUN = 8
CHUNK_CHARS = 1 << 18  # the arrays of one chunk stay in the cache
SHORT_CHARS = 400  # an item of fewer than RUN words is looked for whole, among texts up to this long
FILTER_BITS = 24
PUNCTUATION = re.compile("[\u00a0-\u00a9\u00ab-\u00b9\u00bb-\u00bf\u2000-\u206f]")

_IN_WORD = np.array([byte >= 128 or chr(byte).isalnum() for byte in range(256)])
_SPACED = bytes(byte if _IN_WORD[byte] else 32 for byte in range(256))
_RANDOM = np.frombuffer(hashlib.shake_128(b"overlap").digest(8 * (32 * 256 + RUN)), "<u8")


def _plain(text: str) -> bytes:
    return PUNCTUATION.sub(" ", text.lower()).encode()


def _runs(text: str) -> np.ndarray:
    """A hash for every RUN words in a row."""
    raw = np.frombuffer(_plain(text), np.uint8)
    inside = _IN_WORD[raw]
    letters = raw[inside]
    starts = np.flatnonzero((inside & ~np.concatenate([[False], inside[:-1]]))[inside])
    if len(starts) < RUN:
        return np.empty(0, np.uint64)
    offsets = np.arange(len(letters)) - np.repeat(starts, np.diff(starts, append=len(letters)))
    words = np.add.reduceat(_RANDOM[((offsets & 31) << 8) + letters], starts)
    runs = np.zeros(len(words) - RUN + 1, np.uint64)
    for place, factor in enumerate(_RANDOM[-RUN:] | np.uint64(1)):
        runs += words[place : place + len(runs)] * factor
    return runs


def _whole(text: str) -> bytes:
    return b" ".join(_plain(text).translate(_SPACED).split())


def telltale(question: str, answer: str) -> str:
    """What to look for: a question alone, since its answer may be worded otherwise, unless it is too short to tell."""
    return question if len(question.split()) >= RUN else f"{question}\n{answer}"


def overlaps(items: Sequence[str], training: Iterable[str]) -> np.ndarray:
    """For each item, the share of its runs that the training text holds too."""
    runs = [_runs(item) for item in items]
    wanted = np.unique(np.concatenate(runs))
    short = {_whole(item): False for item, hashes in zip(items, runs, strict=True) if not len(hashes)}
    found, maybe, shift = np.zeros(len(wanted), bool), np.zeros(1 << FILTER_BITS, bool), np.uint64(64 - FILTER_BITS)
    maybe[wanted >> shift] = True

    def scan(texts: list[str]) -> None:
        seen = _runs("\n".join(texts))
        seen = seen[maybe[seen >> shift]]
        places = wanted.searchsorted(seen).clip(max=len(wanted) - 1)
        found[places[wanted[places] == seen]] = True

    chunk, size = list[str](), 0
    for text in training:
        if short and len(text) <= SHORT_CHARS and (whole := _whole(text)) in short:
            short[whole] = bool(whole)
        chunk.append(text)
        if (size := size + len(text)) >= CHUNK_CHARS:
            scan(chunk)
            chunk, size = [], 0
    scan(chunk)
    return np.array(
        [
            found[wanted.searchsorted(hashes)].mean() if len(hashes) else float(short[_whole(item)])
            for item, hashes in zip(items, runs, strict=True)
        ]
    )
