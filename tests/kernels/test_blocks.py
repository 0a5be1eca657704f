"""Hold the decoder that runs on accelerators, and its compiled form, to transformers' own."""

from itertools import pairwise
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import varlen
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen2Config, Qwen3Config

from alambique.data.tokens.batches import Batch
from alambique.kernels import blocks, compiling
from alambique.trainer.step import Execution
from tests.commands import alambique, log_of, sets, summary_of
from tests.trainer.steps import loss_of_step

SHAPE = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "head_dim": 8}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
CONFIGS = {"qwen3": Qwen3Config(**SHAPE), "qwen2": Qwen2Config(**SHAPE), "llama": LlamaConfig(**SHAPE)}
LENGTHS = (5, 3, 4, 9, 2)


@pytest.fixture
def uncompiled(monkeypatch):
    """Make `compile=True` take the accelerator's path without paying for the compiler."""
    monkeypatch.setattr(compiling, "_compile", lambda function, backend: function)


def case(name):
    """Return a model, its examples, and the loss and gradients that transformers gives for them one at a time."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIGS[name])
    for weight in model.parameters():  # Norms start at one and biases at zero, which would hide mistakes.
        weight.data += 0.1 * torch.randn_like(weight)
    examples = [torch.randint(50, (1, length + 1)) for length in LENGTHS]
    loss = sum(model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in examples) / sum(LENGTHS)
    rows = [(ids[0, :-1].numpy(), ids[0, 1:].numpy()) for ids in examples]
    return model, rows, loss.item(), torch.autograd.grad(loss, list(model.parameters()))


def assert_gradients(model, expected):
    for weight, gradient in zip(model.parameters(), expected, strict=True):
        torch.testing.assert_close(weight.grad, gradient, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(("packs", "recompute"), [((), False), ((3, 2), False), ((3, 2), True)])
@pytest.mark.parametrize("name", CONFIGS)
def test_blocks_give_the_loss_and_gradient_of_transformers(uncompiled, monkeypatch, name, packs, recompute):
    model, rows, loss, gradients = case(name)
    monkeypatch.setattr(type(model.base_model), "forward", None)
    assert loss_of_step(model, Batch(rows, packs), Execution(5, recompute, True)) == pytest.approx(loss, rel=1e-5)
    assert_gradients(model, gradients)


@pytest.mark.parametrize("packs", [(), (3, 2)])
def test_flash_attention_is_given_each_examples_bounds(uncompiled, monkeypatch, packs):
    def as_documented(query, key, value, starts, _, longest, __, *, scale, window_size):
        """Compute what torch documents for varlen_attn, which runs only on CUDA."""
        assert starts.dtype == torch.int32 and max(np.diff(starts)) <= longest and window_size == (-1, 0)
        mixed = []
        for start, end in pairwise(starts.tolist()):
            parts = [part[start:end].transpose(0, 1) for part in (query, key, value)]
            mixed.append(torch.nn.functional.scaled_dot_product_attention(*parts, is_causal=True, scale=scale))
        return torch.cat(mixed, 1).transpose(0, 1)

    # The stand-in refuses a call that does not fit the signature of the torch that is installed.
    monkeypatch.setattr(varlen, "varlen_attn", create_autospec(varlen.varlen_attn, side_effect=as_documented))
    monkeypatch.setattr(blocks, "has_flash_attention", lambda *_: True)
    model, rows, loss, gradients = case("qwen3")
    assert loss_of_step(model, Batch(rows, packs), Execution(5, compile=True)) == pytest.approx(loss, rel=1e-5)
    assert_gradients(model, gradients)


def test_a_hooked_layer_is_left_to_transformers():
    model = AutoModelForCausalLM.from_config(CONFIGS["llama"])
    assert blocks.covers(model)
    model.base_model.layers[1].register_forward_hook(lambda *_: None)
    assert not blocks.covers(model)


def test_a_compiled_run_has_two_whole_graphs_and_saves_the_same_model(tmp_path, monkeypatch, tiny_recipe, corpus):
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(compiling, "BACKEND", counter)
    monkeypatch.setenv("ALAMBIQUE_KERNELS", "0")
    command = "train", tiny_recipe, "--data", corpus, "--steps", 3, "--out"
    alambique(*command, tmp_path / "plain")
    with torch._dynamo.error_on_graph_break(True):
        alambique(*command, tmp_path / "compiled", *sets("train.compile=true"))
    assert counter.frame_count == 2  # One graph serves every layer, and the other is the loss.
    plain, compiled = (tmp_path / name for name in ("plain", "compiled"))
    assert [summary_of(run)["choices"]["compile"] for run in (plain, compiled)] == [False, True]
    assert [line["loss"] for line in log_of(compiled)] == pytest.approx([x["loss"] for x in log_of(plain)], rel=1e-4)
    _, report = AutoModelForCausalLM.from_pretrained(compiled / "model", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]


def test_a_failing_compiler_is_dropped_with_a_warning(monkeypatch, caplog):
    def broken(graph, inputs):
        raise OSError("no C compiler")

    monkeypatch.setattr(compiling, "BACKEND", broken)
    (model, rows, loss, _), execution = case("llama"), Execution(5, compile=True)
    assert loss_of_step(model, Batch(rows), execution) == pytest.approx(loss, rel=1e-5)
    assert not execution.compile and "goes on without it" in caplog.text
