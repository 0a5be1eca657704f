"""Layers that exist to be exported: int8 weights, and products that onnxruntime computes in int8.

Encoders keep a few channels and a few tokens hundreds of times larger than the rest, and onnxruntime rounds a whole
input with one scale, which leaves ModernBERT's vectors mostly noise. So inputs and weights are turned by a Hadamard
matrix, which spreads the large channels and leaves the product as it was (QuaRot, arXiv 2404.00456), and an input that
no norm has levelled is scaled token by token. Neither needs calibration data.
"""

import math

import torch
from torch import Tensor, nn

BLOCK = 32  # channels turned together; the turn costs BLOCK / outputs of the product


def hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)


def _turned(values: Tensor, turn: Tensor) -> Tensor:
    return (values.reshape(-1, len(turn)) @ turn).reshape(values.shape)


def _rounded(rows: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    scales = reach.clamp(min=1e-12) / 127
    return (rows / scales[:, None]).round().to(torch.int8), scales


class Int8Linear(nn.Module):
    turn: Tensor
    weight: Tensor
    scales: Tensor

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.register_buffer("turn", hadamard(math.gcd(BLOCK, layer.in_features)))
        rows = _turned(layer.weight.detach(), self.turn)
        # Without VNNI, x86 adds two neighbouring products in 16 bits. Weights whose sum is within 127 cannot overflow.
        neighbours = rows[:, : layer.in_features // 2 * 2].unflatten(1, (-1, 2)).sum(2)
        weight, scales = _rounded(rows, torch.cat([rows, neighbours], 1).abs().amax(1))
        self.register_buffer("weight", weight.T.contiguous())
        self.register_buffer("scales", scales)
        self.bias = layer.bias
        self._by_token = layer.out_features <= layer.in_features  # the layers that widen follow a norm

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = _turned(inputs, self.turn)
        if self._by_token:
            sizes = inputs.abs().amax(-1, keepdim=True) + 1e-12
            outputs = self._product(inputs / sizes) * sizes
        else:
            outputs = self._product(inputs)
        return outputs if self.bias is None else outputs + self.bias

    def _product(self, inputs: Tensor) -> Tensor:
        return torch.onnx.ops.symbolic(
            "com.microsoft::DynamicQuantizeMatMul",
            (inputs, self.weight, self.scales),
            dtype=inputs.dtype,
            shape=(*inputs.shape[:-1], len(self.scales)),
            version=1,
        )


class Int8Embedding(nn.Module):
    turn: Tensor
    weight: Tensor
    scales: Tensor

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.register_buffer("turn", hadamard(math.gcd(BLOCK, table.shape[1])))
        rows = _turned(table.detach(), self.turn)
        weight, scales = _rounded(rows, rows.abs().amax(1))
        self.register_buffer("weight", weight)
        self.register_buffer("scales", scales[:, None])

    def forward(self, ids: Tensor) -> Tensor:
        rows = nn.functional.embedding(ids, self.weight).float() * nn.functional.embedding(ids, self.scales)
        return _turned(rows, self.turn)  # the matrix is its own inverse


def to_int8(encoder: nn.Module) -> None:
    """In place. Afterwards the encoder computes nothing in torch: it can only be exported."""
    encoder.set_input_embeddings(Int8Embedding(encoder.get_input_embeddings().weight))  # type: ignore[operator]
    for name, layer in list(encoder.named_modules()):
        if isinstance(layer, nn.Linear):
            encoder.set_submodule(name, Int8Linear(layer))
