"""Run the first layers of a BERT-like encoder, from weights under names of our own.

transformers runs these models too, but cannot start from a layer's cached input, and exporting its graph takes longer
than a short job has. The tests compare this forward pass with that one.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional as F

from alambique.errors import InputError

# Each of our names maps to how the names of BERT, RoBERTa and DistilBERT end.
_LAYER_NAMES = {
    "query": "attention.self.query|attention.q_lin",
    "key": "attention.self.key|attention.k_lin",
    "value": "attention.self.value|attention.v_lin",
    "out": "attention.output.dense|attention.out_lin",
    "attended": "attention.output.LayerNorm|sa_layer_norm",
    "up": "intermediate.dense|ffn.lin1",
    "down": "output.dense|ffn.lin2",
    "finished": "output.LayerNorm|output_layer_norm",
}


@dataclass(frozen=True)
class EncoderShape:
    vocabulary: int
    positions: int
    hidden: int
    heads: int
    ffn: int
    layers: int
    epsilon: float


class Layer(nn.Module):
    def __init__(self, shape: EncoderShape) -> None:
        super().__init__()
        self.heads, hidden = shape.heads, shape.hidden
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up, self.down = nn.Linear(hidden, shape.ffn), nn.Linear(shape.ffn, hidden)
        self.attended, self.finished = nn.LayerNorm(hidden, shape.epsilon), nn.LayerNorm(hidden, shape.epsilon)

    def forward(self, states: Tensor, live: Tensor) -> Tensor:
        """`states` is [windows, tokens, hidden], and `live` [windows, tokens] is false on padding."""
        query, key, value = self.qkv(states).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, live[:, None, None]).transpose(1, 2).flatten(2)
        states = self.attended(states + self.out(mixed))
        return self.finished(states + self.down(F.gelu(self.up(states))))


class Encoder(nn.Module):
    def __init__(self, shape: EncoderShape) -> None:
        super().__init__()
        self.shape = shape
        self.tokens = nn.Embedding(shape.vocabulary, shape.hidden)
        self.positions = nn.Embedding(shape.positions, shape.hidden)
        self.norm = nn.LayerNorm(shape.hidden, shape.epsilon)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))

    def embed(self, ids: Tensor) -> Tensor:
        return self.norm(self.tokens(ids) + self.positions.weight[: ids.shape[1]])


def load_encoder(folder: Path, config: dict[str, Any], layers: int, kept_tokens: list[int] | None) -> Encoder:
    """Return the first `layers` layers of the model in `folder`, with the embeddings of `kept_tokens` alone."""
    files = [safe_open(file, "pt") for file in sorted(folder.glob("*.safetensors"))]
    homes = {name.replace(".gamma", ".weight").replace(".beta", ".bias"): (f, name) for f in files for name in f.keys()}  # noqa: SIM118

    def read(ending: str) -> Tensor:
        for name, (file, stored) in homes.items():
            if re.search(rf"(^|\.){ending}$", name):
                return file.get_tensor(stored).float()
        raise InputError(f"{folder} has no weight named like {ending}. Give another --base.")

    tokens, positions = read("word_embeddings.weight"), read("position_embeddings.weight")
    positions = positions[2:] if config["model_type"] in ("roberta", "xlm-roberta", "camembert") else positions
    if config["model_type"] != "distilbert":
        positions = positions + read("token_type_embeddings.weight")[0]
    weights = {"tokens.weight": tokens if kept_tokens is None else tokens[kept_tokens], "positions.weight": positions}
    for part in ("weight", "bias"):
        weights[f"norm.{part}"] = read(f"embeddings.LayerNorm.{part}")
        for index in range(layers):
            found = {ours: read(f"layer.{index}.({theirs}).{part}") for ours, theirs in _LAYER_NAMES.items()}
            found["qkv"] = torch.cat([found.pop(name) for name in ("query", "key", "value")])
            weights |= {f"layers.{index}.{name}.{part}": tensor for name, tensor in found.items()}
    heads, ffn = (
        config.get("num_attention_heads") or config["n_heads"],
        config.get("intermediate_size") or config["hidden_dim"],
    )
    sizes = len(weights["tokens.weight"]), len(positions), tokens.shape[1], heads, ffn, layers
    with torch.device("meta"):
        encoder = Encoder(EncoderShape(*sizes, config.get("layer_norm_eps", 1e-12)))
    encoder.load_state_dict(weights, assign=True)
    return encoder


@torch.no_grad()
def narrowed(encoder: Encoder, width: int) -> Encoder:
    """Return just the encoder's token embeddings, reduced to their `width` principal components."""
    tokens, width = encoder.tokens.weight - encoder.tokens.weight.mean(0), min(width, encoder.shape.hidden)
    sizes, directions = torch.linalg.eigh(tokens.T @ tokens / len(tokens))
    small = Encoder(replace(encoder.shape, hidden=width, layers=0, positions=256))
    small.tokens.weight.copy_(tokens @ directions[:, -width:] / sizes[-width:].clamp(min=1e-12) ** 0.25)
    small.positions.weight.zero_()
    return small
