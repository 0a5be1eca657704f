import copy
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from alambique.kernels.fast import kernels, kernels_in_use, layers, speed_up
from tests.conftest import unavailable

SHAPE = {
    "vocab_size": 50,
    "hidden_size": 36,
    "intermediate_size": 53,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "tie_word_embeddings": True,
    "initializer_range": 0.15,
}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The names of the layer kernels that have run."""
    monkeypatch.delenv("ALAMBIQUE_KERNELS", raising=False)
    if sys.platform != "linux" or not shutil.which("cc"):
        unavailable("the kernels need Linux and a C compiler")
    torch.manual_seed(0)
    names = []
    monkeypatch.setattr(layers, "run", lambda name, *args: (names.append(name), kernels.run(name, *args)))
    return names


@pytest.fixture
def rebuild():
    """Forget the loaded kernels, so that the test builds its own."""
    kernels._library.cache_clear()
    yield
    kernels._library.cache_clear()


def twins(kind="qwen3", **changes):
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE | changes))
    for parameter in plain.parameters():
        if parameter.ndim == 1:  # norms and biases start constant, which would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter)
    fast = copy.deepcopy(plain)
    speed_up(fast)
    return plain, fast


def step(model, ids, bf16=False, **options):
    """The logits and every gradient."""
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        logits = model(input_ids=ids, **{"use_cache": False} | options).logits
    nn.functional.cross_entropy(logits.float().flatten(0, 1), ids.roll(1).flatten()).backward()
    return [logits.detach(), *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]


def assert_same_step(plain, fast, length=21, bf16=False, tolerance=None, **options):
    ids = torch.randint(SHAPE["vocab_size"], (3, length))
    tolerance = tolerance or (6e-2 if bf16 else 2e-5)
    for ours, theirs in zip(step(fast, ids, bf16, **options), step(plain, ids, **options), strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm() + 1e-6


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    ("kind", "length", "changes"),
    [
        ("qwen3", 1, {}),
        ("qwen3", 33, {}),
        ("qwen3", 128, {"hidden_size": 64, "intermediate_size": 288, "head_dim": 32, "num_attention_heads": 4}),
        ("qwen3", 203, {"head_dim": 80, "num_attention_heads": 2}),
        ("qwen3", 97, {"head_dim": 128, "num_attention_heads": 3, "num_key_value_heads": 1}),
        ("qwen2", 45, {}),
        ("llama", 45, {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
        ("llama", 45, {"mlp_bias": True, "attention_bias": True}),
    ],
)
def test_logits_and_gradients_match_transformers(kind, length, changes, bf16, calls):
    assert_same_step(*twins(kind, **changes), length, bf16)
    assert calls.count("attention_backward") == SHAPE["num_hidden_layers"]


@pytest.mark.parametrize("capability", ["AVX2", "DEFAULT"])
def test_narrower_vectors_give_the_same(capability, monkeypatch, rebuild, calls):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs an x86 CPU with AVX2")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert_same_step(*twins(head_dim=48, hidden_size=64, intermediate_size=288), 131)
    assert_same_step(*twins(), 131, bf16=True)
    assert calls


def test_attention_is_exact_on_scores_that_would_overflow():
    qkv = (12 * torch.randn(1, 200, 3 * 16)).requires_grad_()
    found = layers.attend(qkv, None, torch.ones(200, 16), torch.zeros(200, 16), layers.Heads(1, 1, 16, 0.25))
    q, k, v = qkv.double().chunk(3, -1)
    expected = (q @ k.mT / 4 + torch.full((200, 200), -torch.inf).triu(1)).softmax(-1) @ v
    assert (found - expected).norm() < 1e-4 * expected.norm()
    ours, theirs = (torch.autograd.grad(out.square().sum(), qkv)[0] for out in (found, expected))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("bf16", [False, True])
def test_a_step_repeats_bit_for_bit_and_ignores_right_padding(bf16):
    (_, fast), ids = twins(), torch.randint(50, (5, 70))
    first = step(fast, ids, bf16)
    assert all(map(torch.equal, first, step(fast, ids, bf16)))
    ids[:, 41:] = 0
    assert torch.equal(first[0][:, :41], step(fast, ids, bf16)[0][:, :41])


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", ["self_attn.q_proj", "self_attn.k_norm", "mlp.gate_proj", "input_layernorm"])
def test_a_diverged_weight_shows_in_the_output(name, bf16):
    _, fast = twins()
    fast.model.layers[0].get_submodule(name).weight.data.view(-1)[0] = torch.nan
    assert step(fast, torch.randint(50, (1, 9)), bf16)[0].isnan().all()


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("bf16", [False, True])
def test_lora_and_replaced_projections_are_called(bf16, calls):
    from peft import LoraConfig, get_peft_model

    def adapt(model):
        torch.manual_seed(2)
        model.model.layers[0].mlp.up_proj.__class__ = Doubled
        model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda module, inputs, out: -out)
        return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False))

    assert_same_step(*map(adapt, twins()), bf16=bf16, tolerance=0.1 if bf16 else None)
    assert "attention_backward" in calls


def test_gradient_checkpointing_and_hidden_states_still_work(calls):
    plain, fast = twins()
    fast.activation_checkpointing_enable()
    assert_same_step(plain, fast)
    assert calls.count("attention_forward") == 2 * SHAPE["num_hidden_layers"]
    ids = torch.randint(50, (1, 5))
    states = (model(ids, use_cache=False, output_hidden_states=True).hidden_states for model in (plain, fast))
    torch.testing.assert_close(*states)


def test_a_frozen_bf16_teacher_runs_without_autocast(calls):
    (plain, fast), ids = twins(), torch.randint(50, (2, 40))
    with torch.inference_mode():
        expected = plain(ids, use_cache=False).logits
    fast.bfloat16()
    with torch.inference_mode():
        found = fast(ids, use_cache=False).logits
    assert "attention_forward" in calls and found.dtype == torch.bfloat16
    assert (found - expected).norm() < 5e-2 * expected.norm()


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, {"use_cache": True}),
        ({}, {"attention_mask": (torch.arange(21) >= torch.tensor([[0], [3], [5]])).long()}),
        ({}, {"position_ids": torch.arange(21)[None] % 8}),
        ({}, {"position_ids": torch.arange(21) + torch.arange(3)[:, None]}),
        ({}, {"is_causal": False}),
        ({"is_causal": False}, {}),
        ({"attention_dropout": 0.5}, {}),
        ({"hidden_act": "gelu"}, {}),
        ({"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}, {}),
        ({"kind": "gemma"}, {}),
    ],
)
def test_other_cases_are_left_to_transformers(changes, options, calls):
    assert_same_step(*twins(**changes), **options)
    assert "attention_forward" not in calls


def test_what_is_saved_is_unchanged(tmp_path):
    plain, fast = twins()
    speed_up(fast)  # twice is harmless
    saved = []
    for name, model in (("plain", plain), ("fast", copy.deepcopy(fast))):
        model.save_pretrained(tmp_path / name)
        saved.append({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()})
    assert saved[0] == saved[1]


@pytest.mark.parametrize("compiler", ["/no/such/cc", "false"])
def test_without_a_compiler_plain_torch_runs_with_one_note(compiler, monkeypatch, rebuild, caplog, calls):
    monkeypatch.setenv("CC", compiler)
    assert_same_step(*twins())
    assert not kernels_in_use() and not calls
    assert caplog.text.count("could not be built") == 1


def test_a_damaged_library_is_built_again(monkeypatch, tmp_path, rebuild):
    monkeypatch.setenv("ALAMBIQUE_CACHE", str(tmp_path))
    library = kernels._build()
    library.write_bytes(library.read_bytes()[:8192])  # Loading this much of it would end the process with SIGBUS.
    assert kernels_in_use()


def test_the_variable_turns_kernels_off(monkeypatch, calls):
    assert kernels_in_use()
    monkeypatch.setenv("ALAMBIQUE_KERNELS", "0")
    assert_same_step(*twins())
    assert not kernels_in_use() and not calls


@pytest.mark.parametrize("tensor", [torch.zeros(3, 2), torch.zeros(3, 2).T, torch.zeros(2, 3).half()])
def test_no_pointer_is_taken_to_an_unexpected_tensor(tensor):
    with pytest.raises(ValueError, match="a kernel needs"):
        kernels.array(tensor, 2, 3)


def test_a_cpu_held_to_no_vector_extensions_takes_the_portable_kernels_and_steps_alike():
    """ARM gets this build too. torch reads its limit once, so the test needs a process of its own."""
    script = """
import torch
from alambique.kernels.devices import choose_precision
from alambique.kernels.fast import int16, kernels
from alambique.kernels.frozen.int8 import has_onednn_int8
from tests.kernels.test_fast import assert_same_step, twins
assert kernels.kernels_in_use() and kernels._target() == []
assert choose_precision(torch.device("cpu")) == "fp32" and not has_onednn_int8()
torch.manual_seed(0)
with int16.int16_products():  # These widths would take 16-bit integers, which miss the tolerance, if they were used.
    assert_same_step(*twins(hidden_size=32, intermediate_size=64, num_attention_heads=4, head_dim=16))
"""
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_a_kernels_buffer_starts_on_a_cache_line_and_holds_its_shape(dtype):
    buffers = [kernels.empty(rows, 7001, dtype=dtype).fill_(rows) for rows in range(1, 40)]
    for rows, buffer in enumerate(buffers, 1):
        assert buffer.data_ptr() % 64 == 0 and buffer.is_contiguous()
        assert torch.equal(buffer, torch.full((rows, 7001), rows, dtype=dtype))
