"""Let a field student whose answer is one label stand in for a decision model.

A state's vector is the student's probability of each label, and an option's is 1 at its own label. Their product, which
for a decision model is a cosine, is then that option's probability.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from alambique.decide.portable import Decider, Decision, Head, Layout, Pass, TooLong, state_text
from alambique.runtime.decoding import softmax
from alambique.runtime.student import MAX_CHARS, FieldStudent

STATE, OPTION = 0, 1


class LabelLayout(Layout):
    def __init__(self, labels: Sequence[str]) -> None:
        self.head = Head("separate", MAX_CHARS, STATE, STATE, OPTION, 1.0, (0.0, 0.0), options=tuple(labels))
        self._places = {label: place for place, label in enumerate(labels)}

    def lay_out(self, state: Any, question: str, options: Sequence[str]) -> list[Pass]:
        if len(text := state_text(state) or question) > MAX_CHARS:
            raise TooLong(f"the state has {len(text):,} characters, and the model reads {MAX_CHARS:,}")
        if not self._places.keys() & set(options):
            raise TooLong("this student chooses among the labels that it was trained on, and none is an option")
        offered = [Pass((OPTION, self._places.get(option, -1)), ((0, 1),)) for option in options]
        return [Pass((STATE, *map(ord, text)), ((0, 1),)), *offered]


class LabelDecider(Decider):
    def __init__(self, student: FieldStudent) -> None:
        self._student = student
        super().__init__(LabelLayout(student.plan.labels), lambda passes: np.stack(list(map(self._vector, passes))))

    def _vector(self, each: Pass) -> np.ndarray:
        if each.ids[0] == OPTION:
            return (np.arange(len(self.layout.head.options)) == each.ids[1]).astype(float)
        return softmax(self._student.scores("".join(map(chr, each.ids[1:])))[2].astype(float))

    def conclude(self, options: Sequence[str], cosines: np.ndarray) -> Decision:
        return Decision(*self._student.choice(dict(zip(options, cosines.tolist(), strict=True))))
