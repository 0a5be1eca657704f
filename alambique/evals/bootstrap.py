"""Is a difference between two models more than the luck of the sample? Resample the items, keeping the pairs."""

from typing import Any

import numpy as np

RESAMPLES = 2000
FEWEST_ITEMS = 10


def paired_difference(differences: np.ndarray, weights: np.ndarray, lower_is_better: bool) -> dict[str, Any]:
    """sum(differences) / sum(weights), with its 95% interval and a verdict on the first model."""
    result: dict[str, Any] = {"difference": float(differences.sum() / weights.sum())}
    if len(weights) < FEWEST_ITEMS:
        return result | {"interval": None, "verdict": "too few items to tell"}
    random = np.random.default_rng(0)
    picks = (random.integers(len(weights), size=len(weights)) for _ in range(RESAMPLES))
    low, high = np.quantile([differences[pick].sum() / weights[pick].sum() for pick in picks], [0.025, 0.975])
    verdict = "no clear difference" if low <= 0 <= high else "better" if (high < 0) == lower_is_better else "worse"
    return result | {"interval": [float(low), float(high)], "verdict": verdict}
