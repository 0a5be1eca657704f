"""Layers that exist to be exported: int8 weights, rounded as in fields/graph.py, and products in int8."""

import torch
from torch import Tensor, nn

from alambique.fields.graph import rounded_rows, turning


def _turned(values: Tensor, turn: Tensor) -> Tensor:
    return (values.reshape(-1, len(turn)) @ turn).reshape(values.shape)


def _rounded(rows: Tensor, for_product: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the matrix that turns the rows, the turned rows in int8, and their scales."""
    weight, scales = rounded_rows(rows.detach().numpy(), for_product)
    return torch.from_numpy(turning(rows.shape[1])), torch.from_numpy(weight), torch.from_numpy(scales)


class Int8Linear(nn.Module):
    turn: Tensor
    weight: Tensor
    scales: Tensor

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        turn, weight, scales = _rounded(layer.weight, for_product=True)
        self.register_buffer("turn", turn)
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
        turn, weight, scales = _rounded(table, for_product=False)
        self.register_buffer("turn", turn)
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
