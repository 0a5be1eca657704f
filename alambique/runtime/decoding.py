"""Turn a field student's scores into the user's own JSON, with each value's offsets and a confidence."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from alambique.runtime.chain import Chain, best_path, forbidden_moves, spans_in
from alambique.runtime.plan import COPY, MISSING, Node, Plan, Template
from alambique.runtime.prediction import Prediction, Span
from alambique.runtime.words import Bounds

_LEFT_OUT = object()
_RULED_OUT = 30.0
_HOPELESS = 1e-4  # A tag that no word has with this probability is left out of the search for the best path.


@dataclass(frozen=True)
class Calibration:
    """Holds what was chosen on the dev rows."""

    outside: float = 0.0  # This is added to the score of no span, to trade precision for recall.
    cutoff: float = 0.5  # Of several labels, those with this probability are given.
    slope: float = 1.0  # These two turn the answer's log-odds into those of its being right.
    intercept: float = 0.0

    def confidence(self, probability: float) -> float:
        return math.exp(-np.logaddexp(0, -self.slope * log_odds(probability) - self.intercept))


def log_odds(probability: float) -> float:
    probability = min(max(probability, 1e-12), 1 - 1e-12)
    return math.log(probability / (1 - probability))


class _Found(NamedTuple):
    tag: int
    start: int
    end: int
    probability: float
    value: Any


class Decoder:
    def __init__(self, plan: Plan, moves: np.ndarray, calibration: Calibration) -> None:
        self.plan, self.calibration, self.slices = plan, calibration, plan.head_slices
        self.moves = moves + forbidden_moves(plan.tag_count)

    def decode(self, text: str, words: Bounds, scores: np.ndarray, logits: np.ndarray) -> Prediction:
        """Return the answer that `scores` [words, tags] and `logits` [labels] make likeliest."""
        reading = _Reading(self, text, words, *self._guided(scores, logits))
        value = reading.build(self.plan.root)
        spans = [Span(self.plan.tags[each.tag].field, each.start, each.end, each.probability) for each in reading.used]
        confidence = self.calibration.confidence(reading.probability)
        return Prediction(value, confidence, False, tuple(sorted(spans, key=lambda span: span.start)))

    def _guided(self, scores: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores, logits, guide = scores.copy(), logits.astype(np.float64), self.plan.guide
        scores[:, 0] += self.calibration.outside
        if guide:
            label = int(logits[self.slices[guide.head]].argmax())
            penalties = np.full(len(self.plan.tags), math.log(1 + guide.rows[label]), np.float32)
            penalties[guide.tags[label]] = 0
            scores[:, 1:] -= penalties.repeat(2)
            for heads, change in ((guide.never[label], _RULED_OUT), (guide.always[label], -_RULED_OUT)):
                logits[[self.slices[head].start for head in heads]] += change
        return scores, logits


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


class _Reading:
    """Builds one answer, and multiplies up its probability."""

    def __init__(self, decoder: Decoder, text: str, words: Bounds, scores: np.ndarray, logits: np.ndarray) -> None:
        self.decoder, self.plan, self.text, self.words, self.logits = decoder, decoder.plan, text, words, logits
        self.found: defaultdict[int, list[_Found]] = defaultdict(list)
        self.used: list[_Found] = []
        self.probability = 1.0
        if self.plan.tags:
            self.chain = Chain(scores[:, None], decoder.moves, np.array([len(scores)]))
            self.marginals = self.chain.marginals()[:, 0]
            hopeful = self.marginals[:, 1::2].max(0) > _HOPELESS
            kept = np.flatnonzero(np.concatenate([[True], hopeful.repeat(2)]))
            path, score = best_path(scores[:, kept], decoder.moves[kept][:, kept])
            self.probability = math.exp(min(score - self.chain.log_total[0], 0))
            for span in spans_in(kept[path].tolist()):
                self.found[span[0]] += self._read(*span)

    def _read(self, tag: int, first: int, stop: int) -> list[_Found]:
        start, end = self.words[first][0], self.words[stop - 1][1]
        value = self.plan.tags[tag].spelling.read(self.text[start:end])
        if value is None:
            self.probability *= 0.1  # A value was seen, and could not be read.
            return []
        return [_Found(tag, start, end, self.chain.span_probability(tag, first, stop), value)]

    def _guess(self, tag: int) -> list[_Found]:
        """Return the likeliest span of a field that must have one."""
        begins, inside = self.marginals[:, 2 * tag + 1], self.marginals[:, 2 * tag + 2]
        stop = (first := int(begins.argmax())) + 1
        while stop < len(inside) and inside[stop] > begins[first] / 2:
            stop += 1
        self.probability *= float(begins[first])
        return self._read(tag, first, stop)

    def build(self, node: Node) -> Any:
        if node.kind == "object":
            if node.head is not None and (label := self._choose(node.head, None)[0]) != COPY:
                return _parsed(label)
            built = {key: self.build(inner) for key, inner in node.keys.items()}
            return {key: value for key, value in built.items() if value is not _LEFT_OUT}
        return {"value": self._value, "list": self._list, "edit": self._edit}[node.kind](node)

    def _choose(self, head: int, found: list[_Found] | None) -> tuple[str, _Found | None]:
        """Return a head's likeliest label. The spans share the probability of COPY, each adding to its own value."""
        values = self.plan.heads[head].values
        if len(values) == 1:
            return values[0], None
        chances = softmax(self.logits[self.decoder.slices[head]])
        best = int((chances if found is None else chances[:-1]).argmax())
        options: dict[str, float] = {values[best]: chances[best]}
        ranked = sorted(found or (), key=lambda each: each.probability)
        spans = {json.dumps(each.value, ensure_ascii=False): each for each in ranked}
        total = max(1.0, sum(each.probability for each in spans.values()))
        for label, each in spans.items():
            own = chances[values.index(label)] if label in values else 0.0
            options[label] = own + chances[-1] * each.probability / total
        label = max(options, key=options.__getitem__)
        self.probability *= float(options[label])
        return label, spans.get(label)

    def _value(self, node: Node) -> Any:
        found = self.found[node.tags[0]] if node.tags else []
        if node.head is not None:
            label, span = self._choose(node.head, found if node.tags else None)
            self.used += [span] if span else []
            return _parsed(label)
        if not (found := found or (self._guess(node.tags[0]) if node.empty is None else [])):
            return _parsed(node.empty if node.empty is not None else "null")
        self.used.append(best := max(found, key=lambda each: each.probability))
        return best.value

    def _in_order(self, node: Node) -> list[_Found]:
        found = sorted((each for tag in node.tags for each in self.found[tag]), key=lambda each: each.start)
        self.used += found
        return found

    def _list(self, node: Node) -> Any:
        drafts: list[dict[tuple[str, ...], Any]] = []
        for each in self._in_order(node):
            tag = self.plan.tags[each.tag]
            if (template := tag.opens or (None if drafts else self._usual_item(node))) is not None:
                drafts.append({tuple(path): _parsed(value) for path, value in template})
            drafts[-1][tuple(tag.path)] = each.value
        items = list(map(_nested, drafts))
        if node.head is not None:
            chances = np.exp(-np.logaddexp(0, -self.logits[self.decoder.slices[node.head]]))
            given = chances >= self.decoder.calibration.cutoff
            given[chances.argmax()] |= node.empty is None and not items
            self.probability *= float(np.where(given, chances, 1 - chances).prod())
            items += [json.loads(self.plan.heads[node.head].values[index]) for index in np.flatnonzero(given)]
        if "unique" in node.habits:
            items = list({json.dumps(item): item for item in items}.values())
        if "sorted" in node.habits:
            items.sort(key=str)
        if not items:
            return _parsed("[]" if node.empty is None else node.empty)
        return items[0] if len(items) == 1 and "bare" in node.habits else items

    def _usual_item(self, node: Node) -> Template:
        return next(opens for tag in node.tags if (opens := self.plan.tags[tag].opens))

    def _edit(self, node: Node) -> str:
        text, at = "", 0
        for each in self._in_order(node):
            before, after = (json.loads(part) for _, part in self.plan.tags[each.tag].opens or ())
            text, at = text + self.text[at : each.start], each.end
            if after:
                text += before + " " * before[-1:].isalnum() + each.value
            elif before:
                text += before
            elif self.text[at : at + 1].isspace():
                at += not text or text[-1].isspace()  # One of the two spaces around a deletion goes with it.
            elif not self.text[at : at + 1].isalnum():
                text = text.rstrip()
        text = (text + self.text[at:]).strip()
        return text[:1].upper() + text[1:] if "capital" in node.habits else text


def _parsed(label: str) -> Any:
    return _LEFT_OUT if label == MISSING else json.loads(label)


def _nested(draft: dict[tuple[str, ...], Any]) -> Any:
    if () in draft:
        return draft[()]
    item: dict[str, Any] = {}
    for path, value in draft.items():
        inner = item
        for key in path[:-1]:
            inner = inner.setdefault(key, {})
        if value is not _LEFT_OUT:
            inner[path[-1]] = value
    return item
