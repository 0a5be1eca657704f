import math
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from alambique.config.schema import Model
from alambique.data.tokens.shards import IGNORE
from alambique.models import bigrams
from alambique.models.load import fresh_config
from tests.commands import alambique, log_of, sets, weights_of

SIZE = 40


def chain(length, seed):
    """Return a row from a Markov chain in which each token has three equally likely successors."""
    successors = np.random.default_rng(0).permuted(np.tile(np.arange(SIZE), (SIZE, 1)), axis=1)[:, :3]
    tokens = [0]
    for choice in np.random.default_rng(seed).integers(3, size=length):
        tokens.append(successors[tokens[-1], choice])
    return np.array(tokens[:-1]), np.array(tokens[1:])


def loss_after(rows, vocabulary=SIZE, precision="fp32"):
    config = fresh_config(Model(hidden=48, layers=2, heads=2, init="bigrams"), vocabulary, 0, 512)
    model = AutoModelForCausalLM.from_config(config)
    bigrams.start_from_bigrams(model, rows, precision, seed=0)
    ids = torch.from_numpy(chain(500, seed=2)[0])[None]
    return model(ids, labels=ids).loss.item()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_starts_at_the_entropy_of_a_markov_chain(precision):
    assert loss_after([chain(20_000, seed=1)], precision=precision) == pytest.approx(math.log(3), abs=0.06)


def test_tokens_that_are_not_fitted_start_rare(monkeypatch):
    monkeypatch.setattr(bigrams, "MAX_TOKENS", 64)
    assert loss_after([chain(20_000, seed=1)], vocabulary=1000) < math.log(3) + 0.15


@pytest.mark.parametrize("kv_heads", [2, 4])
def test_a_wide_model_also_starts_by_copying_what_it_has_read(kv_heads):
    shape = Model(hidden=128, layers=2, heads=4, kv_heads=kv_heads, init="bigrams")
    model = AutoModelForCausalLM.from_config(fresh_config(shape, 500, 0, 512))
    tokens = np.random.default_rng(0).integers(500, size=400_000)
    bigrams.start_from_bigrams(model, [(tokens[:-1], tokens[1:])], "fp32", seed=0)
    ids = torch.from_numpy(np.random.default_rng(1).integers(500, size=(8, 40))).repeat(1, 2)
    losses = torch.nn.functional.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:], reduction="none")
    assert losses[:, 42:].mean() < math.log(500) - 2 and losses[:, :39].mean() > math.log(500)


def test_a_single_pair_leaves_the_model_finite():
    assert math.isfinite(loss_after([chain(1, seed=1)]))


def test_pairs_are_counted_in_prompts_and_never_across_rows():
    rows = [(np.array([5, 1, 2, 3]), np.array([IGNORE, 2, 3, IGNORE])), (np.array([1, 2]), np.array([2, 5]))]
    kept, counts = bigrams.count_pairs(rows, 8)
    found = {(int(kept[a]), int(kept[b])): int(counts[a, b]) for a, b in counts.nonzero()}
    assert found == Counter([(5, 1), (1, 2), (2, 3), (1, 2), (2, 5)])
    assert rows[0][1][0] == IGNORE


def test_laptop_student_starts_ahead_resumes_exactly_and_opens_in_transformers(corpus, tmp_path):
    small = sets("model.hidden=32", "model.layers=1", "tokenizer.vocab_size=384", "data.context=32", "data.min_chars=0")
    normalized = sets("optimizer.normalize=true")  # Its state must be resumed too.
    command = "train", "laptop-student", "--data", corpus, "--steps", 4, *small, *normalized, "--out"
    alambique(*command, tmp_path / "whole")
    assert log_of(tmp_path / "whole")[0]["loss"] < math.log(384) / 2
    alambique(*command, tmp_path / "paused", "--pause-after", 1e-6, expect=75)
    alambique(*command, tmp_path / "paused")
    assert weights_of(tmp_path / "paused") == weights_of(tmp_path / "whole")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "whole" / "model")
    assert not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)


def test_laptop_student_has_at_most_two_million_parameters():
    assert 1e6 < alambique("train", "laptop-student", "--dry-run", "--json").json["parameters"] <= 2e6
