"""Build a field student's parts for the training loop: its rows with their frozen vectors, its network and its loss."""

import logging
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from alambique.config.schema import Fields, Recipe
from alambique.data.rows.corpus import stable_order
from alambique.fields.batches import FrozenLayers, Item, Source
from alambique.fields.dataset import Dataset
from alambique.fields.encoder import Encoder, load_encoder
from alambique.fields.graph import Graph
from alambique.fields.losses import Losses, Wanted
from alambique.fields.mixing import Mixer
from alambique.fields.more_rows import Swaps, name_rows, taught, untagged_row
from alambique.fields.neighbours import with_neighbours_votes
from alambique.fields.network import Network
from alambique.fields.network_graph import add_encoder, add_network
from alambique.fields.objective import FieldLoss, network_outputs
from alambique.fields.saving import Part, save_student
from alambique.fields.targets import Row
from alambique.models.progress import Progress
from alambique.models.resolve import ModelRef
from alambique.pipeline.setup import Setup
from alambique.runs.state import Figures
from alambique.runtime.student import FieldStudent

log = logging.getLogger(__name__)


class FieldParts:
    cache = None

    def __init__(self, setup: Setup, dataset: Dataset, linear: dict[str, Part], teacher: FieldStudent | None) -> None:
        inputs, vocabulary, device = setup.inputs, setup.vocabulary, setup.group.device
        recipe, settings, base = inputs.recipe, inputs.recipe.fields, inputs.base
        assert settings
        self._dataset, self._device, self._mixer, self._linear = dataset, device, Mixer(dataset), linear
        self._tokenizer = vocabulary.files["tokenizer.json"] if base else None
        self._encoder = _encoder(base, vocabulary.backend, settings) if base else None
        self._frozen = FrozenLayers(self._encoder, vocabulary.backend) if self._encoder else None
        rows, wanted = _training_rows(dataset, recipe, teacher)
        keys, uses = np.unique(np.concatenate([row.keys for row in rows]), return_counts=True)
        self._known = np.sort(keys[np.argsort(-uses, kind="stable")[: settings.features]])
        slices = dataset.plan.head_slices
        items = self._items(rows, wanted)
        if dataset.task.kind == "label" and self._encoder and self._encoder.layers:
            items = with_neighbours_votes(items, [not row.target.labels for row in rows])
        self._dev = self._items(dataset.dev, [Wanted.of(dataset.plan, row.target, slices) for row in dataset.dev])
        name, words = inputs.training[0].name, sum(len(row.keys) for row in rows)
        self.source = Source(items, name, settings.batch_words, recipe.train.seed)
        self.facts: dict[str, dict[str, Any]] = {name: {"rows": len(rows), "corpus_tokens": words}}
        self.valid_tokens = 3 * sum(len(row.keys) for row in dataset.dev)  # Decoding costs more than the network.
        torch.manual_seed(recipe.train.seed)
        prior = np.mean([each.labels for each in wanted[:: 1 + len(wanted) // 20_000]], 0, dtype=float)
        self.model = Network(dataset.plan, settings, len(self._known), self._encoder, prior).to(device)
        self.objective = FieldLoss(self.model, dataset.plan, device, settings.batch_words * len(rows) / words)

    def _items(self, rows: list[Row], wanted: list[Wanted]) -> list[Item]:
        items = []
        for row, target in zip(rows, wanted, strict=True):
            places = np.minimum(np.searchsorted(self._known, row.keys), len(self._known) - 1)
            items.append(Item(np.where(self._known[places] == row.keys, places + 1, 0), None, target))
        if not self._frozen:
            return items
        encoded = self._frozen.run([row.text for row in rows])
        return [replace(item, frozen=frozen) for item, frozen in zip(items, encoded, strict=True)]

    def validate(self) -> Figures:
        outputs = network_outputs(self.model, self._dev, self._device)
        return {"valid_loss": self._mixer.loss(outputs), "valid_accuracy": self._mixer.grade(outputs).mean}

    def rehearse(self, every: int) -> float:
        self.validate()
        return 1.0

    def save(self, folder: Path) -> dict[str, Any]:
        encoder = self._encoder

        def add_to(graph: Graph) -> None:
            add_network(graph, self.model, self._known, add_encoder(graph, encoder) if encoder else None)

        parameters = sum(map(torch.numel, self.model.parameters())) + (encoder.parameters if encoder else 0)
        outputs = network_outputs(self.model, self._dev, self._device)
        network = Part(outputs, parameters, add_to, self._tokenizer, len(encoder.positions) if encoder else 0)
        return save_student(self._dataset, self._linear | {"network": network}, folder)


def _encoder(base: ModelRef, tokenizer: Tokenizer, settings: Fields) -> Encoder:
    whole = Tokenizer.from_file(str(base.folder / "tokenizer.json")).get_vocab()
    kept = [whole[token] for token, _ in sorted(tokenizer.get_vocab().items(), key=lambda pair: pair[1])]
    encoder = load_encoder(base.fetch(), base.config, 0 if settings.embedding else settings.layers, kept)
    return encoder.narrowed(settings.embedding) if settings.embedding else encoder


def _training_rows(dataset: Dataset, recipe: Recipe, teacher: FieldStudent | None) -> tuple[list[Row], list[Wanted]]:
    """Return the user's rows, those that are made from them and, with a teacher, those that had no answer."""
    assert recipe.fields
    plan, most, slices = dataset.plan, recipe.fields.rows, dataset.plan.head_slices
    rows = [dataset.train[index] for index in sorted(stable_order(len(dataset.train), recipe.train.seed)[:most])]
    rows += Swaps(plan, rows).rows(recipe.fields.swapped_rows, recipe.train.seed) + name_rows(plan, len(rows))
    wanted = [Wanted.of(plan, row.target, slices) for row in rows]
    if not (teacher and (distill := recipe.distill)):
        return rows, wanted
    rows += [untagged_row(plan, text, {}) for text in dataset.unanswered[: recipe.fields.unanswered_rows]]
    share, losses = distill.kl_weight / (distill.kl_weight + distill.ce_weight), Losses(plan)
    progress, soft = Progress(len(rows), "rows read by the teacher"), []
    for row, own in zip_longest(rows, wanted):
        soft.append(taught(teacher, losses, row, own, share))
        progress.advance(1)
    return rows, soft
