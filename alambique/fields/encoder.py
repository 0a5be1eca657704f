"""Read the weights of a BERT-like encoder's first layers, under names of our own.

They are never trained, and run only in the ONNX graph that network_graph.py builds from them. Exporting transformers'
own graph takes longer than a short job has.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from alambique.errors import InputError

WINDOW = 256  # The encoder reads at most this many tokens at once.
# Each of our names maps to how the names of BERT, RoBERTa, DistilBERT and MPNet end.
_LAYER_NAMES = {
    "query": "attention.self.query|attention.q_lin|attention.attn.q",
    "key": "attention.self.key|attention.k_lin|attention.attn.k",
    "value": "attention.self.value|attention.v_lin|attention.attn.v",
    "out": "attention.output.dense|attention.out_lin|attention.attn.o",
    "attended": "attention.output.LayerNorm|sa_layer_norm|attention.LayerNorm",
    "up": "intermediate.dense|ffn.lin1",
    "down": "output.dense|ffn.lin2",
    "finished": "output.LayerNorm|output_layer_norm",
}


Affine = tuple[np.ndarray, np.ndarray]  # These are a weight and a bias.


@dataclass(frozen=True)
class Encoder:
    tokens: np.ndarray  # [vocabulary, hidden]
    positions: np.ndarray  # [window, hidden]
    norm: Affine
    layers: list[dict[str, Affine]]
    heads: int
    epsilon: float
    distances: np.ndarray | None = None  # [heads, 2 · WINDOW - 1]: MPNet adds these to attention, by key minus query.

    @property
    def hidden(self) -> int:
        return self.tokens.shape[1]

    @property
    def parameters(self) -> int:
        affines = [self.norm, *(affine for layer in self.layers for affine in layer.values())]
        return self.tokens.size + self.positions.size + sum(weight.size + bias.size for weight, bias in affines)

    def narrowed(self, width: int) -> "Encoder":
        """Return just the token embeddings, reduced to their `width` principal components."""
        tokens, width = self.tokens - self.tokens.mean(0), min(width, self.hidden)
        sizes, directions = np.linalg.eigh(tokens.T @ tokens / len(tokens))
        tokens = tokens @ directions[:, -width:] / np.maximum(sizes[-width:], 1e-12) ** 0.25
        norm = np.ones(width, np.float32), np.zeros(width, np.float32)
        return Encoder(tokens, np.zeros((WINDOW, width), np.float32), norm, [], 1, self.epsilon)


def load_encoder(folder: Path, config: dict[str, Any], layers: int, kept_tokens: list[int] | None = None) -> Encoder:
    """Return the first `layers` layers of the model in `folder`, with the embeddings of `kept_tokens` alone."""
    files = [safe_open(file, "pt") for file in sorted(folder.glob("*.safetensors"))]  # numpy has no bf16.
    homes = {name.replace(".gamma", ".weight").replace(".beta", ".bias"): (f, name) for f in files for name in f.keys()}  # noqa: SIM118

    def read(ending: str) -> np.ndarray:
        for name, (file, stored) in homes.items():
            if re.search(rf"(^|\.){ending}$", name):
                return file.get_tensor(stored).float().numpy()
        raise InputError(f"{folder} has no weight named like {ending}. Give another --base.")

    def affine(name: str) -> Affine:
        return read(f"{name}.weight"), read(f"{name}.bias")

    def layer(index: int) -> dict[str, Affine]:
        found = {ours: affine(f"layer.{index}.({theirs})") for ours, theirs in _LAYER_NAMES.items()}
        weights, biases = zip(*(found.pop(name) for name in ("query", "key", "value")), strict=True)
        return found | {"qkv": (np.concatenate(weights), np.concatenate(biases))}

    tokens, positions = read("word_embeddings.weight"), read("position_embeddings.weight")
    family = config["model_type"]
    positions = positions[2:] if family in ("roberta", "xlm-roberta", "camembert", "mpnet") else positions
    if family not in ("distilbert", "mpnet"):
        positions = positions + read("token_type_embeddings.weight")[0]
    return Encoder(
        tokens=tokens if kept_tokens is None else tokens[kept_tokens],
        positions=positions[:WINDOW],
        norm=affine("embeddings.LayerNorm"),
        layers=list(map(layer, range(min(layers, config.get("num_hidden_layers") or config["n_layers"])))),
        heads=config.get("num_attention_heads") or config["n_heads"],
        epsilon=config.get("layer_norm_eps", 1e-12),
        distances=read("relative_attention_bias.weight")[_distance_buckets()].T.copy() if family == "mpnet" else None,
    )


def _distance_buckets() -> np.ndarray:
    import torch
    from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

    return MPNetEncoder.relative_position_bucket(torch.arange(1 - WINDOW, WINDOW)).numpy()
