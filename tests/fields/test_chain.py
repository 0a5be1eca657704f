"""The CRF's sums, best path and gradients, against enumerating every path."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alambique.fields.losses import Losses, Wanted
from alambique.runtime.chain import FORBIDDEN, Chain, best_path, forbidden_moves, spans_in
from alambique.runtime.plan import LabelHead, Node, Plan, Tag

TAGS = 5


def every_path(scores, moves):
    def total(path):
        start = FORBIDDEN if path[0] in (2, 4) else 0
        return (
            start
            + sum(scores[at, tag] for at, tag in enumerate(path))
            + sum(moves[pair] for pair in itertools.pairwise(path))
        )

    return {path: total(path) for path in itertools.product(range(TAGS), repeat=len(scores))}


@given(st.integers(0, 1000), st.integers(1, 4))
def test_the_best_path_and_each_span_s_probability_are_those_of_enumeration(seed, words):
    rng = np.random.default_rng(seed)
    scores, moves = 2 * rng.normal(size=(words, TAGS)), rng.normal(size=(TAGS, TAGS)) + forbidden_moves(TAGS)
    paths, chain = every_path(scores, moves), Chain(scores[:, None], moves, np.array([words]))
    total = np.logaddexp.reduce(list(paths.values()))
    path, score = best_path(scores, moves)
    assert tuple(path) == max(paths, key=paths.get) and score == pytest.approx(max(paths.values()))
    assert chain.log_total[0] == pytest.approx(total)
    for span in spans_in(path):
        wanted = sum(np.exp(value - total) for other, value in paths.items() if span in spans_in(list(other)))
        assert chain.span_probability(*span) == pytest.approx(wanted, abs=1e-6)


def test_the_gradients_of_a_padded_batch_are_those_of_autograd():
    torch.manual_seed(0)
    heads = [LabelHead("one", ["1", "2", "3"]), LabelHead("several", ["4", "5"], several=True)]
    losses = Losses(Plan(Node("object"), [Tag("a"), Tag("b")], heads))
    scores, moves, logits = (
        torch.randn(*shape, dtype=float, requires_grad=True) for shape in ((2, 3, TAGS), (TAGS, TAGS), (2, 5))
    )
    wanted = [Wanted(np.array([1, 2, 0]), np.array([0, 1, 0, 1, 1])), Wanted(np.array([3]), np.zeros(5))]
    expected = torch.nn.functional.cross_entropy(logits[0, :3], torch.tensor(1))  # The second row teaches it nothing.
    expected += torch.nn.functional.binary_cross_entropy_with_logits(
        logits[:, 3:], torch.tensor([[1.0, 1], [0, 0]], dtype=float), reduction="sum"
    )
    for row, each in zip(scores, wanted, strict=True):
        paths = every_path(row[: len(each.tags)], moves + torch.tensor(forbidden_moves(TAGS)))
        expected += torch.stack(list(paths.values())).logsumexp(0) - paths[tuple(each.tags)]
    expected.backward()
    of_tags, *by_tags = losses.of_tags(scores.detach().numpy(), moves.detach().numpy(), wanted)
    of_labels, by_logits = losses.of_labels(logits.detach().numpy(), wanted)
    assert of_tags + of_labels == pytest.approx(expected.item())
    for ours, tensor in zip((*by_tags, by_logits), (scores, moves, logits), strict=True):
        np.testing.assert_allclose(ours, tensor.grad, atol=1e-6)
