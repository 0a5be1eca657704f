"""Compute 95% confidence intervals by the bootstrap. Two models are compared on paired items."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

RESAMPLES = 2000
FEWEST_ITEMS = 10
Z = 1.959964

# It holds a value and a weight for each item. Its metric is the ratio of their sums.
Sample = tuple[np.ndarray, np.ndarray]


def mean_ratio(samples: Sequence[Sample]) -> tuple[float, list[float] | None]:
    """Return the mean of the samples' metrics and its 95% interval, which is None for too few items.

    Each sample is resampled separately.
    """
    figure = float(np.mean([values.sum() / weights.sum() for values, weights in samples]))
    if sum(len(values) for values, _ in samples) < FEWEST_ITEMS:
        return figure, None
    random, resampled = np.random.default_rng(0), []
    for values, weights in samples:
        picks = (random.integers(len(weights), size=len(weights)) for _ in range(RESAMPLES))
        resampled.append([values[pick].sum() / weights[pick].sum() for pick in picks])
    return figure, np.quantile(np.mean(resampled, axis=0), [0.025, 0.975]).tolist()


def ratio_difference(ours: Sample, theirs: Sample) -> tuple[float, list[float] | None]:
    """Return the difference of two metrics on the same items, whose weights may differ, and its 95% interval."""
    columns = np.stack([*ours, *theirs], axis=1)
    random, count = np.random.default_rng(0), len(columns)
    picks = [np.arange(count), *(random.integers(count, size=count) for _ in range(RESAMPLES))]
    sums = np.array([np.bincount(pick, minlength=count) @ columns for pick in picks])
    ratios = sums[:, ::2] / np.maximum(sums[:, 1::2], 1e-12)
    differences = ratios[:, 0] - ratios[:, 1]
    return float(differences[0]), np.quantile(
        differences[1:], [0.025, 0.975]
    ).tolist() if count >= FEWEST_ITEMS else None


def compare(difference: float, interval: list[float] | None, lower_is_better: bool) -> dict[str, Any]:
    """Return a difference and its 95% interval, with a verdict on the first model."""
    if interval is None:
        verdict = "too few items to tell"
    elif interval[0] <= 0 <= interval[1]:
        verdict = "no clear difference"
    else:
        verdict = "better" if (interval[1] < 0) == lower_is_better else "worse"
    return {"difference": difference, "interval": interval, "verdict": verdict}


def paired_difference(differences: np.ndarray, weights: np.ndarray, lower_is_better: bool) -> dict[str, Any]:
    return compare(*mean_ratio([(differences, weights)]), lower_is_better)


def wilson_interval(right: int, count: int) -> list[float]:
    """Return the 95% Wilson interval of an accuracy. Unlike the bootstrap's, it does not collapse at 0% and 100%."""
    middle = (right + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(right * (count - right) / count + Z**2 / 4) / (count + Z**2)
    return [middle - half if right else 0.0, middle + half if right < count else 1.0]
