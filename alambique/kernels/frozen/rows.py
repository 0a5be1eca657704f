"""An adapter's own rows in a frozen embedding and output layer (peft's trainable tokens).

peft copies the whole table on each call to put the rows in, in the table's stored dtype. Here the frozen layer does its
work, and the few rows are laid over the result in fp32.
"""

from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from alambique.kernels.frozen.layers import FrozenEmbedding, FrozenLinear


def overlay_rows(model: nn.Module) -> None:
    """In place, on a model that peft has adapted. What it saves is unchanged."""
    layers: list[Any] = [layer for layer in model.modules() if type(layer) is TrainableTokensLayer]
    for layer in layers:
        if isinstance(layer.base_layer, FrozenEmbedding | FrozenLinear):
            layer.__class__ = _Overlay
            layer.ids = torch.tensor(layer.token_indices["default"], device=layer.base_layer.weight.device)


class _Overlay(TrainableTokensLayer):
    ids: Tensor

    def forward(self, x: Tensor) -> Tensor:
        frozen, rows = self.base_layer, self.trainable_tokens_delta["default"]  # the rows themselves, despite the name
        if isinstance(frozen, FrozenLinear):
            logits = nn.functional.linear(x, rows, None if frozen.bias is None else frozen.bias[self.ids])
            return frozen(x).index_copy(-1, self.ids, logits.float())
        places = x.new_full((len(frozen.weight),), -1).index_copy_(
            0, self.ids, torch.arange(len(rows), device=x.device)
        )[x]
        return torch.where(places[..., None] < 0, frozen(x), nn.functional.embedding(places.clamp(min=0), rows))
