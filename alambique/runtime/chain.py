"""Decode a linear-chain CRF over BIO tags. Tag 0 is outside, 2k+1 begins a span of kind k, and 2k+2 continues it."""

import numpy as np

FORBIDDEN = -30.0


def forbidden_moves(tags: int) -> np.ndarray:
    """Return [tags, tags] scores that keep a span from continuing where it has not begun."""
    moves = np.zeros((tags, tags), np.float32)
    inside = np.arange(2, tags, 2)
    moves[:, inside] = FORBIDDEN
    moves[inside - 1, inside] = moves[inside, inside] = 0
    return moves


class Chain:
    """Holds the forward and backward sums of a batch, scaled at each word so that each step is one product."""

    def __init__(self, scores: np.ndarray, moves: np.ndarray, lengths: np.ndarray) -> None:
        """`scores` is [words, batch, tags], padded past each row's length, and `moves` is [from, to]."""
        self.live = (np.arange(len(scores))[:, None] < lengths)[..., None]
        scores = scores.astype(np.float64)
        scores[0, :, 2::2] += FORBIDDEN
        top = scores.max(2, keepdims=True)
        self.weights, self.steps = np.exp(np.maximum(scores - top, -200)), np.exp(np.maximum(moves, -200), dtype=float)
        self.forward, sums = np.empty_like(scores), np.empty_like(top)
        for at, weights in enumerate(self.weights):
            reached = (self.forward[at - 1] @ self.steps) * weights if at else weights
            sums[at] = reached.sum(1, keepdims=True)
            np.divide(reached, sums[at], out=self.forward[at])
        self.log_total = ((np.log(sums) + top) * self.live).sum((0, 2))
        self.weights /= sums
        self.backward = np.ones_like(scores)
        for at in range(len(scores) - 1, 0, -1):
            np.copyto(self.backward[at - 1], (self.weights[at] * self.backward[at]) @ self.steps.T, where=self.live[at])

    def marginals(self) -> np.ndarray:
        """Return [words, batch, tags]: the probability of each tag at each word, and zero on padding."""
        return self.forward * self.backward * self.live

    def expected_moves(self) -> np.ndarray:
        """Return [from, to]: how often each move is expected in the whole batch."""
        tags = len(self.steps)
        arriving = (self.weights * self.backward * self.live)[1:].reshape(-1, tags)
        return (self.forward[:-1].reshape(-1, tags).T @ arriving) * self.steps

    def span_probability(self, kind: int, first: int, stop: int) -> float:
        """Return the probability that the first row has exactly this span."""
        tag, inside = 2 * kind + 1, 2 * kind + 2
        mass = self.forward[first, 0, tag]
        for at in range(first + 1, stop):
            mass, tag = mass * self.steps[tag, inside] * self.weights[at, 0, inside], inside
        after = self.backward[stop - 1, 0, tag]
        if stop < len(self.weights):
            after -= self.steps[tag, inside] * self.weights[stop, 0, inside] * self.backward[stop, 0, inside]
        return float(min(max(mass * after, 0.0), 1.0))


def best_path(scores: np.ndarray, moves: np.ndarray) -> tuple[list[int], float]:
    """Return the likeliest tags for `scores` [words, tags], and their score."""
    best = np.empty_like(scores)
    best[0] = scores[0]
    best[0, 2::2] += FORBIDDEN
    for at in range(1, len(scores)):
        best[at] = (best[at - 1, :, None] + moves).max(0) + scores[at]
    path = [int(best[-1].argmax())]
    for at in range(len(scores) - 2, -1, -1):
        path.append(int((best[at] + moves[:, path[-1]]).argmax()))
    return path[::-1], float(best[-1].max())


def spans_in(path: list[int]) -> list[tuple[int, int, int]]:
    """Return the kind, the first word and the stop of each span."""
    spans: list[tuple[int, int, int]] = []
    for at, tag in enumerate(path):
        if tag and tag % 2 == 0 and spans and spans[-1][0::2] == (tag // 2 - 1, at):
            spans[-1] = (*spans[-1][:2], at + 1)
        elif tag:
            spans.append(((tag - 1) // 2, at, at + 1))
    return spans
