"""Define the frozen layers. Each subclasses the layer that it replaces and keeps its `weight`, so peft can wrap it."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from alambique.kernels.frozen import exact
from alambique.kernels.frozen.int8 import Int8Matrix
from alambique.kernels.frozen.int8_kernel import KernelMatrix, TransposedMatrix, beats_onednn
from alambique.kernels.frozen.pages import release_pages
from alambique.kernels.frozen.sparse import without_faint_columns

Packed = Int8Matrix | KernelMatrix | TransposedMatrix


def keep_one_copy(model: nn.Module) -> None:
    """Have an int8 model train from a single packed copy of its weights, which makes its backward pass slower."""
    for layer in model.modules():
        if isinstance(layer, Projection) and layer.int8:
            layer.int8.one_copy = True


class Projection(nn.Module):
    """Maps x [..., in] to [..., out], with a gradient for x alone. The backward pass needs no activations."""

    weight: Tensor
    bias: Any
    multiply_in: torch.dtype
    int8: "Int8Weights | None"
    sparse_gradient: bool
    compute_dtype = torch.float32  # peft gives adapters this dtype; else it rounds them to the weight's

    def matrix(self) -> Tensor:
        """Return the weight as [out, in]."""
        return self.weight

    def pack_for(self, x: Tensor) -> None:
        if self.int8 is not None:
            self.int8.pack(backward=False)
            if x.requires_grad and torch.is_grad_enabled():
                self.int8.pack(backward=True)

    def packed(self, backward: bool) -> Packed:
        assert self.int8
        return self.int8.packed[backward][self]

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return accelerator_linear(x, self.matrix(), self.bias, self.multiply_in)
        self.pack_for(x)
        rows = x.reshape(-1, x.shape[-1])
        # Writing a token takes hundreds of small products, so autograd's and autocast's own costs count.
        y = _Product.apply(rows, self) if rows.requires_grad else self.multiply(rows, backward=False)
        y = y.view(*x.shape[:-1], y.shape[-1])
        return y if self.bias is None else y + self.bias

    def multiply(self, x: Tensor, backward: bool) -> Tensor:
        matrix = self.matrix().T if backward else self.matrix()
        if len(x) == 0:
            return x.new_zeros(0, len(matrix), dtype=torch.float32)
        with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
            if backward and self.sparse_gradient:
                x, rows = without_faint_columns(x, matrix.T)
                matrix = rows.T
            if self.int8 is None:
                return exact.multiply(x, matrix, self.multiply_in)
            return self.packed(backward).multiply(x)


class Int8Weights:
    """Holds the packed weights of a model's int8 layers.

    Training packs a second copy for the backward pass, unless `one_copy` is set and our own kernel runs. A direction
    is packed all at once: packed layer by layer among a step's activations, the heap fragments.
    """

    def __init__(self, layers: list[Projection]) -> None:
        self.layers, self.one_copy = layers, False
        self.packed: dict[bool, dict[Projection, Packed]] = {}

    def pack(self, backward: bool) -> None:
        if backward in self.packed:
            return
        kind = KernelMatrix if beats_onednn() else Int8Matrix
        shared = self.packed[False] if backward and self.one_copy else {}
        packed: dict[Projection, Packed] = {}
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for layer in self.layers:
                if isinstance(forward := shared.get(layer), KernelMatrix):
                    packed[layer] = TransposedMatrix(forward)
                else:
                    packed[layer] = kind(layer.matrix().T if backward else layer.matrix())
                    release_pages(layer.weight)
        self.packed[backward] = packed


class FrozenLinear(Projection, nn.Linear):
    pass


class FrozenConv1D(Projection, Conv1D):
    """GPT-2's linear layer, whose weight is [in, out]."""

    def matrix(self) -> Tensor:
        return self.weight.T


class FrozenEmbedding(nn.Embedding):
    tied: bool

    def forward(self, input: Tensor) -> Tensor:
        rows = super().forward(input).float()
        if self.training and not self.tied and rows.is_cpu:
            release_pages(self.weight)  # else a long run maps in the whole table, a few rows a step
        return rows


def accelerator_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Multiply in `dtype`. Under autocast the result stays in it, so that the activations after it are as small."""
    y = _CastProduct.apply(x.to(dtype), weight)
    y = y if torch.is_autocast_enabled(x.device.type) else y.float()
    return y if bias is None else y + bias.to(y.dtype)


class _CastProduct(torch.autograd.Function):
    """Casts the weight again on the way back. Autograd would keep the cast copy, which is a second model."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return x @ weight.to(x.dtype).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.saved_tensors[0].to(gradient.dtype), None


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
