"""How much of a figure is the luck of the sample? Resample the items, keeping two models' marks in pairs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

RESAMPLES = 2000
FEWEST_ITEMS = 10
Z = 1.959964

Sample = tuple[np.ndarray, np.ndarray]  # values and weights by item; its figure is the ratio of their sums


def mean_ratio(samples: Sequence[Sample]) -> tuple[float, list[float] | None]:
    """The mean of the samples' figures, and its 95% interval if there are items enough. Each is resampled apart."""
    figure = float(np.mean([values.sum() / weights.sum() for values, weights in samples]))
    if sum(len(values) for values, _ in samples) < FEWEST_ITEMS:
        return figure, None
    random, resampled = np.random.default_rng(0), []
    for values, weights in samples:
        picks = (random.integers(len(weights), size=len(weights)) for _ in range(RESAMPLES))
        resampled.append([values[pick].sum() / weights[pick].sum() for pick in picks])
    return figure, np.quantile(np.mean(resampled, axis=0), [0.025, 0.975]).tolist()


def compare(differences: Sequence[Sample], lower_is_better: bool) -> dict[str, Any]:
    """The mean difference, with its 95% interval and a verdict on the first model."""
    difference, interval = mean_ratio(differences)
    if interval is None:
        verdict = "too few items to tell"
    elif interval[0] <= 0 <= interval[1]:
        verdict = "no clear difference"
    else:
        verdict = "better" if (interval[1] < 0) == lower_is_better else "worse"
    return {"difference": difference, "interval": interval, "verdict": verdict}


def paired_difference(differences: np.ndarray, weights: np.ndarray, lower_is_better: bool) -> dict[str, Any]:
    return compare([(differences, weights)], lower_is_better)


def wilson_interval(right: int, count: int) -> list[float]:
    """The 95% interval of an accuracy. Unlike resampling, it does not shrink to nothing at 0% and 100%."""
    middle = (right + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(right * (count - right) / count + Z**2 / 4) / (count + Z**2)
    return [middle - half if right else 0.0, middle + half if right < count else 1.0]
