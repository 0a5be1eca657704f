"""Count a decoder's parameters from its shape, and choose the shape to cut it to."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from alambique.errors import InputError

FAMILIES = ("llama", "qwen2", "qwen3")
BLOCK = 32  # GGUF quantises rows in blocks of this many weights.
# These weigh how much each kind of cut hurts. A narrower residual stream hurts most, since every layer shares it.
HARM = {"hidden": 4.0, "kv_heads": 2.0, "layers": 1.5, "ffn": 1.0}


@dataclass(frozen=True)
class Shape:
    family: str
    layers: int
    hidden: int
    ffn: int
    kv_heads: int
    group: int  # This many query heads share a key-value head, and are kept or dropped with it.
    head_dim: int
    vocabulary: int
    tied: bool
    attention_bias: bool
    ffn_bias: bool

    @staticmethod
    def of(config: Mapping[str, Any], name: str) -> "Shape":
        if (family := config.get("model_type")) not in FAMILIES:
            raise InputError(f"{name} is a {family} model, and only Llama, Qwen2 and Qwen3 models can be shrunk.")
        try:
            heads, hidden = config["num_attention_heads"], config["hidden_size"]
            kv_heads = config.get("num_key_value_heads") or heads
            return Shape(
                family, config["num_hidden_layers"], hidden, config["intermediate_size"], kv_heads, heads // kv_heads,
                config.get("head_dim") or hidden // heads, config["vocab_size"],
                bool(config.get("tie_word_embeddings")), bool(config.get("attention_bias")),
                bool(config.get("mlp_bias")),
            )  # fmt: skip
        except KeyError as error:
            raise InputError(f"{name}: config.json has no {error}. Restore the file.") from error

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        projected = (self.heads + 2 * self.kv_heads) * self.head_dim
        layer = self.hidden * (projected + self.heads * self.head_dim + 3 * self.ffn + 2)
        layer += projected if self.family == "qwen2" else (projected + self.hidden) * self.attention_bias
        layer += 2 * self.head_dim * (self.family == "qwen3") + (2 * self.ffn + self.hidden) * self.ffn_bias
        return self.layers * layer + self.hidden + self.embedding_parameters

    @property
    def objection(self) -> str | None:
        """Return why transformers or llama.cpp would not run this shape, if one would not."""
        if self.family == "qwen2" and self.hidden != self.heads * self.head_dim:
            return (
                f"llama.cpp needs a Qwen2's --hidden to be {self.group * self.head_dim} times its --kv-heads, "
                f"which here is {self.heads * self.head_dim}"
            )
        if self.family == "llama" and self.hidden % self.heads:
            return f"transformers needs a Llama's --hidden to be a multiple of its {self.heads} attention heads"
        return None

    def settings(self) -> dict[str, int]:
        """Return the keys of config.json that state this shape."""
        return {
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.ffn,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
        }


def stated_shape(parent: Shape, sizes: Mapping[str, int]) -> Shape:
    """Return the parent's shape with the sizes that the user gave."""
    for key, size in sizes.items():
        if not 1 <= size <= getattr(parent, key):
            raise InputError(f"--{key.replace('_', '-')} {size}: give from 1 to the model's {getattr(parent, key):,}.")
    shape = replace(parent, **sizes)  # type: ignore[arg-type]
    if shape == parent:
        raise InputError("the model has that shape already. Give a smaller one.")
    if shape.objection:
        raise InputError(f"{shape.objection}.")
    return shape


def shape_within(parent: Shape, size: int) -> Shape:
    """Return the least harmful cut that leaves at most `size` parameters, the vocabulary's included."""
    if size >= parent.parameters:
        raise InputError(f"--size {size:,}: the model has only {parent.parameters:,} parameters. Give fewer.")
    best = min(_candidates(parent, size), key=lambda shape: _harm(parent, shape), default=None)
    if best is None:
        raise InputError(
            f"--size {size:,}: no shape is that small with a vocabulary of {parent.vocabulary:,} tokens. "
            "Cut that first with `alambique vocab --vocab-size`, or give a larger size."
        )
    return best


def _candidates(parent: Shape, size: int) -> Iterator[Shape]:
    """Yield each depth and width that fits, with the widest feed-forward layer that it leaves room for."""
    for hidden in sorted({parent.hidden, *range(BLOCK, parent.hidden, BLOCK)}):
        for kv_heads in range(1, parent.kv_heads + 1):
            for layers in range(1, parent.layers + 1):
                shape = replace(parent, layers=layers, hidden=hidden, kv_heads=kv_heads, ffn=0)
                room = (size - shape.parameters) // (replace(shape, ffn=1).parameters - shape.parameters)
                ffn = parent.ffn if room >= parent.ffn else room - room % BLOCK
                if ffn > 0 and not shape.objection:
                    yield replace(shape, ffn=ffn)


def _harm(parent: Shape, shape: Shape) -> float:
    cuts = {key: math.log(getattr(parent, key) / getattr(shape, key)) for key in HARM}
    return sum(HARM[key] * cut * (1 + cut) for key, cut in cuts.items())
