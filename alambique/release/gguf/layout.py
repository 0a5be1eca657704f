"""Which tensors a model has, what llama.cpp calls them, and the order in which it wants their rows."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from alambique.errors import InputError
from alambique.release.gguf.architecture import Architecture
from alambique.release.weights import EMBEDDING, HEAD, Stored


@dataclass(frozen=True)
class Slot:
    name: str
    shape: tuple[int, ...]
    rotary_heads: int = 0  # not 0 when the rows must be interleaved

    def arrange(self, rows: np.ndarray) -> np.ndarray:
        """Reorder a weight, a bias or LoRA's B, whose first axis is (heads · head_dim).

        transformers rotates element i of a head with element i + head_dim / 2; llama.cpp's llama rotates neighbours.
        """
        if not self.rotary_heads:
            return rows
        return rows[np.arange(len(rows)).reshape(self.rotary_heads, 2, -1).transpose(0, 2, 1).ravel()]


def _layer(shape: Architecture) -> dict[str, Slot]:
    hidden, ffn = shape.hidden, shape.ffn
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    interleave = shape.name == "llama"
    qkv_bias = shape.attention_bias or shape.name == "qwen2"
    modules = [
        ("input_layernorm", Slot("attn_norm", (hidden,)), False),
        ("self_attn.q_proj", Slot("attn_q", (queries, hidden), shape.heads if interleave else 0), qkv_bias),
        ("self_attn.k_proj", Slot("attn_k", (keys, hidden), shape.kv_heads if interleave else 0), qkv_bias),
        ("self_attn.v_proj", Slot("attn_v", (keys, hidden)), qkv_bias),
        ("self_attn.o_proj", Slot("attn_output", (hidden, queries)), shape.attention_bias),
        ("post_attention_layernorm", Slot("ffn_norm", (hidden,)), False),
        ("mlp.gate_proj", Slot("ffn_gate", (ffn, hidden)), shape.mlp_bias),
        ("mlp.up_proj", Slot("ffn_up", (ffn, hidden)), shape.mlp_bias),
        ("mlp.down_proj", Slot("ffn_down", (hidden, ffn)), shape.mlp_bias),
    ]
    if shape.name == "qwen3":
        modules += [(f"self_attn.{x}_norm", Slot(f"attn_{x}_norm", (shape.head_dim,)), False) for x in "qk"]
    slots = {}
    for module, slot, biased in modules:
        slots[f"{module}.weight"] = Slot(f"{slot.name}.weight", slot.shape, slot.rotary_heads)
        if biased:
            slots[f"{module}.bias"] = Slot(f"{slot.name}.bias", slot.shape[:1], slot.rotary_heads)
    return slots


def find_slots(model: Path, shape: Architecture, stored: dict[str, Stored]) -> dict[str, Slot]:
    """A slot for each stored tensor, in their order. They must be exactly the tensors that config.json implies."""
    slots = {
        EMBEDDING: Slot("token_embd.weight", (shape.vocab_size, shape.hidden)),
        "model.norm.weight": Slot("output_norm.weight", (shape.hidden,)),
    }
    if not shape.tied or HEAD in stored:  # without one, llama.cpp uses the embedding
        slots[HEAD] = Slot("output.weight", (shape.vocab_size, shape.hidden))
    for name, slot in _layer(shape).items():
        for layer in range(shape.layers):
            slots[f"model.layers.{layer}.{name}"] = Slot(f"blk.{layer}.{slot.name}", slot.shape, slot.rotary_heads)

    for name in sorted(slots.keys() | stored.keys()):
        expected = slots[name].shape if name in slots else "absent"
        found = stored[name].shape if name in stored else "absent"
        if expected != found:
            raise InputError(
                f"{model}: {name} is {found} in the weights, and should be {expected} by config.json. "
                "Restore the files that belong together."
            )
    return {name: slots[name] for name in stored}
