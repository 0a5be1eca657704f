"""Run a causal model up to its output layer, so that the layer can be applied in chunks and to targets only."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from alambique.data.batches import Batch
from alambique.data.shards import IGNORE

# Architectures whose logits are the output layer's and nothing more. Others scale or cap them, or might.
PLAIN_HEADS = ("llama", "qwen2", "qwen3", "mistral", "gpt2", "gpt_neox", "phi3", "smollm3", "olmo2")


def output_layer(model: PreTrainedModel) -> nn.Module:
    """What turns the states of `target_states` into the model's own logits."""
    return model.get_output_embeddings() if model.config.model_type in PLAIN_HEADS else nn.Identity()


def target_states(model: PreTrainedModel, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor]:
    """States [targets, width] and labels [targets] of the positions that have a label, row by row."""
    plain, packing = model.config.model_type in PLAIN_HEADS, {}
    if batch.packs and plain:  # any other architecture gets a line per example, which no attention can cross
        *arrays, lengths = batch.packed()
        # Where positions start again, transformers masks what came before. `lengths` is for the fast CPU layers.
        positions = torch.cat([torch.arange(length) for length in lengths]).view(arrays[0].shape)
        packing = {"position_ids": positions.to(device), "lengths": lengths}
    else:
        arrays = list(Batch(batch.rows).padded())
    inputs, labels = map(torch.from_numpy, arrays)
    if plain:
        states = model.base_model(input_ids=inputs.to(device), use_cache=False, **packing).last_hidden_state
    else:
        states = model(input_ids=inputs.to(device), use_cache=False).logits
    states, labels = states.flatten(0, 1), labels.flatten()
    wanted = (labels != IGNORE).nonzero().squeeze(1)  # on the CPU, so that a GPU need not wait
    if len(wanted) < len(labels):
        states, labels = states.index_select(0, wanted.to(device)), labels[wanted]
    return states, labels.to(device)
