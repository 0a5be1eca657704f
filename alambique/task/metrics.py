"""Score answers by the metric that suits them, for `distill`, `label`, `eval` and the card alike.

accuracy   labels, numbers, dates, anything short, and JSON that always has the same amount in it
f1         over values, wherever answers hold lists or may be empty, so that saying nothing earns nothing
chrf       prose
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal

import numpy as np

from alambique.task.bootstrap import compare, mean_ratio, ratio_difference, wilson_interval
from alambique.task.matching import MATCHES, first_json, likeliest_match

Metric = Literal["accuracy", "f1", "chrf"]
Kind = Literal["label", "labels", "json", "text"]

PROSE_WORDS = 5  # Free text is prose if its median answer has this many words.
LIST_SHARE, EMPTY_SHARE = 0.05, 0.01  # With this share of lists or of empty answers, values are counted.
PAIR_NAMES = frozenset({"name", "type", "label", "entity", "slot", "key", "field", "nome", "tipo", "campo"})
PAIR_VALUES = frozenset({"value", "text", "valor", "texto"})
MAX_DEPTH = 32

Value = tuple[str, str]  # These are a field's name, and one of its values as text.


@dataclass(frozen=True)
class Score:
    metric: Metric
    score: float
    interval: list[float] | None
    n: int

    @staticmethod
    def of(stored: Mapping[str, Any]) -> "Score":
        return Score(stored["metric"], stored["score"], stored["interval"], stored["n"])

    def __str__(self) -> str:
        span = " ({:.1f} to {:.1f})".format(*(100 * end for end in self.interval)) if self.interval else ""
        return in_words(self.metric, self.score) + span


def in_words(metric: str, score: float) -> str:
    return {"accuracy": "{:.1f}%", "f1": "F1 {:.1f}", "chrf": "chrF {:.1f}"}[metric].format(100 * score)


@dataclass(frozen=True)
class Grades:
    """Holds each row's part of a score, which is the sum of `earned` over that of `sizes`."""

    metric: Metric
    earned: np.ndarray
    sizes: np.ndarray  # Under F1 this is 0 where nothing was wanted and nothing was given.
    right: np.ndarray  # This is 1 for a wholly right answer and 0 for any other, or the row's chrF.

    @property
    def mean(self) -> float:
        return float(self.earned.sum() / self.sizes.sum()) if self.sizes.any() else 0.0

    def score(self) -> Score:
        if self.metric == "accuracy":
            return Score(
                self.metric, self.mean, wilson_interval(int(self.earned.sum()), len(self.earned)), len(self.earned)
            )
        counted = self.sizes > 0
        interval = mean_ratio([(self.earned[counted], self.sizes[counted])])[1] if counted.any() else None
        if interval and interval[0] == interval[1]:  # Resampling rows that all score alike shows no doubt.
            interval = wilson_interval(round(self.mean * counted.sum()), int(counted.sum()))
        return Score(self.metric, self.mean, interval, len(self.earned))

    def against(self, other: "Grades") -> dict[str, Any]:
        """Return the paired difference from other answers to the same rows, with its interval and a verdict."""
        return compare(*ratio_difference((self.earned, self.sizes), (other.earned, other.sizes)), False)


@dataclass(frozen=True)
class FieldScore:
    name: str
    precision: float
    recall: float
    f1: float
    n: int  # This many values were wanted.


def answer_text(value: Any) -> str:
    """Return a prediction's value as the text that a row would hold."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def chrf_of(got: Sequence[str], expected: Sequence[str]) -> list[float]:
    """Return each answer's chrF, from 0 to 100."""
    from sacrebleu.metrics import CHRF

    metric = CHRF()
    return [metric.sentence_score(ours, [theirs]).score for ours, theirs in zip(got, expected, strict=True)]


def metric_for(kind: Kind, answers: Sequence[str]) -> Metric:
    sample = answers[:: 1 + len(answers) // 5000]
    filled = [answer for answer in sample if values_of(kind, answer)]
    is_words = kind == "text" and filled and likeliest_match(filled) == "exact"
    if is_words and median(len(answer.split()) for answer in filled) >= PROSE_WORDS:
        return "chrf"
    lists = sum(_holds_list(first_json(answer)) for answer in filled) if kind in ("json", "labels") else 0
    return "f1" if lists > LIST_SHARE * len(sample) or len(filled) < (1 - EMPTY_SHARE) * len(sample) else "accuracy"


def _holds_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and any(map(_holds_list, value.values())))


def values_of(kind: Kind, answer: str) -> Counter[Value]:
    """Return the values that an answer holds. Null, "" and empty lists are none."""
    if not answer.strip():
        return Counter()
    if kind in ("json", "labels") and isinstance(value := first_json(answer), dict | list):
        found = Counter(_values(value, "", "", MAX_DEPTH))
        return Counter((json.loads(text), "") for _, text in found) if kind == "labels" else found
    return Counter([(answer.strip(), "") if kind == "label" else ("answer", answer.strip())])


def _values(value: Any, name: str, owner: str, depth: int) -> Iterator[Value]:
    if depth and isinstance(value, dict):
        for key, inner in value.items():
            yield from _values(inner, f"{name}.{key}".lstrip("."), owner, depth - 1)
    elif depth and isinstance(value, list):
        for item in value:
            keys = sorted(item, key=lambda key: key.lower() in PAIR_VALUES) if isinstance(item, dict) else []
            if len(keys) == 2 and keys[0].lower() in PAIR_NAMES and keys[1].lower() in PAIR_VALUES:
                yield from _values(item[keys[1]], f"{name}.{item[keys[0]]}".lstrip("."), owner, depth - 1)
            else:
                # A record's values count only in that record, which is known by its longest text.
                texts = [item[key] for key in sorted(keys) if isinstance(item[key], str)]
                yield from _values(item, name, f"{owner}{max(texts, key=len)}: " if texts else owner, depth - 1)
    elif value not in (None, ""):
        whole = int(value) if isinstance(value, float) and value.is_integer() else value
        yield name or "answer", owner + json.dumps(whole, ensure_ascii=False)


def grade(kind: Kind, got: Sequence[str | None], expected: Sequence[str], metric: Metric | None = None) -> Grades:
    """Grade each answer, by default with the metric that suits the expected ones. None is never right."""
    metric = metric or metric_for(kind, expected)
    pairs, ones = [(ours or "", theirs) for ours, theirs in zip(got, expected, strict=True)], np.ones(len(got))
    if metric == "chrf":
        scores = np.array(chrf_of([ours for ours, _ in pairs], expected)) / 100
        scores[[ours.strip() == theirs.strip() for ours, theirs in pairs]] = 1
        return Grades(metric, scores, ones, scores)
    filled = [answer for answer in expected if answer.strip()]
    match = {"label": "exact", "json": "json", "labels": "json"}.get(kind) or likeliest_match(filled or ["text"])
    right = np.array([ours.strip() == theirs.strip() or MATCHES[match](ours, theirs) for ours, theirs in pairs], float)
    right *= [answer is not None for answer in got]
    if metric == "accuracy":
        return Grades(metric, right, ones, right)
    values = [(values_of(kind, ours), values_of(kind, theirs)) for ours, theirs in pairs]
    sizes = np.array([ours.total() + theirs.total() for ours, theirs in values], float)
    earned = np.where(right, sizes, [2.0 * (ours & theirs).total() for ours, theirs in values])
    if kind == "labels":  # Their order means nothing.
        right = np.array(
            [ours == theirs and answer is not None for (ours, theirs), answer in zip(values, got, strict=True)], float
        )
    return Grades(metric, earned, sizes, right)


def field_scores(kind: Kind, got: Sequence[str | None], expected: Sequence[str]) -> list[FieldScore]:
    """Return the score of each label or field, the commonest first."""
    counts: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
    for answer, wanted in zip(got, expected, strict=True):
        ours, theirs = values_of(kind, answer or ""), values_of(kind, wanted)
        for column, values in enumerate((ours & theirs, ours, theirs)):
            for (name, _), count in values.items():
                counts[str(name)][column] += count
    scores = [
        FieldScore(name, hits / max(given, 1), hits / max(wanted, 1), 2 * hits / (given + wanted), wanted)
        for name, (hits, given, wanted) in counts.items()
    ]
    return sorted(scores, key=lambda each: (-each.n, each.name))
