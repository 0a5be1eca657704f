"""Write the linear part of a field student into an ONNX graph, with its weights still sparse."""

import numpy as np
from onnx import TensorProto

from alambique.fields.graph import FLOAT, INT, Graph
from alambique.fields.linear import Linear, Table


def add_linear(graph: Graph, linear: Linear) -> None:
    if table := linear.labels:
        assert table.worth is not None
        keys, counts = graph.input("text_keys", INT, "features"), graph.input("text_counts", INT, "features")
        rows, groups = graph.rows_of(keys, table.keys), graph.Mod(keys, 2)
        worth = graph.Gather(np.concatenate([[0], table.worth]), rows)
        values = graph.Mul(graph.Add(graph.Log(graph.Cast(counts, to=FLOAT)), 1.0), worth)
        squares = graph.ScatterElements(np.full(2, 1e-12), groups, graph.Mul(values, values), reduction="add")
        values = graph.Div(values, graph.Gather(graph.Sqrt(squares), groups))
        _, columns, weights = _entries(graph, table, rows, values)
        graph.output("linear_labels", graph.ScatterElements(linear.bias, columns, weights, reduction="add"), "labels")
    if table := linear.tags:
        keys, tags = graph.input("context_keys", INT, "words", "contexts"), table.weights.shape[1]
        owners, columns, weights = _entries(graph, table, graph.rows_of(graph.Reshape(keys, [-1]), table.keys), None)
        places = graph.Add(graph.Mul(graph.Div(owners, graph.Shape(keys, start=1)), tags), columns)
        zeros = graph.zeros(graph.Mul(graph.Shape(keys, end=1), tags))
        scores = graph.Reshape(graph.ScatterElements(zeros, places, weights, reduction="add"), [-1, tags])
        graph.output("linear_tags", scores, "words", tags)


def _entries(graph: Graph, table: Table, rows: str, values: str | None) -> tuple[str, str, str]:
    """Return, for every weight of the given rows, which of them it belongs to, its column and its size."""
    weights, lengths = table.weights, np.diff(table.weights.indptr)
    scales = np.maximum(abs(weights).max(axis=1).toarray().ravel(), 1e-12) / 127
    rounded = np.round(weights.data / np.repeat(scales, lengths)).astype(np.int8)
    # A row without weights, such as that of an unknown feature, reads one weight of zero that stands first.
    starts = np.concatenate([[0], np.where(lengths, weights.indptr[:-1] + 1, 0)]).astype(np.int32)
    counts = np.concatenate([[1], np.maximum(lengths, 1)]).astype(np.int32)
    starts_of, counts_of = (graph.Cast(graph.Gather(each, rows), to=INT) for each in (starts, counts))
    begins, total = graph.CumSum(counts_of, 0, exclusive=1), graph.ReduceSum(counts_of)
    zero, one = (TensorProto(data_type=INT, dims=[1], int64_data=[value]) for value in (0, 1))
    ones = graph.ConstantOfShape(graph.Shape(rows), value=one)
    marks = graph.ScatterElements(graph.ConstantOfShape(total, value=zero), begins, ones)
    owners = graph.Sub(graph.CumSum(marks, 0), 1)
    shifts = graph.GatherElements(graph.Sub(starts_of, begins), owners)
    places = graph.Add(graph.Range(0, graph.Squeeze(total), 1), shifts)
    factors = graph.Gather(np.concatenate([[0], scales]), rows)
    factors = graph.GatherElements(graph.Mul(factors, values) if values else factors, owners)
    columns = np.concatenate([[0], weights.indices]).astype(np.min_scalar_type(weights.shape[1]))
    sizes = graph.Cast(graph.GatherElements(np.concatenate([[0], rounded]).astype(np.int8), places), to=FLOAT)
    return owners, graph.Cast(graph.GatherElements(columns, places), to=INT), graph.Mul(sizes, factors)
