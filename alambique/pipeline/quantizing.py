"""Set a language model's run up for `train.quantize`, and say early when its model cannot become a GGUF."""

import logging
import math

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from alambique.config.schema import Recipe
from alambique.data.tokens.batches import Mixture, Row
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.digests import BLANK, check_file, sealed_file
from alambique.errors import InputError
from alambique.kernels.fast.int16 import int16_products
from alambique.pipeline.inputs import Inputs
from alambique.pipeline.setup import Setup
from alambique.quantize.blocks import Blocks
from alambique.quantize.layerwise import round_layers
from alambique.quantize.training import Matrix, Rounding, find_matrices, train_scales, train_weights
from alambique.trainer.distributed import ProcessGroup

CALIBRATION_TOKENS = 32_768
CALIBRATION_TOKENS_A_MINUTE = 1024  # At 135M weights, a laptop's core spends about a third of that minute on them.
ROUNDING_FILE = "rounding.safetensors"

log = logging.getLogger(__name__)


def check_export(inputs: Inputs, vocabulary: Vocabulary | None) -> None:
    """Warn if the base or a borrowed tokenizer cannot be exported. A run that trains for a GGUF type is refused."""
    if not (inputs.base or inputs.teacher or inputs.recipe.tokenizer.source):
        return
    from alambique.release.gguf import check_exportable, check_tokenizer

    try:
        if inputs.base:
            check_exportable(inputs.base.base.folder)
        elif vocabulary:
            check_tokenizer(vocabulary.backend)
    except InputError as error:
        if inputs.recipe.train.quantize:
            raise InputError(f"train.quantize is for a model that can become a GGUF. {error}") from error
        log.warning("This model will not export to GGUF, for llama.cpp or Ollama. %s", error)


def build_rounding(setup: Setup, model: PreTrainedModel, source: Mixture) -> Rounding:
    """Return the rounding that `train.quantize` asks for, which does nothing if that is unset."""
    recipe, group = setup.inputs.recipe, setup.group
    if not recipe.train.quantize:
        return Rounding([])
    matrices = find_matrices(model, recipe.train.quantize)
    if unfit := sorted({each.weight.shape[1] for each in matrices if each.kind == "f16"}):
        log.warning("Matrices of width %d stay in F16, since that does not divide by 32.", unfit[0])
    if not recipe.repairs_rounding:
        return train_weights(matrices)
    # A checkpoint holds only what is trained, and another processor would not choose quite the same codes.
    file = setup.run.checkpoint_file.with_name(ROUNDING_FILE)
    if not setup.resumed and group.rank == 0:
        with int16_products(setup.int16):
            tensors = _choose_codes(model, matrices, _first_rows(source, recipe), group)
        with sealed_file(file) as scratch:
            save_file(tensors, scratch, BLANK)
    group.sum([0.0])  # The other processes wait here for the file.
    try:
        check_file(file, "Restore it, or choose another --out.")
        stored = load_file(file)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{file} cannot be read, so the run cannot go on. Restore it, or choose another --out."
        ) from error
    names = [key.removeprefix("codes/") for key in stored if key.startswith("codes/")]
    return train_scales(matrices, {name: Blocks(stored[f"codes/{name}"], stored[f"scales/{name}"]) for name in names})


def _first_rows(source: Mixture, recipe: Recipe) -> list[Row]:
    """Return the rows that training will start with, as many as the budget leaves room for."""
    start, rows, tokens, steps = source.position(), list[Row](), 0, 0
    budget = recipe.budget
    most = min(
        CALIBRATION_TOKENS, budget.tokens or math.inf, CALIBRATION_TOKENS_A_MINUTE * (budget.minutes or math.inf)
    )
    while tokens < most and steps != budget.steps:
        batch = source.next_batch(0.0)
        rows, tokens, steps = [*rows, *batch.rows], tokens + batch.tokens, steps + 1
    source.seek(start)
    return rows


def _choose_codes(
    model: PreTrainedModel, matrices: list[Matrix], rows: list[Row], group: ProcessGroup
) -> dict[str, torch.Tensor]:
    names = {each.modules[0]: each.name for each in matrices if each.kind == "q4_0"}
    tensors: dict[str, torch.Tensor] = {}
    if names:
        log.info("Rounding each layer to suit %s tokens of the data.", f"{sum(len(row) for row, _ in rows):,}")
        for module, (codes, scales) in round_layers(model, names, rows, group.autocast):
            tensors |= {f"codes/{names[module]}": codes.to(torch.int8), f"scales/{names[module]}": scales.half()}
    return tensors
