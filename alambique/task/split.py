"""Split examples into train, dev and test, so that near-copies of an input stay on one side."""

import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
from xxhash import xxh64_intdigest

from alambique.errors import InputError
from alambique.runtime.words import WORD
from alambique.task.example import Example

TEST_SHARE, DEV_SHARE, MOST_ROWS, FEWEST_ROWS = 0.1, 0.07, 1000, 40
ALIKE = 0.8  # Two inputs are near-copies if about this share of their words and pairs of words is common to both.
BANDS, BAND_HASHES = 8, 4
BOILERPLATE_SHARE, BOILERPLATE_ROWS = 0.3, 30  # What so many inputs share is their template, and says nothing.
LARGEST_GROUP = 10
CHUNK_ROWS = 50_000
_SIGNS = re.compile(r"[\W_\u0300-\u036f]+")


@dataclass(frozen=True)
class Split:
    train: list[Example]
    dev: list[Example]
    test: list[Example]


@lru_cache(1 << 16)
def _plain_words(chunk: str) -> tuple[int, ...]:
    plain = _SIGNS.sub(" ", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", chunk.casefold())))
    return tuple(xxh64_intdigest(word.encode("utf-8", "replace")) for word in WORD.findall(plain))


def _words(text: str) -> list[int]:
    """Return the hashes of a text's words, whatever their case and accents and the signs between them."""
    found = [word for chunk in text.split() for word in _plain_words(chunk[:2000])]
    return found or [xxh64_intdigest(text.strip().encode("utf-8", "replace"))]


def _signatures(texts: Sequence[str]) -> np.ndarray:
    """Return a MinHash [texts, hashes] of each text's words and pairs of words."""
    mixers = np.array([xxh64_intdigest(bytes([n])) | 1 for n in range(BANDS * BAND_HASHES)], np.uint64)
    sample = [set(pairwise(words)) for words in map(_words, texts[:: 1 + len(texts) // 2000])]
    floor = max(BOILERPLATE_SHARE * len(sample), BOILERPLATE_ROWS)
    common = np.array([p for p, n in Counter(p for each in sample for p in each).items() if n >= floor], np.uint64)
    common_pairs = common[:, 0] * mixers[0] + common[:, 1] if len(common) else common
    signatures = np.empty((len(texts), len(mixers)), np.uint32)
    for start in range(0, len(texts), CHUNK_ROWS):
        hashes, firsts = array("Q"), []
        for text in texts[start : start + CHUNK_ROWS]:
            firsts.append(len(hashes))
            hashes.extend(_words(text))
        words = np.frombuffer(hashes, np.uint64)
        before = np.roll(words, 1)
        before[firsts] = 0
        pairs = before * mixers[0] + words
        shared = np.isin(pairs, common_pairs)
        shared |= np.roll(shared, -1) & (before == 0)
        # A text that is all template keeps its words.
        shared &= ~np.repeat(np.logical_and.reduceat(shared, firsts), np.diff([*firsts, len(words)]))
        for column, mixer in enumerate(mixers):
            least = np.minimum((words ^ mixer) * mixer, (pairs ^ mixer) * mixer) >> np.uint64(32)
            least[shared] = 2**32 - 1
            signatures[start : start + CHUNK_ROWS, column] = np.minimum.reduceat(least, firsts)
    return signatures


def near_copy_groups(texts: Sequence[str]) -> list[int]:
    """Return a number for each text, which it shares with its near-copies and theirs. This takes linear time."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    if not texts:
        return []
    signatures, links = _signatures(texts), []
    for band in np.split(signatures, BANDS, axis=1):
        order = np.argsort(band.astype(np.uint64) @ np.uint64(1_000_003) ** np.arange(BAND_HASHES, dtype=np.uint64))
        alike = (signatures[order[1:]] == signatures[order[:-1]]).mean(1) >= ALIKE
        links.append(np.stack([order[1:][alike], order[:-1][alike]]))
    # Equal signatures are linked directly, since another text may stand between them in every band.
    _, firsts, places = np.unique(signatures.view(f"V{4 * signatures.shape[1]}")[:, 0], True, True)
    ends = np.concatenate([*links, np.stack([np.arange(len(texts)), firsts[places]])], axis=1)
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(len(texts), len(texts)))
    return connected_components(graph, directed=False)[1].tolist()


class Drawing:
    """Holds out rows so that near-copies stay on one side. Rows are known by their place among the `texts`."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.groups, self._taken = near_copy_groups(texts), set[int]()
        self._sizes = Counter(self.groups)
        # A group that is much of the data, as rows made from one template are, is of more use in training.
        self._largest = max(LARGEST_GROUP, len(texts) // 20)

    def take(self, places: Iterable[int]) -> None:
        """Keep these rows and their near-copies from being drawn."""
        self._taken.update(self.groups[place] for place in places)

    def is_free(self, place: int) -> bool:
        return self.groups[place] not in self._taken

    def draw(self, places: Iterable[int], count: int, any_size: bool = False) -> list[int]:
        """Take and return the first `count` free rows of `places`. One row stands for its near-copies."""
        drawn: list[int] = []
        for place in places:
            if len(drawn) >= count:
                break
            if self.is_free(place) and (any_size or self._sizes[self.groups[place]] <= self._largest):
                self.take([place])
                drawn.append(place)
        return drawn


def apart_from(held: Sequence[Example], rows: Sequence[Example]) -> list[Example]:
    """Return the rows that are no near-copy of a `held` one."""
    drawing = Drawing([row.prompt.text for row in (*rows, *held)] if rows else [])
    drawing.take(range(len(rows), len(drawing.groups)))
    return [row for place, row in enumerate(rows) if drawing.is_free(place)]


def rank_of(example: Example) -> int:
    """Return an example's place in an order that is random, and depends on its input alone."""
    return xxh64_intdigest(example.prompt.text.encode("utf-8", "replace"))


def held_out_size(rows: int, share: float = TEST_SHARE) -> int:
    return min(MOST_ROWS, max(int(share * rows), min(FEWEST_ROWS, rows // 5)))


def split_examples(
    examples: Sequence[Example],
    test: Sequence[Example] = (),
    testable: Sequence[Example] | None = None,
    test_size: int | None = None,
) -> Split:
    """Return the split. Unless `test` is given, it is drawn from the `testable` examples, which default to all.

    Test takes the lowest hashes of the inputs and dev the highest, so a row keeps its side when a few are added. One
    row stands for each group of near-copies there, and the others are left out, since they would narrow the interval.
    """
    drawing = Drawing([each.prompt.text for each in (*examples, *test)])
    groups = drawing.groups
    drawing.take(range(len(examples), len(groups)))
    ranks = list(map(rank_of, examples))
    order = sorted(range(len(examples)), key=ranks.__getitem__)
    distinct = len(set(groups[: len(examples)]) - set(groups[len(examples) :]))
    size = held_out_size(distinct)
    real = [index for index in order if examples[index].origin != "written"]
    order = real or order
    allowed = None if testable is None else set(map(id, testable))
    may_test = [index for index in order if allowed is None or id(examples[index]) in allowed]
    size = min(size, (len(order) + 1) // 2)
    test = list(test) or [examples[at] for at in drawing.draw(may_test, size if test_size is None else test_size)]
    dev = [examples[at] for at in drawing.draw(reversed(order), held_out_size(distinct, DEV_SHARE))]
    train = [each for at, each in enumerate(examples) if drawing.is_free(at)]
    if not (train and dev and test):
        raise InputError(
            f"the {len(groups):,} rows are near-copies of only {len(set(groups)):,} inputs"
            + (", or of those of --valid" if len(groups) > len(examples) else "")
            + ", which leaves too few to train on and to test. Give more varied rows."
        )
    return Split(train, dev, test)
