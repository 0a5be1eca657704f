"""`shrink`, against transformers and llama.cpp."""

import json
import shlex

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from alambique import api
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.shrink import run as shrink
from alambique.shrink.refitting import Regression
from alambique.shrink.shapes import Shape, shape_within
from tests import llama_cpp as llama
from tests.commands import alambique, refused, summary_of

SMOLLM2 = Shape("llama", 30, 576, 1536, 3, 3, 64, 49152, True, False, False)
FAMILIES = {"llama": {"attention_bias": True, "mlp_bias": True}, "qwen2": {}, "qwen3": {"tie_word_embeddings": True}}
PROMPT = "A menina encontrou o alambique"


@pytest.fixture(autouse=True)
def short_calibration(monkeypatch):
    monkeypatch.setattr(shrink, "CALIBRATION_TOKENS", 2000)
    monkeypatch.setattr("alambique.kernels.devices.choose_precision", lambda *_: "fp32")


def parent_with_dead_parts(family, trained, folder):
    """Write a random model in which a layer, a key-value head, half the neurons and half the channels do nothing."""
    vocabulary = Vocabulary.load(trained / "model")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 3, "vocab_size": vocabulary.size}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 128}
    ends = {"bos_token_id": vocabulary.end, "eos_token_id": vocabulary.end, "initializer_range": 0.2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **ends, **FAMILIES[family]))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
            if "o_proj" in name or "down_proj" in name:
                weight[::2] = 0
                weight *= ".1." not in name
        model.model.embed_tokens.weight[:, ::2] = 0
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[:, :64] = 0
            layer.mlp.down_proj.weight[:, 1::2] = 0
    model.save_pretrained(folder)
    vocabulary.save(folder)
    (folder / "LICENSE").write_text("Use it kindly.", "utf-8")
    return model.eval(), torch.tensor([vocabulary.encode(PROMPT)])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("in_int16", [False, True])
def test_cutting_exactly_the_useless_parts_changes_no_logit(family, in_int16, trained, corpus, tmp_path, monkeypatch):
    if not in_int16:
        monkeypatch.setattr("alambique.kernels.fast.int16.beats_fp32", lambda: False)
    parent, ids = parent_with_dead_parts(family, trained, tmp_path / "parent")
    result = api.shrink(tmp_path / "parent", data=corpus, out=tmp_path / "cut", layers=2, hidden=64, ffn=64, kv_heads=1)
    child = AutoModelForCausalLM.from_pretrained(tmp_path / "cut")
    torch.testing.assert_close(child(ids).logits, parent(ids).logits, atol=3e-2 if in_int16 else 2e-3, rtol=0)
    assert result["kept_layers"] == [0, 2] and (tmp_path / "cut" / "LICENSE").read_text("utf-8") == "Use it kindly."
    assert [result[key]["parameters"] for key in ("before", "after")] == [m.num_parameters() for m in (parent, child)]


def test_llama_cpp_runs_a_shrunk_model_whose_heads_are_wider_than_its_stream(trained, corpus, llama_cpp, tmp_path):
    _, ids = parent_with_dead_parts("llama", trained, tmp_path / "parent")
    api.shrink(tmp_path / "parent", data=corpus, out=tmp_path / "cut", hidden=96, ffn=32)
    api.release(tmp_path / "cut", version="0.1.0", out=tmp_path / "release", format="gguf", quant="f16")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "cut")(ids).logits[0, -1].detach().numpy()
    found = llama.logits(llama_cpp, next((tmp_path / "release").glob("*.gguf")), PROMPT)
    assert np.abs(found - expected).max() < 0.05 * expected.std()


def test_a_trained_model_is_cut_and_healed_by_the_printed_command(trained, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = alambique("shrink", trained, "--data", corpus, "--out", "cut", "--layers", 1, "--ffn", 32)
    assert "tokens written a second" in done.err
    alambique(*shlex.split(done.out.rpartition("alambique ")[2]), "--steps", 10, "--set", "data.context=64")
    assert summary_of(tmp_path / "runs" / "cut")["beat_base"]


def test_refitting_is_ridge_regression_and_drops_a_copy_before_a_weak_input():
    inputs = torch.randn(4000, 4, generator=torch.Generator().manual_seed(0))
    inputs[:, 1] = inputs[:, 0]
    weight = torch.tensor([[1.0, 1.0, 0.4, 2.0]])
    regression = Regression(weight)
    regression.add(inputs, inputs @ weight.T)
    kept, fitted = regression.solve_with_groups(4, 3)
    assert kept.tolist() in ([0, 2, 3], [1, 2, 3])
    plain = np.linalg.lstsq(inputs[:, kept].double(), (inputs @ weight.T).double())[0].T
    np.testing.assert_allclose(fitted, plain, atol=0.02)


@pytest.mark.parametrize("width", [1, 4])
def test_dropping_groups_in_rounds_gives_the_fit_of_the_inputs_that_are_left(width):
    torch.manual_seed(width)
    inputs = torch.randn(20_000, 48) @ (torch.eye(48) + 0.1 * torch.randn(48, 48))
    targets = inputs @ torch.randn(48, 5)
    regression = Regression(torch.zeros(5, 48))
    regression.add(inputs, targets)
    kept, fitted = regression.solve_with_groups(48 // width, 20 // width)
    left = inputs.unflatten(1, (-1, width))[:, kept].flatten(1).double().numpy()
    gram = left.T @ left
    expected = np.linalg.solve(gram + 0.0101 * np.diag(gram.diagonal()), left.T @ targets.double().numpy())
    np.testing.assert_allclose(fitted, expected.T, atol=1e-3)


@given(st.integers(8_000_000, 134_000_000))
def test_a_size_is_met_from_below_by_a_shape_that_runs(size):
    shape = shape_within(SMOLLM2, size)
    assert 0.9 * size < shape.parameters <= size and not shape.objection and shape.hidden % 32 == shape.ffn % 32 == 0


def test_impossible_cuts_are_refused_with_the_cause(trained, bert, corpus, tmp_path):
    def cause(*flags, model=trained):
        return refused("shrink", model, "--data", corpus, "--out", tmp_path / "cut", *flags)

    assert SMOLLM2.parameters == 134_515_008
    assert "either --size" in cause() and "either --size" in cause("--size", 1e4, "--layers", 1)
    assert "alambique vocab" in cause("--size", 1000) and "has only" in cause("--size", 1e9)
    assert "--layers 9" in cause("--layers", 9) and "that shape already" in cause("--layers", 2)
    assert json.loads((bert / "config.json").read_bytes())["model_type"] in cause("--layers", 1, model=bert)
    assert not (tmp_path / "cut").exists()
