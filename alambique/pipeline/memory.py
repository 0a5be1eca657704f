"""Estimate the memory that a training step needs beside the weights and their optimizer's state."""

import torch
from transformers import PreTrainedConfig

from alambique.kernels.blocks import covers_config, has_flash_attention
from alambique.kernels.devices import DTYPES, Precision
from alambique.models.forward import PLAIN_HEADS

CPU_WORKING_BYTES = 350e6
ACCELERATOR_WORKING_BYTES = 1e9  # A chunk of 2²⁶ logits is held in several forms at once.
FROZEN_CPU_SHARE = 0.6  # A frozen layer keeps no input for the backward pass.


def working_bytes(device: torch.device) -> float:
    """Return the room for chunks of logits, Newton-Schulz stacks and the tokenizer's batch."""
    return CPU_WORKING_BYTES if device.type == "cpu" else ACCELERATOR_WORKING_BYTES


def activation_bytes(
    config: PreTrainedConfig,
    device: torch.device,
    precision: Precision,
    length: int,
    frozen: bool,
    logits: bool,
    recompute: bool,
) -> float:
    """Return the bytes that the backward pass keeps for each token of a row of `length` tokens."""
    layer, layers = _layer_bytes(config, device, precision, length, frozen), config.num_hidden_layers
    output = 16 * config.vocab_size if logits and config.model_type not in PLAIN_HEADS else 0
    if recompute:  # Each layer's input is kept, and one layer at a time has its activations and their gradients.
        return layers * 4 * config.hidden_size + min(layers, 2) * layer + output
    return layers * layer + output


def _layer_bytes(
    config: PreTrainedConfig, device: torch.device, precision: Precision, length: int, frozen: bool
) -> float:
    hidden, heads = config.hidden_size, config.num_attention_heads
    ffn = getattr(config, "intermediate_size", None) or 4 * hidden
    head_size = getattr(config, "head_dim", None) or hidden // heads
    attention, width = heads * head_size, DTYPES[precision].itemsize
    # These are transformers' own layers. Under autocast, about half of what they keep is still in fp32.
    plain = (6 * hidden + 8 * attention + 4 * ffn) * (4 if precision == "fp32" else 3)
    if device.type == "cpu":
        return plain * (FROZEN_CPU_SHARE if frozen else 1)
    grouped = (getattr(config, "num_key_value_heads", None) or heads) < heads
    fused = has_flash_attention(device, DTYPES[precision], head_size) or covers_config(config) or not grouped
    # Where no fused kernel applies, attention keeps every score in fp32. MPS has none for the backward pass.
    scores = 0 if fused and device.type == "cuda" else 8 * heads * length
    if not covers_config(config):
        return plain + scores
    norms = 4 * (2 * hidden + 2 * attention) * (1 if device.type == "cuda" else 2)  # CUDA's keep only their input.
    adapters = (5 * hidden + attention + ffn) if frozen else 0  # Each keeps a copy of its input, after dropout.
    return norms + width * (2 * hidden + 5 * attention + 4 * ffn) + (width + 1) * adapters + scores
