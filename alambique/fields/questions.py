"""Work out whether the inputs are passages, each with a question that says which span is wanted."""

from dataclasses import replace

import numpy as np

from alambique.fields.locating import Text
from alambique.fields.planning import Column
from alambique.fields.targets import Aligner
from alambique.runtime.plan import Plan
from alambique.runtime.question import Echoes

SAMPLED_ROWS, SAMPLED_WORDS, FEWEST_ROWS = (40, 200), 100_000, 10
IN_PASSAGE = 0.9  # This share of the rows with a span has it outside the question.
NEAR = 0.65  # Its spans have more repeated words around them than this share of the passage's words. Chance gives 0.5.


def with_question(plan: Plan, rows: Column) -> Plan:
    """Return the plan with the side of its question, if spans stand near the words that a line there repeats."""
    if not plan.tags or plan.root.kind == "edit":
        return plan
    aligner, words = Aligner(plan), np.mean([len(text.words) for text, _ in rows])
    sample = int(np.clip(SAMPLED_WORDS / words, *SAMPLED_ROWS))
    tagged = [(text, aligner.target(text, value).tags > 0) for text, value in rows[:: 1 + len(rows) // sample]]
    tagged = [(text, inside) for text, inside in tagged if inside.any()]

    def nearness(side: str) -> float:
        ranks = [rank for text, inside in tagged if (rank := _rank(text, inside, side)) is not None]
        if len(ranks) < max(IN_PASSAGE * len(tagged), FEWEST_ROWS):
            return 0.0
        return float(np.mean(ranks) - 2 * np.std(ranks) / len(ranks) ** 0.5)

    best, side = max((nearness(side), side) for side in ("first", "last"))
    return replace(plan, question=side) if best > NEAR else plan


def _rank(text: Text, inside: np.ndarray, side: str) -> float | None:
    """Return the share of the passage's words that have fewer repeated words around them than those `inside` spans."""
    echoes = Echoes(text.text, text.words, side)
    around, passage = echoes.before + echoes.after, ~echoes.asking
    words_before, words_after = passage.argmin(), passage[::-1].argmin()
    if not (inside & passage).any() or side != ("first" if words_before < words_after else "last"):
        return None
    ranked, own = np.sort(around[passage]), around[inside & passage]
    return float(np.mean([np.searchsorted(ranked, own, "left"), np.searchsorted(ranked, own, "right")]) / len(ranked))
