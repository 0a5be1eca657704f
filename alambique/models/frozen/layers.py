"""Frozen layers. Each subclasses the layer that it stands for and keeps its `weight`, so peft wraps it as usual."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from alambique.models.frozen import exact
from alambique.models.frozen.int8 import Int8Matrix
from alambique.models.frozen.pages import release_pages


class Projection(nn.Module):
    """x [..., in] to fp32 [..., out], with a gradient for x alone. The backward pass needs no activations."""

    weight: Tensor
    bias: Tensor | None
    multiply_in: torch.dtype
    # For int8, the packed weight of each direction, by `backward`. A model that never trains packs only one.
    packed: dict[bool, Int8Matrix] | None
    compute_dtype = torch.float32  # peft gives adapters this dtype; else it rounds them to the weight's

    def matrix(self) -> Tensor:
        """The weight as [out, in]."""
        return self.weight

    def forward(self, x: Tensor) -> Tensor:
        y = _Product.apply(x.reshape(-1, x.shape[-1]), self)
        y = y.view(*x.shape[:-1], y.shape[-1])
        return y if self.bias is None else y + self.bias

    def multiply(self, x: Tensor, backward: bool) -> Tensor:
        matrix = self.matrix().T if backward else self.matrix()
        if len(x) == 0:
            return x.new_zeros(0, len(matrix), dtype=torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            if self.packed is None:
                return exact.multiply(x, matrix, self.multiply_in)
            if backward not in self.packed:
                self.packed[backward] = Int8Matrix(matrix)
                release_pages(self.weight)
            return self.packed[backward].multiply(x)


class FrozenLinear(Projection, nn.Linear):
    pass


class FrozenConv1D(Projection, Conv1D):
    """GPT-2's linear layer, whose weight is [in, out]."""

    def matrix(self) -> Tensor:
        return self.weight.T


class FrozenEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Projection) -> Tensor:
        ctx.layer = layer
        return layer.multiply(x, backward=False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.multiply(gradient, backward=True), None


# By exact type: a model's own subclass may do anything with its weight.
FROZEN_TYPES: dict[type, type[nn.Module]] = {
    nn.Linear: FrozenLinear,
    Conv1D: FrozenConv1D,
    nn.Embedding: FrozenEmbedding,
}
