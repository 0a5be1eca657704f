"""Run a causal model up to its output layer, so that the layer can be applied in chunks and to targets only."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from alambique.data.tokens.batches import Batch
from alambique.data.tokens.shards import IGNORE
from alambique.kernels import blocks
from alambique.kernels.compiling import is_compiling
from alambique.kernels.devices import to_device

# The logits of these architectures are the output layer's and nothing more. Others scale or cap them, or might.
PLAIN_HEADS = ("llama", "qwen2", "qwen3", "mistral", "gpt2", "gpt_neox", "phi3", "smollm3", "olmo2")


def output_layer(model: PreTrainedModel) -> nn.Module:
    """Return the module that turns the states of `target_states` into the model's own logits."""
    return model.get_output_embeddings() if model.config.model_type in PLAIN_HEADS else nn.Identity()


def target_states(model: PreTrainedModel, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the states [targets, width] and labels [targets] of the positions that have a label, row by row."""
    # Any other architecture gets a row per example, which no attention can cross.
    if batch.packs and model.config.model_type in PLAIN_HEADS:
        inputs, targets, lengths = batch.packed()
    else:
        (inputs, targets), lengths = Batch(batch.rows).padded(), None
    states = _states(model, to_device(torch.from_numpy(inputs), device), lengths).flatten(0, 1)
    labels = torch.from_numpy(targets).flatten()
    wanted = (labels != IGNORE).nonzero().squeeze(1)  # This runs on the CPU, so that nothing waits for a GPU.
    if len(wanted) < len(labels):
        states, labels = states.index_select(0, to_device(wanted, device)), labels[wanted]
    return states, to_device(labels, device)


def _states(model: PreTrainedModel, inputs: Tensor, lengths: list[int] | None) -> Tensor:
    if model.config.model_type not in PLAIN_HEADS:
        return model(input_ids=inputs, use_cache=False).logits
    positions = torch.cat([torch.arange(length) for length in lengths or inputs.shape[1:]]).view(-1, inputs.shape[1])
    if (not inputs.is_cpu or is_compiling()) and blocks.covers(model):
        return blocks.hidden_states(model, inputs, to_device(positions, inputs.device), lengths)
    # Where positions start again, transformers masks what came before. `lengths` is for the fast CPU layers.
    packing = {"position_ids": to_device(positions, inputs.device), "lengths": lengths} if lengths else {}
    return model.base_model(input_ids=inputs, use_cache=False, **packing).last_hidden_state
