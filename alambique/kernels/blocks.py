"""Run a Qwen3, Qwen2 or Llama decoder on an accelerator, with the model's own modules and no wait for the device.

transformers reads the positions back from the device on every call to look for packed rows, gives packed rows a mask
that flash attention cannot take, and asks for grouped-query attention even where only the quadratic kernel has it.
Here the host already knows the lengths, and one function, which is compiled once, serves every layer.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from alambique.kernels.compiling import compiled
from alambique.kernels.devices import AMPERE, is_cuda_from, to_device
from alambique.kernels.fast.products import untouched

ARCHITECTURES = ("llama", "qwen2", "qwen3")
MAX_FLASH_HEAD_SIZE = 256


class _Visibility(NamedTuple):
    """Says what each token may attend to. With neither `mask` nor `bounds`, that is all of its row before it."""

    flash: bool
    mask: Tensor | None = None  # [rows, 1, length, length]
    bounds: Tensor | None = None  # [examples + 1], in the rows laid end to end


def covers_config(config: PreTrainedConfig) -> bool:
    return (
        config.model_type in ARCHITECTURES
        and not config.attention_dropout
        and getattr(config, "is_causal", True)
        and "sliding_attention" not in (getattr(config, "layer_types", None) or ())
    )


def covers(model: PreTrainedModel) -> bool:
    """Say whether `hidden_states` computes what the model would: no module that it bypasses is wrapped or hooked."""
    if not covers_config(model.config):
        return False
    bypassed = [model.base_model.norm]
    for layer in model.base_model.layers:
        bypassed += [layer, layer.self_attn, layer.input_layernorm, layer.post_attention_layernorm]
        bypassed += [getattr(layer.self_attn, name) for name in ("q_norm", "k_norm") if hasattr(layer.self_attn, name)]
    return all(type(part).__name__.endswith(("Layer", "Attention", "RMSNorm")) and untouched(part) for part in bypassed)


def has_flash_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    fits = dtype != torch.float32 and head_size % 8 == 0 and head_size <= MAX_FLASH_HEAD_SIZE
    return fits and is_cuda_from(AMPERE, device) and torch.backends.cuda.is_flash_attention_available()


def hidden_states(model: PreTrainedModel, inputs: Tensor, positions: Tensor, lengths: list[int] | None) -> Tensor:
    """Return the last states [rows, length, hidden]. `lengths` are those of the examples, if rows are packed."""
    decoder, device = model.base_model, inputs.device
    x = decoder.embed_tokens(inputs)
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else x.dtype
    cos, sin = (table[:, :, None] for table in decoder.rotary_emb(x, positions))
    seen = _Visibility(has_flash_attention(device, dtype, decoder.layers[0].self_attn.head_dim))
    if lengths and seen.flash:
        seen = seen._replace(bounds=to_device(torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32), device))
    elif lengths:
        example = (positions == 0).cumsum(1)
        seen = seen._replace(mask=(example[:, None, :, None] == example[:, None, None, :]).tril())
    block = compiled(_block)
    for layer in decoder.layers:
        recomputed = layer.gradient_checkpointing and layer.training
        x = (partial(checkpoint, block, use_reentrant=False) if recomputed else block)(layer, x, cos, sin, seen, dtype)
    return _norm(decoder.norm, x)


def _block(layer: Any, x: Tensor, cos: Tensor, sin: Tensor, seen: _Visibility, dtype: torch.dtype) -> Tensor:
    """Apply one layer to `x` [rows, length, hidden]. `cos` and `sin` are [rows or 1, length, 1, head size]."""
    attention, normed = layer.self_attn, _norm(layer.input_layernorm, x).to(dtype)
    query, key, value = (
        projection(normed).unflatten(-1, (-1, attention.head_dim))
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        query, key = _norm(attention.q_norm, query), _norm(attention.k_norm, key)
    query, key = _rotate(query, cos, sin).to(dtype), _rotate(key, cos, sin).to(dtype)
    x = x + attention.o_proj(_attend(query, key, value.to(dtype), seen, attention.scaling).flatten(2))
    return x + layer.mlp(_norm(layer.post_attention_layernorm, x).to(dtype))


def _norm(norm: Any, x: Tensor) -> Tensor:
    return functional.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.variance_epsilon)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def _attend(query: Tensor, key: Tensor, value: Tensor, seen: _Visibility, scale: float) -> Tensor:
    """Return causal attention. Every tensor is [rows, length, heads, head size]."""
    grouped = seen.flash and seen.bounds is None
    if not grouped:  # Without flash attention, grouped heads would fall back to the kernel that keeps every score.
        repeats = query.shape[2] // key.shape[2]
        key, value = (part[:, :, :, None].expand(-1, -1, -1, repeats, -1).flatten(2, 3) for part in (key, value))
    if seen.bounds is not None:
        from torch.nn.attention.varlen import varlen_attn

        flat, longest = [part.flatten(0, 1).contiguous() for part in (query, key, value)], query.shape[1]
        mixed: Any = varlen_attn(
            flat[0], flat[1], flat[2], seen.bounds, seen.bounds, longest, longest, scale=scale, window_size=(-1, 0)
        )
        return mixed.view(query.shape)
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    return functional.scaled_dot_product_attention(
        query, key, value, seen.mask, is_causal=seen.mask is None, scale=scale, enable_gqa=grouped
    ).transpose(1, 2)
