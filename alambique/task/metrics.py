"""Grade answers to a task in the way that suits their shape: labels and JSON exactly, and free text by chrF."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from alambique.task.bootstrap import mean_ratio, wilson_interval
from alambique.task.matching import MATCHES, likeliest_match

FEWEST_TAKEN = 5


def chrf_of(got: Sequence[str], expected: Sequence[str]) -> list[float]:
    """Return each answer's chrF, from 0 to 100."""
    from sacrebleu.metrics import CHRF

    metric = CHRF()
    return [metric.sentence_score(ours, [theirs]).score for ours, theirs in zip(got, expected, strict=True)]


def grade(kind: str, got: Sequence[str | None], expected: Sequence[str]) -> tuple[str, np.ndarray]:
    """Return the metric's name, and each row's score from 0 to 1. A missing answer scores 0."""
    answers = [answer or "" for answer in got]
    match = {"label": "exact", "json": "json"}.get(kind) or likeliest_match(expected)
    if kind == "text" and match == "exact":
        return "chrf", np.array(chrf_of(answers, expected)) / 100
    return "accuracy", np.array(list(map(MATCHES[match], answers, expected)), float)


def summarise(metric: str, scores: np.ndarray) -> dict[str, Any]:
    """Return the mean of the rows' scores with its 95% interval."""
    score, interval = mean_ratio([(scores, np.ones(len(scores)))])
    if metric == "accuracy":
        interval = wilson_interval(int(scores.sum()), len(scores))
    return {"metric": metric, "score": score, "interval": interval, "n": len(scores)}


def score_in_words(result: dict[str, Any]) -> str:
    unit = "%" if result["metric"] == "accuracy" else ""
    span = " ({:.1f} to {:.1f})".format(*(100 * end for end in result["interval"])) if result["interval"] else ""
    return f"{'' if unit else 'chrF '}{100 * result['score']:.1f}{unit}{span}"


def confident_share(scores: np.ndarray, confidences: np.ndarray, target: float) -> dict[str, Any] | None:
    """Return the lowest threshold at which the answers that reach it score `target` on average, if there is one."""
    order = np.argsort(-confidences, kind="stable")
    ranked, means = confidences[order], np.cumsum(scores[order]) / np.arange(1, len(order) + 1)
    whole = np.append(ranked[:-1] > ranked[1:], True)  # A threshold cannot part answers of equal confidence.
    reaching = np.flatnonzero(whole & (means >= target - 1e-12))
    if not len(reaching) or reaching[-1] + 1 < FEWEST_TAKEN:
        return None
    last = int(reaching[-1])
    found = {"threshold": float(ranked[last]), "share": (last + 1) / len(order), "accuracy": float(means[last])}
    return found | {"target": target, "n": len(order)}
