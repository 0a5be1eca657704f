"""A recipe's three choices, a small builder each: where weights come from, what is trained, what is minimised."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from alambique.data.vocabulary import Vocabulary
from alambique.distill.cache import CachedTeacher
from alambique.distill.objective import Distillation, LiveTeacher
from alambique.models import building
from alambique.models.chat_tokens import add_chat_rows, stop_at_turn_end
from alambique.models.devices import Precision
from alambique.recipes.inputs import Inputs
from alambique.recipes.plan import model_config
from alambique.trainer.objective import CrossEntropy


def build_weights(
    inputs: Inputs, vocabulary: Vocabulary, device: torch.device, precision: Precision
) -> PreTrainedModel:
    if inputs.base is None:
        torch.manual_seed(inputs.recipe.train.seed)
        model = building.fresh_model(model_config(inputs, vocabulary), device)
    elif inputs.recipe.lora:
        model = building.frozen_model(inputs.base, device, inputs.recipe.lora.frozen, precision)
    else:
        model = building.trainable_model(inputs.base, device)
    if inputs.adds_chat and inputs.base:
        add_chat_rows(model, vocabulary, inputs.base.vocabulary.size)
    if vocabulary.chat_template:
        stop_at_turn_end(model, vocabulary)
    return model


def build_trained_part(inputs: Inputs, vocabulary: Vocabulary, model: PreTrainedModel) -> Callable[[Path], None]:
    """Leaves `requires_grad` on what is trained, and returns how to save it."""
    if not (inputs.recipe.lora and inputs.base):
        return partial(building.save_model, model, vocabulary)
    from alambique.lora.adapter import attach_adapter, save_adapter

    torch.manual_seed(inputs.recipe.train.seed)
    return partial(save_adapter, attach_adapter(model, inputs.recipe.lora), inputs.base)


def build_objective(
    inputs: Inputs, vocabulary: Vocabulary, model: PreTrainedModel, device: torch.device, precision: Precision
) -> tuple[CrossEntropy, CachedTeacher | None]:
    settings, teacher = inputs.recipe.distill, inputs.teacher
    if not (settings and teacher):
        return CrossEntropy(model, device), None

    def load() -> LiveTeacher:
        return LiveTeacher(building.frozen_model(teacher, device, settings.frozen, precision), device)

    teacher.base.fetch()  # a cached teacher is loaded mid-run, which is no time for a download
    identity = [teacher.revision, teacher.base.revision, settings.frozen, precision]
    cache = CachedTeacher(load, identity, settings.temperature, vocabulary.size, device) if settings.cache else None
    return Distillation(model, device, load() if cache is None else cache, settings, vocabulary.size), cache
