"""Compute a field student's losses with their gradients in numpy, for training and for weighing its parts alike.

The CRF's gradient is the difference between expected and wanted counts, so autograd need not walk along the words.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from alambique.fields.targets import Target, taught_heads
from alambique.runtime.chain import Chain, forbidden_moves
from alambique.runtime.plan import Plan


@dataclass(frozen=True)
class Wanted:
    """Holds one row's target as probabilities, which are a teacher's where they are not 0 and 1."""

    tags: np.ndarray  # It is [words] of tags, or [words, tags].
    labels: np.ndarray  # [labels]

    @staticmethod
    def of(plan: Plan, target: Target, slices: Sequence[slice]) -> "Wanted":
        labels = np.zeros(slices[-1].stop if slices else 0, np.float16)
        for head in taught_heads(plan, target):
            right = target.labels[head]
            labels[slices[head]][right] = 1 if plan.heads[head].several else 1 / len(right)
        return Wanted(target.tags, labels)

    def tag_chances(self, count: int) -> np.ndarray:
        return self.tags if self.tags.ndim == 2 else self.tags[:, None] == np.arange(count)


def padded(rows: Sequence[np.ndarray], kind: type = np.float32) -> np.ndarray:
    """Return [rows, longest, ...]."""
    joined: np.ndarray = np.zeros((len(rows), max(map(len, rows)), *rows[0].shape[1:]), kind)
    for at, row in enumerate(rows):
        joined[at, : len(row)] = row
    return joined


class Losses:
    def __init__(self, plan: Plan) -> None:
        self._tags, self._forbidden = plan.tag_count, forbidden_moves(plan.tag_count)
        self._sizes = [len(head.values) for head in plan.heads]
        self._starts = [place.start for place in plan.head_slices]
        self._several = np.repeat([head.several for head in plan.heads], self._sizes)

    def of_tags(
        self, scores: np.ndarray, moves: np.ndarray, wanted: Sequence[Wanted]
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the summed loss of `scores` [rows, words, tags], and its gradients by them and by `moves`."""
        chances = padded([each.tag_chances(self._tags) for each in wanted])
        pairs = chances[:, :-1].reshape(-1, self._tags).T @ chances[:, 1:].reshape(-1, self._tags)
        chain = Chain(scores.swapaxes(0, 1), moves + self._forbidden, np.array([len(each.tags) for each in wanted]))
        loss = chain.log_total.sum() - (chances * scores).sum() - (pairs * moves).sum()
        return (
            float(loss),
            chain.marginals().swapaxes(0, 1) - chances,
            (chain.expected_moves() - pairs) * (self._forbidden == 0),
        )

    def label_chances(self, logits: np.ndarray) -> np.ndarray:
        """Return [rows, labels]: a softmax over each head, or a sigmoid for each label of a head that gives several."""
        weights = np.exp(logits - np.repeat(np.maximum.reduceat(logits, self._starts, 1), self._sizes, 1))
        return np.where(self._several, expit(logits), weights / self._by_head(weights))

    def of_labels(self, logits: np.ndarray, wanted: Sequence[Wanted]) -> tuple[float, np.ndarray]:
        """Return the summed loss of `logits` [rows, labels], and its gradient."""
        right, chances = (
            np.stack([each.labels for each in wanted]).astype(float),
            self.label_chances(logits.astype(float)),
        )
        loss = (
            -(right * np.log(chances + 1e-30)).sum() - (self._several * (1 - right) * np.log(1 + 1e-12 - chances)).sum()
        )
        return float(loss), chances * np.where(self._several, 1, self._by_head(right)) - right

    def _by_head(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(np.add.reduceat(values, self._starts, 1), self._sizes, 1)
