"""List a model's tensors, with the name that `gguf` gives each and the order in which llama.cpp wants the rows."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

from alambique.errors import InputError
from alambique.release.gguf.architecture import Architecture
from alambique.release.weights import EMBEDDING, HEAD, Stored


@dataclass(frozen=True)
class Slot:
    """A tensor of the GGUF, which takes all or some of the rows of a stored tensor."""

    name: str
    shape: tuple[int, ...]
    rotary_heads: int = 0  # This is not 0 when the rows must be interleaved.
    first_row: int = 0
    offset: float = 0.0  # Gemma's norms multiply by 1 + weight, and llama.cpp's by the weight alone.

    @property
    def is_kernel(self) -> bool:
        return self.name.endswith("shortconv.conv.weight")

    def arrange(self, rows: np.ndarray) -> np.ndarray:
        """Return this slot's part of a weight, a bias or LoRA's B, whose first axis is the layer's outputs.

        transformers rotates element i of a head with element i + head_dim / 2; llama.cpp's llama rotates neighbours.
        """
        rows = rows[self.first_row : self.first_row + self.shape[0]]
        if self.rotary_heads:
            return rows[np.arange(len(rows)).reshape(self.rotary_heads, 2, -1).transpose(0, 2, 1).ravel()]
        if self.is_kernel:
            return rows.reshape(self.shape)
        return rows + self.offset if self.offset else rows


Modules = dict[str, tuple[int, ...]]  # This is the shape of each module's weight, named without ".weight".

# gguf's table lacks Granite 4's feed-forward layer, whose first matrix is Llama's gate on top of its up.
_IN_LLAMAS_TERMS = {
    "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
    "shared_mlp.output_linear": ("mlp.down_proj",),
}
_ARCHITECTURES = {name: architecture for architecture, name in MODEL_ARCH_NAMES.items()}


def _attention(shape: Architecture) -> Modules:
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    lfm2 = shape.model_type == "lfm2"
    modules: Modules = {f"self_attn.{'out' if lfm2 else 'o'}_proj": (hidden, queries)}
    if shape.model_type == "phi3":
        return modules | {"self_attn.qkv_proj": (queries + 2 * keys, hidden)}
    if shape.model_type in ("qwen3", "gemma3_text", "lfm2"):
        modules |= {f"self_attn.{x}_{'layernorm' if lfm2 else 'norm'}": (shape.head_dim,) for x in "qk"}
    return modules | {f"self_attn.{x}_proj": (queries if x == "q" else keys, hidden) for x in "qkv"}


def _convolution(hidden: int, length: int) -> Modules:
    return {"conv.conv": (hidden, length), "conv.in_proj": (3 * hidden, hidden), "conv.out_proj": (hidden, hidden)}


def _feed_forward(shape: Architecture) -> Modules:
    up, both, down = (shape.ffn, shape.hidden), (2 * shape.ffn, shape.hidden), (shape.hidden, shape.ffn)
    match shape.model_type:
        case "phi3":
            return {"mlp.gate_up_proj": both, "mlp.down_proj": down}
        case "granitemoehybrid":
            return {"shared_mlp.input_linear": both, "shared_mlp.output_linear": down}
        case "lfm2":
            return {"feed_forward.w1": up, "feed_forward.w3": up, "feed_forward.w2": down}
    return {"mlp.gate_proj": up, "mlp.up_proj": up, "mlp.down_proj": down}


def _norms(shape: Architecture) -> Modules:
    names = ["input_layernorm", "post_attention_layernorm"]
    if shape.model_type == "lfm2":
        names = ["operator_norm", "ffn_norm"]
    elif shape.model_type == "gemma3_text":
        names += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    return dict.fromkeys(names, (shape.hidden,))


def _is_biased(module: str, shape: Architecture) -> bool:
    if module.startswith("self_attn.") and module.endswith("_proj"):
        return shape.attention_bias or (shape.model_type == "qwen2" and module != "self_attn.o_proj")
    return shape.mlp_bias and module.startswith("mlp.")


def _all_slots(shape: Architecture, has_head: bool) -> dict[str, list[Slot]]:
    names = get_tensor_name_map(_ARCHITECTURES[shape.name], shape.layers)
    rotary = {"self_attn.q_proj": shape.heads, "self_attn.k_proj": shape.kv_heads} if shape.family.interleaved else {}
    slots: dict[str, list[Slot]] = {}

    def add(prefix: str, module: str, size: tuple[int, ...], suffix: str = "weight") -> None:
        parts = _IN_LLAMAS_TERMS.get(module, (module,))
        rows, offset = size[0] // len(parts), float(shape.model_type == "gemma3_text" and module.endswith("norm"))
        slots[f"{prefix}{module}.{suffix}"] = [
            Slot(f"{names[prefix + part]}.{suffix}", (rows, *size[1:]), rotary.get(module, 0), place * rows, offset)
            for place, part in enumerate(parts)
        ]

    for name in (EMBEDDING, HEAD) if has_head else (EMBEDDING,):  # Without a head, llama.cpp uses the embedding.
        add("", name.removesuffix(".weight"), (shape.vocab_size, shape.hidden))
    add("model.", "embedding_norm" if shape.model_type == "lfm2" else "norm", (shape.hidden,))
    for layer in range(shape.layers):
        length = shape.convolutions.get(layer)
        mixing = _convolution(shape.hidden, length) if length else _attention(shape)
        for module, size in (_norms(shape) | mixing | _feed_forward(shape)).items():
            add(f"model.layers.{layer}.", module, size)
            if _is_biased(module, shape):
                add(f"model.layers.{layer}.", module, size[:1], "bias")
    return slots


def _stored_shape(parts: list[Slot]) -> tuple[int, ...]:
    return sum(part.shape[0] for part in parts), *((1,) if parts[0].is_kernel else ()), *parts[0].shape[1:]


def find_slots(model: Path, shape: Architecture, stored: dict[str, Stored]) -> dict[str, list[Slot]]:
    """Return the slots of each stored tensor, in order. The tensors must be exactly those that config.json implies."""
    slots = _all_slots(shape, has_head=not shape.tied or HEAD in stored)
    for name in sorted(slots.keys() | stored.keys()):
        expected = _stored_shape(slots[name]) if name in slots else "absent"
        found = stored[name].shape if name in stored else "absent"
        if expected != found:
            raise InputError(
                f"{model}: {name} is {found} in the weights, and should be {expected} by config.json. "
                "Restore the files that belong together."
            )
    return {name: slots[name] for name in stored}
