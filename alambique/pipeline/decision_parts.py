"""Build a decision model's parts: an encoder, rows of options, and the decision loss."""

from pathlib import Path
from typing import Any

import torch

from alambique.decide.batches import DecisionSource
from alambique.decide.dataset import Dataset, own_tokens
from alambique.decide.encoder import add_marker, freeze_pooler, load_encoder, save_decider
from alambique.decide.model import load_decider
from alambique.decide.objective import DecisionLoss
from alambique.decide.portable import Layout
from alambique.decide.validation import Validation
from alambique.pipeline.setup import Setup
from alambique.runs.state import Figures


class DecisionParts:
    cache = None

    def __init__(self, setup: Setup, layout: Layout, dataset: Dataset) -> None:
        inputs, recipe, group = setup.inputs, setup.inputs.recipe, setup.group
        assert inputs.base
        self._vocabulary, self._group = setup.vocabulary, group
        self.source = DecisionSource(dataset.training, layout, setup.stages, recipe.train.batch, recipe.train.seed)
        self.facts = {name: {"decisions": len(rows)} for name, rows in dataset.training.items()}
        self.valid_tokens = sum(own_tokens(layout, row) for rows in dataset.valid.values() for row in rows)

        torch.manual_seed(recipe.train.seed)  # It seeds the adapter, and a pooler that the base lacks.
        self.model = load_encoder(inputs.base, group.device)
        if not inputs.base.decides:
            add_marker(self.model, layout.head)
        self._adapted: Any = None
        if recipe.lora:
            from alambique.lora.adapter import attach_adapter

            self._adapted = attach_adapter(self.model, recipe.lora)
            freeze_pooler(self.model)
        teacher = load_decider(inputs.teacher, group.device.type) if inputs.teacher else None
        self.objective = DecisionLoss(self.model, layout, recipe.distill, teacher)
        self._validation = Validation(self.model, layout, dataset)

    def validate(self) -> Figures:
        return self._validation.figures(self._group)

    def rehearse(self, every: int) -> float:
        return self._validation.rehearse(self._group, every)

    def save(self, folder: Path) -> None:
        """Save the model with any adapter merged, since the marker's row is not in the base."""
        if self._adapted:
            self._adapted.merge_and_unload()
        save_decider(self.model, self._vocabulary, self._validation.calibrated_head(), folder)
