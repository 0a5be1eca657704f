"""Build a recipe's three choices: where the weights come from, what is trained, and what is minimised."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import InputError
from alambique.kernels.frozen.layers import keep_one_copy
from alambique.logits.cache import CachedTeacher
from alambique.logits.objective import Distillation, LiveTeacher
from alambique.models import load
from alambique.models.load import add_chat_rows, rows_for, stop_at_turn_end
from alambique.models.resolve import ModelRef
from alambique.pipeline.inputs import Inputs
from alambique.pipeline.quantizing import check_export
from alambique.pipeline.setup import Setup
from alambique.trainer.objective import CrossEntropy


def build_weights(setup: Setup, adds_chat: bool) -> PreTrainedModel:
    inputs, vocabulary, device = setup.inputs, setup.vocabulary, setup.group.device
    if inputs.base is None:
        torch.manual_seed(inputs.recipe.train.seed)
        model = load.fresh_model(model_config(inputs, adds_chat, vocabulary), device)
    elif inputs.recipe.lora:
        model = load.frozen_model(inputs.base.base, device, inputs.recipe.lora.frozen, setup.precision)
        if setup.one_copy:
            keep_one_copy(model)
    else:
        model = load.trainable_model(inputs.base, device)
    if adds_chat and inputs.base:
        add_chat_rows(model, vocabulary, inputs.base.vocabulary.size)
    if vocabulary.chat_template:
        stop_at_turn_end(model, vocabulary)
    return model


def build_trained_part(inputs: Inputs, vocabulary: Vocabulary, model: PreTrainedModel) -> Callable[[Path], None]:
    """Leave `requires_grad` on what is trained, and return the function that saves it."""
    if not (inputs.recipe.lora and inputs.base):
        return partial(load.save_model, model, vocabulary)
    from alambique.lora.adapter import attach_adapter, save_adapter
    from alambique.lora.continuing import restore_adapter

    torch.manual_seed(inputs.recipe.train.seed)
    adapted = attach_adapter(model, inputs.recipe.lora)
    if inputs.base.is_adapter:
        restore_adapter(adapted, inputs.base)
    return partial(save_adapter, adapted, inputs.base.base)


def build_objective(setup: Setup, model: PreTrainedModel) -> tuple[CrossEntropy, CachedTeacher | None]:
    vocabulary, device, precision = setup.vocabulary, setup.group.device, setup.precision
    settings, teacher = setup.inputs.recipe.distill, setup.inputs.teacher
    if not (settings and teacher):
        return CrossEntropy(model, device), None

    def load_teacher() -> LiveTeacher:
        return LiveTeacher(load.frozen_model(teacher, device, settings.frozen, precision), device)

    teacher.base.fetch()  # A cached teacher is loaded mid-run, which is no time for a download.
    in_int16 = setup.int16 and precision == "fp32"
    identity = [teacher.revision, teacher.base.revision, settings.frozen, "int16" if in_int16 else precision]
    if not setup.cached_teacher:
        return Distillation(model, device, load_teacher(), settings, vocabulary.size), None
    cache = CachedTeacher(load_teacher, identity, settings.temperature, vocabulary.size, device)
    return Distillation(model, device, cache, settings, vocabulary.size), cache


def model_config(inputs: Inputs, adds_chat: bool, vocabulary: Vocabulary | None) -> PreTrainedConfig:
    recipe = inputs.recipe
    if inputs.base:
        config = load.stored_config(inputs.base)
        if adds_chat and vocabulary:
            text = config.get_text_config()
            text.vocab_size = rows_for(vocabulary, text.vocab_size)
        return config
    size, end = (vocabulary.size, vocabulary.end) if vocabulary else (recipe.tokenizer.vocab_size, 0)
    return load.fresh_config(recipe.model, size, end, recipe.data.context)


def build_skeleton(
    inputs: Inputs, adds_chat: bool, vocabulary: Vocabulary | None, teacher: ModelRef | None
) -> PreTrainedModel:
    config = load.stored_config(teacher) if teacher else model_config(inputs, adds_chat, vocabulary)
    _check_covers(config, vocabulary, "teacher" if teacher else "base")
    if not teacher:
        check_export(inputs, vocabulary)
    return load.skeleton(config)


def _check_covers(config: PreTrainedConfig, vocabulary: Vocabulary | None, role: str) -> None:
    rows = config.get_text_config().vocab_size
    if vocabulary and rows < vocabulary.size:
        raise InputError(f"the {role} has {rows} output rows for {vocabulary.size} tokens. Restore its own tokenizer.")
