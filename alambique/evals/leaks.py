"""Check for leaks: read again what a run and its ancestors were trained on, and look for test items in it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from alambique.data.rows.corpus import corpora
from alambique.data.rows.split import Split
from alambique.data.rows.upgrading import finder_for
from alambique.data.tokens.batches import shards_read
from alambique.decide.dataset import trained_states
from alambique.errors import InputError
from alambique.evals.overlap import overlaps
from alambique.models.lineage import lineage
from alambique.models.resolve import ModelRef
from alambique.runs.folder import RunFolder
from alambique.runs.state import State
from alambique.task.example import read_examples

LEAKED = 0.5  # An item has leaked if at least this share of its word n-grams is in the training text.
MAX_CHARS = 4 << 30
ANNOUNCED_CHARS = 100 << 20

Leak = dict[str, Any]

log = logging.getLogger(__name__)


def find_leaks(model: ModelRef, sets: Sequence[Sequence[str]]) -> list[Leak | None]:
    """Return how much of each set of items leaked, or None where no training text is known, as for a Hub model."""
    training = _TrainingText(model)
    shares = overlaps([item for items in sets for item in items], training) if model.run and sets else None
    if shares is None or not training.chars:
        return [None] * len(sets)
    found: list[Leak | None] = []
    for items, part in zip(sets, np.split(shares, np.cumsum(list(map(len, sets)))[:-1]), strict=True):
        share = float(np.average(part, weights=[max(len(item), 1) for item in items]))
        found.append(
            {"items": int((part >= LEAKED).sum()), "n": len(items), "share": share, "complete": training.complete}
        )
    return found


class _TrainingText:
    def __init__(self, model: ModelRef) -> None:
        self._model, self.chars, self.complete = model, 0, True

    def __iter__(self) -> Iterator[str]:
        for run in self._runs():
            try:
                for text in _texts_of(run):
                    if self.chars < ANNOUNCED_CHARS <= self.chars + len(text):
                        log.info("Looking for leaks in the training text.")
                    self.chars += len(text)
                    if self.chars > MAX_CHARS:
                        self.complete = False
                        return
                    yield text
            except InputError as error:
                self.complete = False
                log.warning("The leak check cannot read what %s was trained on: %s", run.path.name, error)

    def _runs(self) -> Iterator[RunFolder]:
        try:
            for model in lineage(self._model):
                if model.run is None:
                    return
                yield model.run
                base, started_from = model.run.recipe().model.base, model.run.summary()["fingerprints"]["base"]
                if base and base.endswith(f"@{started_from}"):
                    return  # The text of a Hub model is not known, so it need not be looked up.
        except InputError as error:
            self.complete = False
            log.warning("The leak check leaves out what the base was trained on: %s", error)


def _texts_of(run: RunFolder) -> Iterator[str]:
    recipe = run.recipe()
    position: dict[str, Any] = {}
    with suppress(OSError, InputError):  # Without the checkpoint, every shard counts as read.
        position = State.read(run.checkpoint_file).position
    run.check_inputs()
    held_out, listed = Split.load(run.inputs / "valid.json").held_out, run.data_files()
    for corpus in corpora(recipe, finder_for(run))[0]:
        was = {digest for _, digest in listed.get(f"source {corpus.name}", [])}
        if was != {file.digest for file in corpus.files}:
            raise InputError(f"the files of source {corpus.name} have changed since.")
        if recipe.decision:
            yield from trained_states(run, corpus)
            continue
        if recipe.fields:
            paths = [path for source in recipe.data.sources if source.name == corpus.name for path in source.path]
            examples = (each for path in paths for each in read_examples(path, recipe.data.columns))
            yield from (f"{each.prompt.text}\n{each.answer}" for each in examples if each.answer is not None)
            continue
        shards = shards_read(position[corpus.name]) if corpus.name in position else None
        for block in islice(corpus.blocks(held_out), shards):
            yield from ("\n".join(document.parts) for document in block.documents)
