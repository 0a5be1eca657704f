"""Give transformers' Qwen3, Qwen2 and Llama decoder layers a faster forward pass, on their own parameters.

Only layers and norms change: transformers still makes the masks and rotary tables, and checkpoints activations.
A call that the kernels do not cover goes to the original code.
"""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from alambique.kernels.fast.kernels import DTYPES, can_take
from alambique.kernels.fast.layers import Heads, add_and_norm, attend, swiglu
from alambique.kernels.fast.packed import attend_packed
from alambique.kernels.fast.products import outputs_of, product_dtype, project, untouched

if TYPE_CHECKING:
    from transformers import PreTrainedModel

LAYERS = {f"transformers.models.{name}.modeling_{name}" for name in ("qwen3", "qwen2", "llama")}
MAX_HEAD_SIZE = 512  # The attention kernels keep blocks of a head on the stack.


def speed_up(model: "PreTrainedModel") -> None:
    """Make `model` fast on a CPU, in place, when it runs without a cache or a mask. What it saves is unchanged.

    Projections may be replaced or wrapped (frozen layers, LoRA) before or after. Other architectures are left alone.
    """
    for module in model.modules():
        kind: Any = type(module)
        if kind.__module__ in LAYERS and kind.__name__.endswith("DecoderLayer"):
            module.__class__ = _with(_FastLayer, kind)
        elif kind.__module__ in LAYERS and kind.__name__.endswith("RMSNorm"):
            module.__class__ = _with(_FastNorm, kind)


@functools.cache
def _with(faster: type, original: type) -> type:
    # A subclass, because a bound method on the instance is a cycle that keeps a dropped teacher's weights in memory.
    return type(original.__name__, (faster, original), {"__module__": __name__})


class _FastNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        if not can_take(hidden_states, self.weight):
            return super().forward(hidden_states)
        dtype = torch.promote_types(hidden_states.dtype, self.weight.dtype)
        return add_and_norm(hidden_states, None, self.weight, self.variance_epsilon, dtype)[1]


class _FastLayer(nn.Module):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or not _is_plain_call(kwargs) or not _is_plain_layer(self, hidden_states):
            return super().forward(hidden_states, *args, **kwargs)
        cos, sin = kwargs["position_embeddings"]
        return _forward(self, hidden_states, cos, sin, kwargs.get("lengths"))


def _is_plain_call(kwargs: dict[str, Any]) -> bool:
    """Say whether a call has no cache and nothing unknown, and packed rows or no mask and one row of positions."""
    given = {name for name, value in kwargs.items() if value is not None}
    harmless = {"position_ids", "use_cache", "output_hidden_states", "num_items_in_batch"}
    if "lengths" in given:  # They say all that the mask says.
        return given - harmless - {"attention_mask"} == {"position_embeddings", "lengths"}
    return given - harmless == {"position_embeddings"} and len(kwargs["position_embeddings"][0]) == 1


def _is_plain_layer(layer: Any, x: Tensor) -> bool:
    attention, config = layer.self_attn, layer.self_attn.config
    norms = [layer.input_layernorm, layer.post_attention_layernorm, *_head_norms(attention)]
    return (
        config._attn_implementation == "sdpa"  # There, no mask means a causal one.
        and config.hidden_act == "silu"
        and attention.is_causal
        and attention.head_dim <= MAX_HEAD_SIZE
        and getattr(attention, "sliding_window", None) is None
        and not (attention.training and attention.attention_dropout)
        and all(type(part).__module__ in LAYERS and untouched(part) for part in (attention, layer.mlp))
        and all(isinstance(norm, _FastNorm) and untouched(norm) for norm in norms)
        and product_dtype(x) in DTYPES
        and can_take(x, *(norm.weight for norm in norms))
    )


def _head_norms(attention: Any) -> list[Any]:
    return [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []


def _forward(layer: Any, x: Tensor, cos: Tensor, sin: Tensor, lengths: list[int] | None) -> Tensor:
    """Apply `layer` to `x` [batch, length, hidden]. `cos` and `sin` are [1, length, size], or [batch, …] if packed."""
    attention, mlp, config, dtype = layer.self_attn, layer.mlp, layer.self_attn.config, product_dtype(x)
    first, second, head_norms = layer.input_layernorm, layer.post_attention_layernorm, _head_norms(attention)
    eps = head_norms[0].variance_epsilon if head_norms else 0.0
    heads = Heads(config.num_attention_heads, config.num_key_value_heads, attention.head_dim, attention.scaling, eps)
    norms = torch.stack([norm.weight for norm in head_norms]) if head_norms else None

    x, normed = add_and_norm(x, None, first.weight, first.variance_epsilon, dtype)
    qkv = project(normed, attention.q_proj, attention.k_proj, attention.v_proj)
    if lengths is None:
        mixed = attend(qkv, norms, cos[0], sin[0], heads)
    else:
        mixed = attend_packed(qkv.flatten(0, 1), norms, cos.flatten(0, 1), sin.flatten(0, 1), heads, lengths)
    update = project(mixed.view(*x.shape[:2], -1), attention.o_proj)
    x, normed = add_and_norm(x, update, second.weight, second.variance_epsilon, dtype)
    return x + project(swiglu(*outputs_of(normed, mlp.gate_proj, mlp.up_proj)), mlp.down_proj)
