"""Train where memory runs out, with recomputed activations, and in fp16."""

import math

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Qwen3Config

from alambique.data.tokens.batches import Batch
from alambique.kernels.devices import is_out_of_memory
from alambique.kernels.fast import speed_up
from alambique.trainer import scaling
from alambique.trainer.objective import CrossEntropy
from alambique.trainer.step import Execution
from tests.commands import alambique, log_of, sets, summary_of, weights_of
from tests.encoders import requests, write_labelled
from tests.trainer.steps import loss_of_step


@pytest.fixture
def command(tiny_recipe, corpus):
    return "train", tiny_recipe, "--data", corpus, "--steps", 4, "--out"


def exhaust_memory(monkeypatch, when):
    """Fail as CUDA's allocator does, after a forward pass for which `when(model, batch, progress)` holds."""
    forward = CrossEntropy.forward

    def limited(self, batch, progress):
        losses = forward(self, batch, progress)
        if when(next(self.children()), batch, progress):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return losses

    monkeypatch.setattr(CrossEntropy, "forward", limited)


def test_a_step_is_repeated_with_smaller_micro_batches_and_then_with_recomputation(tmp_path, monkeypatch, command):
    alambique(*command, tmp_path / "roomy", *sets("train.micro_batch=1"))
    exhaust_memory(monkeypatch, lambda model, batch, _: len(batch) > 1 or not model.is_activation_checkpointing)
    first = alambique(*command, tmp_path / "tight", "--pause-after", 1e-9, expect=75)
    repeats = [line.split()[-1] for line in first.err.splitlines() if "Memory ran out" in line]
    assert repeats == ["train.micro_batch=2.", "train.micro_batch=1.", "train.recompute=true."]
    assert "Memory ran out" not in alambique(*command, tmp_path / "tight").err  # The run remembers.
    assert weights_of(tmp_path / "tight") == weights_of(tmp_path / "roomy")


def test_a_run_that_cannot_fit_stops_with_advice_and_resumes_later(tmp_path, monkeypatch, command):
    with monkeypatch.context() as patch:
        exhaust_memory(patch, lambda _, __, progress: progress >= 0.5)
        error = alambique(*command, tmp_path, expect=1).err.splitlines()[-1]
    assert "ran out of memory. Step 2 is saved" in error and "data.context" in error
    assert summary_of(tmp_path)["status"] == "stopped"
    alambique(*command, tmp_path)
    assert [line["step"] for line in log_of(tmp_path)] == [1, 2, 3, 4]


def test_a_real_failure_to_allocate_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as too_large:
        torch.empty(1 << 60, dtype=torch.uint8)
    with pytest.raises(RuntimeError) as mismatched:
        torch.ones(2) @ torch.ones(3)
    assert is_out_of_memory(too_large.value) and not is_out_of_memory(mismatched.value)


@pytest.mark.parametrize("kind", ["adapter", "decision"])
def test_recomputing_gives_the_same_weights_despite_dropout(tmp_path, command, trained, bert, kind):
    if kind == "adapter":
        command = *command[:-1], "--base", trained, *sets("lora.dropout=0.3"), "--out"
    else:
        data = write_labelled(tmp_path / "a.csv", requests(40))
        command = "train", "dinah-mini", "--base", bert, "--data", data, "--steps", 2, "--device", "cpu", "--out"
    for recompute in ("true", "false"):
        alambique(*command, tmp_path / recompute, *sets(f"train.recompute={recompute}"))
    assert weights_of(tmp_path / "true") == weights_of(tmp_path / "false")


def tiny_case():
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = AutoModelForCausalLM.from_config(Qwen3Config(vocab_size=50, num_hidden_layers=4, head_dim=16, **shape))
    return model, Batch([(ids[:-1].numpy(), ids[1:].numpy()) for ids in torch.randint(50, (4, 33))])


def test_recomputing_keeps_a_small_part_of_the_activations():
    def kept_bytes(recompute):
        (model, batch), sizes = tiny_case(), []
        speed_up(model)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            loss_of_step(model, batch, Execution(4, recompute))
        return sum(sizes)

    assert kept_bytes(True) < 0.25 * kept_bytes(False)


def test_fp16_gives_the_gradient_of_fp32_after_lowering_a_scale_that_overflows(monkeypatch):
    model, batch = tiny_case()
    loss = loss_of_step(model, batch, Execution(4))
    exact = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    monkeypatch.setattr("alambique.trainer.optimizers.LossScale", lambda enabled: scale)
    scale = scaling.LossScale(enabled=True, exponent=scaling.HIGHEST)
    assert loss_of_step(model, batch, Execution(4), "fp16") == pytest.approx(loss, rel=1e-3)
    found = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert (found - exact).norm() < 0.01 * exact.norm() and scaling.LOWEST_USEFUL < scale.exponent < scaling.HIGHEST


def test_the_scale_grows_back_and_ignores_a_loss_that_is_itself_broken():
    scale = scaling.LossScale(enabled=True)
    assert not scale.lower_after(math.nan, math.nan) and not scale.lower_after(2.0, 1.0)
    assert sum(scale.lower_after(2.0, math.inf) for _ in range(100)) == scaling.INITIAL and scale.value == 1
    for _ in range(scaling.LOWEST_USEFUL + scaling.GROWTH_STEPS):
        scale.count_step()
    assert scale.exponent == scaling.LOWEST_USEFUL + 1


def test_an_fp16_run_resumes_with_its_scale(tmp_path, monkeypatch, command):
    monkeypatch.setattr(scaling, "GROWTH_STEPS", 3)
    half = sets("train.precision=fp16")
    alambique(*command, tmp_path / "whole", *half)
    alambique(*command, tmp_path / "broken", *half, "--pause-after", 1e-9, expect=75)
    alambique(*command, tmp_path / "broken", *half)
    whole, broken = (
        load_file(next((tmp_path / name).glob("checkpoint/*.safetensors"))) for name in ("whole", "broken")
    )
    assert whole["optimizer/loss_scale"].tolist() == broken["optimizer/loss_scale"].tolist() == [17, 1]
    assert weights_of(tmp_path / "whole") == weights_of(tmp_path / "broken")
