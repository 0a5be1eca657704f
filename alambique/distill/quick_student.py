"""Fit a student in a second or two, whose doubts and mistakes steer what a teacher is asked.

For labels it is a logistic regression on the frozen encoder's sentence vectors, each computed once. For other answers,
or without the encoder, it is a linear field student.
"""

import logging
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from alambique.config.loading import read_table
from alambique.errors import InputError
from alambique.fields.batches import FrozenLayers
from alambique.fields.dataset import prepare
from alambique.fields.encoder import load_encoder
from alambique.fields.linear import fit_linear
from alambique.fields.locating import Text
from alambique.fields.saving import linear_part, save_student
from alambique.models.resolve import resolve
from alambique.recipes.builtin import builtin_file
from alambique.runtime.prediction import Prediction
from alambique.runtime.student import load
from alambique.students.fields import recipe_for
from alambique.students.protocol import Brief, Wishes
from alambique.task.description import describe_task
from alambique.task.example import Example
from alambique.task.frame import Frame
from alambique.task.prompts import Prompt
from alambique.teacher.choosing import Predict
from alambique.teacher.shots import input_of

ENCODED_CHARS = 600  # The start of a text says enough to rank it, and the whole pool goes through the encoder.
LINEAR_SECONDS = 2
CALIBRATING_EVERY = 10

log = logging.getLogger(__name__)


class QuickStudent:
    """Takes rows and inputs as the teacher reads them, and leaves out the frame itself."""

    def __init__(self, frame: Frame, wishes: Wishes) -> None:
        self._frame, self._wishes = frame, replace(wishes, base=None)
        self._layers: FrozenLayers | None = None
        self._looked_for_encoder = False
        self._vectors: dict[str, np.ndarray] = {}

    def fit(self, examples: list[Example]) -> Predict:
        rows = list(map(self._bare, examples))
        task = describe_task(rows)
        if task.kind == "label" and not self._looked_for_encoder:
            self._layers, self._looked_for_encoder = _frozen_layers(Brief(task, self._wishes, rows, (), Path())), True
        by_vectors = task.kind == "label" and len({row.answer for row in rows}) > 1
        predict = self._on_vectors(self._layers, rows) if self._layers and by_vectors else _on_words(rows)
        return lambda texts: predict(list(map(self._frame.read_text, texts)))

    def _bare(self, row: Example) -> Example:
        text = self._frame.read_text(input_of(row.prompt))
        spans = row.spans if text == row.prompt.turns[-1][1] else ()
        return replace(row, prompt=Prompt((("user", text),), bare=True), spans=spans)

    def _on_vectors(self, layers: FrozenLayers, rows: Sequence[Example]) -> Predict:
        from sklearn.linear_model import LogisticRegression

        encode = partial(self._encode, layers)
        labels, wanted = np.unique([row.answer or "" for row in rows], return_inverse=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")
            model = LogisticRegression(C=10, max_iter=200).fit(encode([row.prompt.text for row in rows]), wanted)

        def predict(texts: list[str]) -> list[Prediction]:
            """Return each label with its lead over the next, which picks better rows than its probability does."""
            chances = model.predict_proba(encode(texts))
            margins = np.diff(np.sort(chances)[:, -2:])[:, 0]
            return list(map(Prediction, labels[chances.argmax(1)].tolist(), margins.tolist()))

        return predict

    def _encode(self, layers: FrozenLayers, texts: Sequence[str]) -> np.ndarray:
        new = [text for text in dict.fromkeys(texts) if text not in self._vectors]
        found = layers.sentences([Text(text[:ENCODED_CHARS]) for text in new])
        self._vectors.update((text, each / np.linalg.norm(each)) for text, each in zip(new, found, strict=True))
        return np.stack([self._vectors[text] for text in texts])


def _frozen_layers(brief: Brief) -> FrozenLayers | None:
    """Return the encoder that the job's network will have, if it has one and that can be fetched."""
    table = read_table(builtin_file(recipe_for(brief)))
    if "model" not in table:
        return None
    try:
        folder = (base := resolve(table["model"]["base"])).fetch()
    except InputError as error:
        log.warning("Rows are chosen by their words alone, since the encoder cannot be had: %s", error)
        return None
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return FrozenLayers(load_encoder(folder, base.config, table["fields"]["layers"]), tokenizer)


def _on_words(rows: Sequence[Example]) -> Predict:
    train = [row for place, row in enumerate(rows) if place % CALIBRATING_EVERY]
    dataset = prepare(train, rows[::CALIBRATING_EVERY])
    part = linear_part(fit_linear(dataset.plan, dataset.train, LINEAR_SECONDS), dataset)
    with tempfile.TemporaryDirectory() as folder:
        save_student(dataset, {"linear": part}, Path(folder))
        return load(folder).predict
