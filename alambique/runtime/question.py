"""Describe each word of a passage by how it stands to the question that comes with the passage.

A few hundred rows cannot teach a network to compare two texts. An answer mostly stands beside words that the question
repeats, and is not among them, so these features say that outright.
"""

import re
import unicodedata
from collections import Counter
from functools import lru_cache

import numpy as np

from alambique.runtime.words import Bounds, hashed, word_keys

QUESTION_FEATURES = 8
STEM_LETTERS, SHORT_WORD = 5, 3
LINES_SEARCHED = 3
REACH = 0.85  # A repeated word counts this much less with each word of distance.
_LINE = re.compile(r"\S(?:.*\S)?")
_SENTENCE = re.compile(r"\S.*?(?:[.!?;](?=\s)|[。！？]|$)", re.MULTILINE)
_DISTANCES, _SHARES = [1, 2, 3, 4, 6, 10, 20], [0.15, 0.3, 0.5, 0.7, 0.85, 0.99]


def find_question(text: str, side: str) -> tuple[int, int]:
    """Return where the question stands, near the "first" or the "last" line. A lone line is cut into sentences."""
    parts = list(_LINE.finditer(text))
    parts = parts if len(parts) > 1 else list(_SENTENCE.finditer(text))
    near = (parts[::-1] if side == "last" else parts)[:LINES_SEARCHED]
    # A line such as "Answer:" may follow the question.
    found = max(near, key=lambda part: (part[0][-1] in "?？", part[0][-1] != ":"), default=None)
    return found.span() if found else (0, 0)


@lru_cache(1 << 16)
def _stem(word: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", word.lower())))[:STEM_LETTERS]


class Echoes:
    """Holds which words of a text repeat one of its question."""

    def __init__(self, text: str, words: Bounds, side: str) -> None:
        (first, stop), starts = find_question(text, side), np.array([start for start, _ in words])
        self.asking = (starts >= first) & (starts < stop)
        self.stems = [_stem(text[start:end]) for start, end in words]
        self.asked = [stem for stem, asks in zip(self.stems, self.asking, strict=True) if asks and stem]
        self.uses = Counter(stem for stem, asks in zip(self.stems, self.asking, strict=True) if not asks)
        # A short or frequent word says little about where the answer is.
        worth = {
            stem: (1 if len(stem) > SHORT_WORD or not stem.isascii() else 0.3) / self.uses[stem] ** 0.5
            for stem in self.asked
            if self.uses[stem]
        }
        self.weights = np.array([worth.get(stem, 0.0) for stem in self.stems]) * ~self.asking
        sentences = np.searchsorted([each.start() for each in _SENTENCE.finditer(text)], starts, "right")
        self.before, self.after = _fading(self.weights), _fading(self.weights[::-1])[::-1]
        scores = np.zeros(sentences[-1] + 1)
        for sentence, stem in dict.fromkeys((sentences[at], self.stems[at]) for at in np.flatnonzero(self.weights)):
            scores[sentence] += worth[stem]
        self.in_sentence = scores[sentences].round(6)  # So much of the question is repeated in each word's sentence.

    def nearness(self, span: tuple[int, int]) -> tuple[float, float]:
        """Return what ranks the words from one place up to another by the repeated words around them."""
        return self.in_sentence[span[0]], self.before[span[0]] + self.after[span[1] - 1]


def _fading(weights: np.ndarray) -> np.ndarray:
    """Return, for each word, the sum of the weights before it, each less by its distance."""
    return np.convolve(weights, [0, *REACH ** np.arange(30)])[: len(weights)]


def _distances(marked: np.ndarray) -> np.ndarray:
    """Return each word's distance from the last marked word before it, in steps that grow."""
    places = np.arange(len(marked))
    last = np.maximum.accumulate(np.where(marked, places, -100))
    return np.searchsorted(_DISTANCES, places - np.concatenate([[-100], last[:-1]]))


def _share(values: np.ndarray) -> np.ndarray:
    return np.searchsorted(_SHARES, values / max(values.max(), 1e-9))


def question_keys(text: str, words: Bounds, side: str) -> np.ndarray:
    """Return [words, 8] features, or [words, 0] for a task that has no question on any `side`."""
    if not side:
        return np.empty((len(words), 0), np.int64)
    echoes = Echoes(text, words, side)
    asked, weights = echoes.asked or [""], echoes.weights
    # The first word that the passage lacks is mostly the one that asks, such as "when".
    asker = next((at for at, stem in enumerate(asked) if not echoes.uses[stem]), 0)
    roles = {stem: 1 + (len(stem) > SHORT_WORD) for stem in asked}
    roles |= dict.fromkeys(asked[asker + 1 : asker + 2], 3) | {asked[-1]: 4}
    own = np.array([roles.get(stem, 0) for stem in echoes.stems])
    telling = (weights > 0) & ((own > 1) | (weights >= 0.3))
    sentences = echoes.in_sentence
    columns = [
        own,
        _distances(telling),
        _distances(telling[::-1])[::-1],
        _share(sentences) + 8 * np.minimum(np.searchsorted(np.unique(-sentences), -sentences), 2),
        _share(echoes.before),
        _share(echoes.after),
        np.full(len(words), hashed(asked[asker])),
        hashed(asked[asker]) + word_keys(text, words)[:, -1],  # This is its pairing with the word's shape.
    ]
    found = np.where(echoes.asking[:, None], -1, np.column_stack(columns))
    return -(found + 2) * QUESTION_FEATURES - np.arange(QUESTION_FEATURES)  # No hash of a word is negative.
