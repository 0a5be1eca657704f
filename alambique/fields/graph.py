"""Build an ONNX graph node by node, with int8 weights.

Encoders keep a few channels far larger than the rest, and onnxruntime rounds a whole input with one scale. So inputs
and weights are turned by a Hadamard matrix, which spreads those channels and leaves the product as it was (QuaRot,
arXiv 2404.00456), and an input that no norm has levelled is scaled token by token. Neither needs calibration data.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy.linalg import hadamard

BLOCK = 32  # This many channels are turned together.
OPSETS = {"": 20, "ai.onnx.ml": 3, "com.microsoft": 1}
FLOAT, INT = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


def turning(width: int) -> np.ndarray:
    """Return the matrix that turns a block of a vector of this width. It is its own inverse."""
    size = math.gcd(BLOCK, width)
    return (hadamard(size) / math.sqrt(size)).astype(np.float32)


def rounded_rows(rows: np.ndarray, for_product: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the turned rows in int8, and each one's scale."""
    turn = turning(rows.shape[1])
    rows = (rows.reshape(-1, len(turn)) @ turn).reshape(rows.shape)
    reach = np.abs(rows).max(1)
    if for_product and rows.shape[1] > 1:
        # Without VNNI, x86 adds two neighbouring products in 16 bits. Weights whose sum is within 127 cannot overflow.
        reach = np.maximum(reach, np.abs(rows[:, :-1:2] + rows[:, 1::2]).max(1))
    scales = np.maximum(reach, 1e-12) / 127
    return np.round(rows / scales[:, None]).astype(np.int8), scales.astype(np.float32)


class Graph:
    """Collects nodes. `graph.Add(a, b)` adds an operator, whose inputs are names of values or else constants."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def __getattr__(self, operator: str) -> Callable[..., str]:
        def add(*inputs: Any, **attributes: Any) -> str:
            names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            self._nodes.append(helper.make_node(operator, names, [name := f"v{len(self._nodes)}"], **attributes))
            return name

        return add

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self._constants.append(numpy_helper.from_array(array, name := f"c{len(self._constants)}"))
        return name

    def input(self, name: str, kind: int, *shape: str | int) -> str:
        if name not in [each.name for each in self._inputs]:
            self._inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: str, *shape: str | int) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, FLOAT, shape))

    def zeros(self, *sizes: Any) -> str:
        """Return float zeros. Each size is a list of one number, or the name of one."""
        return self.ConstantOfShape(self.Concat(*sizes, axis=0))

    def norm(self, value: str, weight: np.ndarray, bias: np.ndarray | None = None, epsilon: float = 1e-5) -> str:
        return self.LayerNormalization(value, weight, *([] if bias is None else [bias]), epsilon=epsilon)

    def linear(self, value: str, weight: np.ndarray, bias: np.ndarray, levelled: bool = True) -> str:
        """Return value @ weight.T + bias, for a 2-D value. Rows that no norm has `levelled` are scaled one by one."""
        rows, scales = rounded_rows(weight, for_product=True)
        value = self._turned(value, weight.shape[1])
        if levelled:
            return self.DynamicQuantizeMatMul(value, rows.T.copy(), scales, "", bias, domain="com.microsoft")
        sizes = self.Add(self.ReduceL2(value, [1]), 1e-12)
        product = self.DynamicQuantizeMatMul(self.Div(value, sizes), rows.T.copy(), scales, domain="com.microsoft")
        return self.Add(self.Mul(product, sizes), bias)

    def embedding(self, ids: str, table: np.ndarray) -> str:
        """Return the rows of `table` for 1-D ids."""
        rows, scales = rounded_rows(table, for_product=False)
        found = self.Mul(self.Cast(self.Gather(rows, ids), to=FLOAT), self.Gather(scales[:, None], ids))
        return self._turned(found, table.shape[1])

    def rows_of(self, keys: str, known: np.ndarray) -> str:
        """Return one more than each key's place among the `known` ones, and 0 for any other."""
        places = {"keys_int64s": known.tolist(), "values_int64s": list(range(1, len(known) + 1)), "default_int64": 0}
        return self.LabelEncoder(keys, domain="ai.onnx.ml", **places)

    def _turned(self, value: str, width: int) -> str:
        turn = turning(width)
        return self.Reshape(self.MatMul(self.Reshape(value, [-1, len(turn)]), turn), [-1, width])

    def serialised(self) -> bytes:
        graph = helper.make_graph(self._nodes, "student", self._inputs, self._outputs, self._constants)
        opsets = [helper.make_opsetid(domain, version) for domain, version in OPSETS.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
