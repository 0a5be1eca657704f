"""Estimate a field student's size from its settings, before any weight is downloaded."""

from dataclasses import dataclass
from typing import Any

from alambique.config.schema import Fields

FEATURE_WIDTH = 24


@dataclass(frozen=True)
class Size:
    embeddings: int
    layer: int  # These are the parameters of each of the encoder's layers.
    layers: int
    hidden: int
    head: int

    @property
    def parameters(self) -> int:
        return self.embeddings + self.layers * self.layer + self.head


def size_of(config: dict[str, Any] | None, settings: Fields, features: int, outputs: int) -> Size:
    """Return the size of a network with this many distinct word features, and tags and labels together."""
    hidden = layers = ffn = tokens = 0
    if config:
        hidden = settings.embedding or config.get("hidden_size") or config["dim"]
        layers = (
            0 if settings.embedding else min(settings.layers, config.get("num_hidden_layers") or config["n_layers"])
        )
        ffn = config.get("intermediate_size") or config["hidden_dim"]
        tokens = min(config["vocab_size"], settings.vocabulary) + 256
    width = settings.width
    lstms = 8 * width * (4 * FEATURE_WIDTH + 2 * width + 2)
    head = (
        FEATURE_WIDTH * min(features, settings.features)
        + 2 * hidden * width
        + lstms
        + outputs * (4 * width + hidden + 128)
    )
    return Size(tokens * hidden, hidden * (4 * hidden + 2 * ffn), layers, hidden, head)
