"""Choose the confidence from which answers can be trusted, so that the promise holds on fresh rows."""

from dataclasses import dataclass

import numpy as np

from alambique.task.metrics import Grades

RISK = 0.05  # This is the chance, at any one threshold, that the bound is above the truth.


@dataclass(frozen=True)
class Coverage:
    threshold: float
    share: float  # This share of the rows reaches the threshold.
    accuracy: float  # This share of those is right. Rows where nothing was wanted or given are not counted.
    target: float
    n: int


def lower_bound(right: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the Clopper-Pearson bound. It holds for a mean of scores between 0 and 1 too, where it is cautious."""
    from scipy.special import betaincinv

    return np.where(right > 0, betaincinv(np.maximum(right, 1e-9), rows - right + 1, RISK), 0)


def choose_threshold(grades: Grades, confidences: np.ndarray, target: float) -> float | None:
    """Return the lowest threshold at which the answers clearly reach `target`, or None.

    A rightly empty answer is left out: there are often so many that they would carry the rest.
    """
    counted = grades.sizes > 0
    order = np.argsort(-confidences[counted], kind="stable")
    ranked, right = confidences[counted][order], np.cumsum(grades.right[counted][order])
    whole = np.append(ranked[:-1] > ranked[1:], True)[: len(ranked)]  # No threshold parts equal confidences.
    reaching = np.flatnonzero(whole & (lower_bound(right, np.arange(1, len(order) + 1)) >= target))
    return float(ranked[reaching[-1]]) if len(reaching) else None


def coverage_at(threshold: float, grades: Grades, confidences: np.ndarray, target: float) -> Coverage:
    sure = confidences >= threshold
    counted = sure & (grades.sizes > 0)
    accuracy = float(grades.right[counted].mean()) if counted.any() else 0.0
    return Coverage(threshold, float(sure.mean()), accuracy, target, len(sure))


def rows_needed(target: float) -> int:
    """Return how many answers must all be right before any threshold can promise `target`."""
    return int(np.ceil(np.log(RISK) / np.log(target)))
