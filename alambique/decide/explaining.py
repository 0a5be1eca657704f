"""Which part of the state a decision rests on: take each out in turn, and see how far the probabilities move."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from alambique.decide.fields import Row
from alambique.decide.loading import score_rows
from alambique.decide.portable import Decider, Decision, state_text

MAX_PATH_CHARS = 200  # a field nested deeper is taken out whole
SENTENCE = re.compile(r"\S.*?(?:[.!?…]+[\"'”’»)]*(?=\s)|[。！？]+|$)", re.MULTILINE)


def explain(decider: Decider, row: Row, decision: Decision) -> dict[str, Any] | None:
    """None for a row without a state. The shift is the share of probability that changes hands."""
    parts = dict(removals(row.state))
    before = np.array(list(decision.probabilities.values()))
    found: list[dict[str, Any]] = []
    scored = score_rows(decider, [replace(row, state=rest) for rest in parts])
    for part, cosines in zip(parts.values(), scored, strict=True):
        if isinstance(cosines, np.ndarray):
            without = decider.conclude(row.options, cosines)
            found.append(
                {
                    "sentence": part,
                    "shift": float(np.abs(np.array(list(without.probabilities.values())) - before).sum() / 2),
                    "probability_without": without.probabilities[decision.choice],
                    "choice_without": without.choice,
                }
            )
    return max(found, key=lambda each: each["shift"], default=None)


def removals(state: str) -> Iterator[tuple[str, str]]:
    """(what is left, what was taken out) for each sentence. In JSON a field counts as one, or as those of its text."""
    try:
        value = json.loads(state) if state.startswith(("{", "[")) else state
    except (ValueError, RecursionError):
        value = state
    return ((state_text(rest), part) for rest, part in _without(value, ""))


def _without(value: Any, path: str) -> Iterator[tuple[Any, str]]:
    if isinstance(value, str):
        for found in SENTENCE.finditer(value):
            rest = value[: found.start()] + value[found.end() :].lstrip(" ")
            yield rest.strip(), f"{path}{': ' if path else ''}{found[0].strip()}"
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        inner, rest = value[key], value.copy()
        place = f"{path}[{key}]" if isinstance(value, list) else f"{path}{'.' if path else ''}{key}"
        parts = SENTENCE.findall(inner)[1:] if isinstance(inner, str) else isinstance(inner, dict | list) and inner
        if parts and len(place) < MAX_PATH_CHARS:
            for less, part in _without(inner, place):
                rest = value.copy()
                rest[key] = less
                yield rest, part
        else:
            del rest[key]
            yield rest, f"{place}: {inner if isinstance(inner, str) else json.dumps(inner)}"
