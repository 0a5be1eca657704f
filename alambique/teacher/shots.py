"""Choose the solved examples that a teacher sees before a row: one fixed set, or that row's nearest."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from alambique.files import fingerprint
from alambique.task.example import Example
from alambique.task.fields import leaves
from alambique.task.prompts import Prompt

SHOTS = {"label": 16, "json": 8, "text": 6}
NEAREST_SHOTS = 6  # A server cannot cache these as it does a fixed set, so they are fewer.
SHOT_CHARS = 6000  # Every request pays for the shots again.
MOST_EXAMPLES, COMPARED_CHARS = 1000, 2000


def input_of(prompt: Prompt) -> str:
    """Return what the prompt says, without the system turn and the tools that many rows share."""
    return "\n\n".join(text for role, text in prompt.turns if role != "system")


def in_random_order(examples: Sequence[Example]) -> list[Example]:
    return sorted(examples, key=lambda row: fingerprint(row.prompt.text))


def fixed_shots(examples: Sequence[Example], kind: str) -> list[Example]:
    """Choose up to half of the examples, each showing as much as it can that the ones before did not."""
    waiting = in_random_order(examples)[:MOST_EXAMPLES]
    answers = [row.answer or "" for row in waiting]
    shown = [{answer} | {(leaf.path, repr(leaf.value)) for leaf in leaves(answer)} for answer in answers]
    worth, chosen = Counter(part for parts in shown for part in parts), list[int]()
    while len(chosen) < min(SHOTS[kind], (len(waiting) + 1) // 2):
        best = max(
            (i for i in range(len(waiting)) if i not in chosen), key=lambda i: sum(map(worth.__getitem__, shown[i]))
        )
        chosen.append(best)
        for part in shown[best]:
            del worth[part]
    return _that_fit([waiting[index] for index in chosen])


def _that_fit(shots: list[Example]) -> list[Example]:
    sizes = np.cumsum([len(input_of(row.prompt)) + len(row.answer or "") for row in shots])
    return shots[: max(1, int((sizes <= SHOT_CHARS).sum()))]


class NearestShots:
    """Finds the examples that share most pieces of words with a row."""

    def __init__(self, examples: Sequence[Example]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer

        self.examples = examples
        self._vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True)
        self._vectors = self._vectorizer.fit_transform(input_of(row.prompt)[:COMPARED_CHARS] for row in examples)

    def before(self, prompt: Prompt) -> list[Example]:
        """Return the row's nearest examples. The nearest of all comes last, where a model heeds it most."""
        likeness = (self._vectors @ self._vectorizer.transform([input_of(prompt)[:COMPARED_CHARS]]).T).toarray()[:, 0]
        return _that_fit([self.examples[at] for at in np.argsort(-likeness, kind="stable")[:NEAREST_SHOTS]])[::-1]
