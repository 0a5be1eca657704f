import math
import os

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma2Config, GPT2Config, Qwen3Config

from alambique.data.rows.split import Split
from alambique.data.tokens.batches import Batch
from alambique.data.tokens.shards import IGNORE
from alambique.runs.folder import RunFolder
from alambique.trainer.objective import CrossEntropy
from alambique.trainer.step import Execution
from tests.commands import alambique, log_of, sets, summary_of
from tests.corpora import TINY_RECIPE, documents, write_rows
from tests.trainer.steps import loss_of_step

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
}
GATED = {"num_key_value_heads": 1, "head_dim": 8, "intermediate_size": 24}
CONFIGS = {
    "qwen3": Qwen3Config(**SMALL, **GATED),
    "gpt2": GPT2Config(**SMALL, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "capped logits": Gemma2Config(**SMALL, **GATED, final_logit_softcapping=1.5),
}


@pytest.mark.parametrize("micro_batch", [1, 2, 5])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_sliced_uneven_batch_has_the_loss_and_gradient_of_transformers(name, micro_batch):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIGS[name])
    ids = torch.randint(50, (5, 12))
    labels = ids.clone()
    for row, (prompt, length) in enumerate([(1, 12), (8, 12), (2, 4), (5, 9), (1, 2)]):
        labels[row, :prompt] = labels[row, length:] = IGNORE
    expected = model(ids, labels=labels).loss
    gradients = torch.autograd.grad(expected, list(model.parameters()))
    ends = (12, 12, 4, 9, 2)
    batch = Batch([(ids[row, : end - 1].numpy(), labels[row, 1:end].numpy()) for row, end in enumerate(ends)])
    assert loss_of_step(model, batch, Execution(micro_batch)) == pytest.approx(expected.item(), rel=1e-5)
    for weight, gradient in zip(model.parameters(), gradients, strict=True):
        torch.testing.assert_close(weight.grad, gradient, atol=2e-5, rtol=1e-3)


def test_the_model_learns_and_runs_in_plain_transformers(trained):
    log, summary = log_of(trained), summary_of(trained)
    assert log[0]["loss"] == pytest.approx(math.log(384), abs=0.2) and summary["valid_loss"] < 2
    assert log[0]["lr"] < log[60]["lr"] == 0.02 and log[-1]["lr"] < 0.001
    model, tokenizer = (auto.from_pretrained(trained / "model") for auto in (AutoModelForCausalLM, AutoTokenizer))
    assert model.num_parameters() == summary["parameters"] == summary["trainable_parameters"]
    output = model.generate(**tokenizer("A menina", return_tensors="pt"), max_new_tokens=20, do_sample=False)
    ours = alambique("generate", trained, "A menina", "--max-tokens", 20, "--temperature", 0)
    assert ours.out.rstrip("\n") == tokenizer.decode(output[0], skip_special_tokens=True)


def test_files_follow_the_umask(tmp_path, tiny_recipe, corpus):
    before = os.umask(0o027)
    try:
        alambique("train", tiny_recipe, "--data", corpus, "--steps", 1, "--out", tmp_path / "run")
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.rglob("[!.]*") if file.is_file()} == {0o640}


def poison(monkeypatch, when):
    forward, calls = CrossEntropy.forward, iter(range(10**6))

    def poisoned(self, batch, progress):
        losses = forward(self, batch, progress)
        if when(next(calls)):  # a finite loss whose gradient is not
            losses["loss"] = losses["loss"] + (next(self.parameters()).sum() * 0).sqrt()
        return losses

    monkeypatch.setattr(CrossEntropy, "forward", poisoned)


def test_a_non_finite_gradient_is_skipped(tmp_path, monkeypatch, tiny_recipe, corpus):
    poison(monkeypatch, lambda call: call in (2, 3))
    done = alambique("train", tiny_recipe, "--data", corpus, "--out", tmp_path / "run", "--json")
    assert (done.json["steps"], done.json["skipped_batches"]) == (8, 2) and "skipped" in done.err
    assert all(weight.isfinite().all() for weight in load_file(tmp_path / "run/model/model.safetensors").values())


def test_a_run_that_stays_non_finite_exits_1_for_good_with_a_good_checkpoint(
    tmp_path, monkeypatch, tiny_recipe, corpus
):
    command = "train", tiny_recipe, "--data", corpus, "--out", tmp_path / "run", *sets("train.checkpoint_steps=2")
    with monkeypatch.context() as patch:
        poison(patch, lambda call: call >= 5)
        assert "diverged after step 5" in alambique(*command, expect=1).err
    assert "diverged after step 5" in alambique(*command, expect=1).err
    assert summary_of(tmp_path / "run")["steps"] == 4 and not (tmp_path / "run" / "model").exists()
    assert all(tensor.isfinite().all() for tensor in load_file(RunFolder(tmp_path / "run").checkpoint_file).values())


def test_repeats_and_overfitting_are_warned_of_and_the_best_weights_can_be_kept(tmp_path, tiny_recipe):
    data = write_rows(tmp_path / "a.jsonl", documents(4))
    done = alambique(
        "train", tiny_recipe, "--data", data, "--steps", 200, *sets("train.keep=best"), "--out", tmp_path / "run"
    )
    assert "repeats source corpus" in done.err and "worse than its best" in done.err
    best = min((line for line in log_of(tmp_path / "run") if "valid_loss" in line), key=lambda line: line["valid_loss"])
    assert summary_of(tmp_path / "run")["kept_step"] == best["step"] < 200
    valid = [document.text for document in Split.load(tmp_path / "run/inputs/valid.json").valid["corpus"]]
    scored = alambique("eval", tmp_path / "run", "--text", write_rows(tmp_path / "v.jsonl", valid), "--json").json
    assert scored["results"][0]["bpb"] == pytest.approx(best["valid_bpb"], rel=1e-4)


def test_a_mixture_reports_its_shares_and_a_figure_per_source(tmp_path, corpus):
    write_rows(
        tmp_path / "b.jsonl", [{"text": text.upper(), "nota": index % 5} for index, text in enumerate(documents(90, 1))]
    )
    (tmp_path / "r.toml").write_text(
        TINY_RECIPE
        + f'[[data.sources]]\nname = "a"\npath = "{corpus}"\nweight = 3\n'
        + '[[data.sources]]\nname = "b"\npath = "b.jsonl"\nweight = 1\nwhere = "nota >= 3"\n'
        + "[[data.stages]]\nstart = 0.75\nweights = { b = 1 }\n"
    )
    sources = alambique("train", tmp_path / "r.toml", "--out", tmp_path / "run", "--json").json["sources"]
    assert (
        sources["a"]["share"] == pytest.approx(0.75 * 0.75, abs=0.02) and sources["b"]["first_shard"]["filtered"] == 54
    )
    assert (
        sources["a"]["valid_bpb"]
        != sources["b"]["valid_bpb"]
        == log_of(tmp_path / "run")[-1]["sources"]["b"]["valid_bpb"]
    )
