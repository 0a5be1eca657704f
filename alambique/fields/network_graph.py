"""Write a field student's encoder and network into an ONNX graph, which reads one text and so needs no mask."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from alambique.fields.encoder import WINDOW, Affine, Encoder
from alambique.fields.graph import INT, Graph
from alambique.fields.network import FEATURE_WIDTH, SENTENCE_SCALE, Heads, Network


@dataclass(frozen=True)
class Encoded:
    """Holds the names of an encoder's results in a graph."""

    vectors: str  # [words, width], from the last layer and from the middle one
    sentence: str  # [1, hidden]


def _array(tensor: Tensor | nn.Module) -> np.ndarray:
    assert isinstance(tensor, Tensor)
    return tensor.detach().float().cpu().numpy()


def add_encoder(graph: Graph, encoder: Encoder) -> Encoded:
    hidden, tokens = encoder.hidden, graph.input("tokens", INT, "windows", "tokens")
    places, owners = graph.input("token_places", INT, "used"), graph.input("token_words", INT, "used", 1)
    words, ones = graph.Shape(graph.input("word_keys", INT, "words", "keys"), end=1), np.ones(hidden, np.float32)

    def by_word(states: str) -> str:
        summed = graph.ScatterND(graph.zeros(words, [hidden]), owners, graph.Gather(states, places), reduction="add")
        return graph.norm(summed, ones)

    states = graph.embedding(graph.Reshape(tokens, [-1]), encoder.tokens)
    positions = graph.Slice(encoder.positions, [0], graph.Shape(tokens, start=1))
    states = graph.Add(graph.Reshape(states, graph.Concat(graph.Shape(tokens), [-1], axis=0)), positions)
    found = [graph.norm(graph.Reshape(states, [-1, hidden]), *encoder.norm, encoder.epsilon)]
    bias = None
    if encoder.distances is not None and encoder.layers:
        keys = graph.Range(0, graph.Squeeze(graph.Shape(tokens, start=1)), 1)
        apart = graph.Sub(graph.Add(keys, WINDOW - 1), graph.Unsqueeze(keys, [1]))
        bias = graph.Gather(encoder.distances, apart, axis=1)
    for layer in encoder.layers:
        found.append(_layer(graph, found[-1], layer, encoder, tokens, bias))
    pooled = [found[-1], found[len(encoder.layers) // 2]] if encoder.layers else found
    return Encoded(graph.Concat(*map(by_word, pooled), axis=1), graph.norm(graph.ReduceSum(found[-1], [0]), ones))


def _layer(graph: Graph, states: str, layer: dict[str, Affine], encoder: Encoder, tokens: str, bias: str | None) -> str:
    size = encoder.hidden // encoder.heads
    shape = graph.Concat(graph.Shape(tokens), [3, encoder.heads, size], axis=0)
    split = graph.Transpose(graph.Reshape(graph.linear(states, *layer["qkv"]), shape), perm=[2, 0, 3, 1, 4])
    query, key, value = (graph.Gather(split, part) for part in range(3))
    scores = graph.Mul(graph.MatMul(query, graph.Transpose(key, perm=[0, 1, 3, 2])), 1 / math.sqrt(size))
    scores = graph.Add(scores, bias) if bias else scores
    mixed = graph.Transpose(graph.MatMul(graph.Softmax(scores), value), perm=[0, 2, 1, 3])
    mixed = graph.linear(graph.Reshape(mixed, [-1, encoder.hidden]), *layer["out"], levelled=False)
    states = graph.norm(graph.Add(states, mixed), *layer["attended"], encoder.epsilon)
    fed = graph.linear(graph.Gelu(graph.linear(states, *layer["up"])), *layer["down"], levelled=False)
    return graph.norm(graph.Add(states, fed), *layer["finished"], encoder.epsilon)


def _exact(graph: Graph, value: str, module: nn.Linear) -> str:
    return graph.Gemm(value, _array(module.weight), _array(module.bias), transB=1)


def add_network(graph: Graph, network: Network, known: np.ndarray, encoded: Encoded | None) -> None:
    """Add all that follows the encoder. `known` holds the word features, in the order of their embeddings."""
    keys = graph.Reshape(graph.input("word_keys", INT, "words", "keys"), [-1])
    words = graph.embedding(graph.rows_of(keys, known), _array(network.features.weight))
    words = graph.Reshape(words, [-1, len(network.hiding) * FEATURE_WIDTH])
    if encoded and network.project:
        words = graph.Concat(_exact(graph, encoded.vectors, network.project), words, axis=1)
    states = graph.Gelu(_exact(graph, words, network.widen)) if network.widen else _bilstm(graph, words, network)
    _add_heads(graph, network.outputs, states, encoded.sentence if encoded else None)


def _bilstm(graph: Graph, words: str, network: Network) -> str:
    def stacked(*names: str) -> np.ndarray:
        # torch orders the gates input, forget, cell, output, and ONNX input, output, forget, cell.
        gates = [[np.split(_array(getattr(lstm, f"{name}_l0")), 4) for name in names] for lstm in network.lstms]
        return np.stack([np.concatenate([each[gate] for each in own for gate in (0, 3, 1, 2)]) for own in gates])

    weights = stacked("weight_ih"), stacked("weight_hh"), stacked("bias_ih", "bias_hh")
    width = weights[1].shape[2]
    states = graph.LSTM(graph.Unsqueeze(words, [1]), *weights, direction="bidirectional", hidden_size=width)
    return graph.Reshape(states, [-1, 2 * width])


def _add_heads(graph: Graph, heads: Heads, states: str, sentence: str | None) -> None:
    if heads.labels:
        pooled = graph.ReduceMax(states, [0])
        pooled = graph.Concat(pooled, graph.Mul(sentence, SENTENCE_SCALE), axis=1) if sentence else pooled
        attention = graph.Softmax(graph.Transpose(_exact(graph, states, heads.attention)))
        looked = graph.Gather(graph.MatMul(attention, states), heads.head_of.cpu().numpy())
        by_value = graph.ReduceSum(graph.Mul(looked, _array(heads.values.weight[heads.value_of])), [1], keepdims=0)
        graph.output(
            "network_labels", graph.Add(graph.Reshape(_exact(graph, pooled, heads.labels), [-1]), by_value), "labels"
        )
    if heads.tags:
        graph.output("network_tags", _exact(graph, states, heads.tags), "words", heads.tags.out_features)
