"""A decision recipe's part in a session: an encoder, rows of options, and the decision loss."""

from pathlib import Path
from typing import Any

import torch

from alambique.decide.batches import OfferSource
from alambique.decide.encoder import add_marker, freeze_pooler, load_encoder, save_decider
from alambique.decide.loading import load_decider
from alambique.decide.material import own_tokens
from alambique.decide.objective import DecisionLoss
from alambique.decide.validation import Validation
from alambique.recipes.inputs import Inputs
from alambique.runs.state import Figures
from alambique.trainer.team import Team


class DecisionCourse:
    figures = ("valid_loss", "valid_accuracy")
    cache = None

    def __init__(self, inputs: Inputs, team: Team) -> None:
        assert inputs.decisions and inputs.base
        self._decisions, self._team = inputs.decisions, team
        recipe, layout, material = inputs.recipe, inputs.decisions.layout, inputs.decisions.material
        self.source = OfferSource(material.training, layout, inputs.stages(), recipe.train.batch, recipe.train.seed)
        self.facts = {name: {"decisions": len(rows)} for name, rows in material.training.items()}
        self.valid_tokens = sum(own_tokens(layout, row) for rows in material.valid.values() for row in rows)

        torch.manual_seed(recipe.train.seed)  # for the adapter, and for a pooler that the base lacks
        self.model = load_encoder(inputs.base, team.device)
        if not inputs.base.decides:
            add_marker(self.model, layout.head)
        self._adapted: Any = None
        if recipe.lora:
            from alambique.lora.adapter import attach_adapter

            self._adapted = attach_adapter(self.model, recipe.lora)
            freeze_pooler(self.model)
        teacher = load_decider(inputs.teacher, team.device.type) if inputs.teacher else None
        self.objective = DecisionLoss(self.model, layout, recipe.distill, teacher)
        self._validation = Validation(self.model, layout, material)

    def validate(self) -> Figures:
        return self._validation.figures(self._team)

    def save(self, folder: Path) -> None:
        """An adapter is merged: the marker's row is not in the base, so the two could not be kept apart."""
        if self._adapted:
            self._adapted.merge_and_unload()
        save_decider(self.model, self._decisions.vocabulary, self._validation.calibrated_head(), folder)
