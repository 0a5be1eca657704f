import math
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from alambique.runs.folder import RunFolder
from alambique.task.bootstrap import paired_difference
from tests.commands import alambique, refused
from tests.corpora import documents, write_rows

TEXTS = ["Ação 😀 ñ 漢", "a", "a", *documents(2, seed=7, sentences=14)]


def reference_bpb(folder, texts, context):
    """One forward pass per token, in float64."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    tokenizer, nats, half = PreTrainedTokenizerFast.from_pretrained(folder), 0.0, context // 2
    for text in texts:
        ids = [tokenizer.eos_token_id, *tokenizer(text, add_special_tokens=False).input_ids]
        for position in range(1, len(ids)):
            start = max(0, math.ceil((position - context) / half)) * half
            with torch.no_grad():
                nats -= model(torch.tensor([ids[start:position]])).logits[0, -1].log_softmax(0)[ids[position]].item()
    return nats / (math.log(2) * sum(len(text.encode()) for text in texts))


def test_bits_per_byte_match_a_token_by_token_reference(tmp_path, trained):
    (result,) = alambique("eval", trained, "--text", write_rows(tmp_path / "a.jsonl", TEXTS), "--json").json["results"]
    assert (result["task"], result["data"], result["n"]) == ("text", "a.jsonl", 5) and result["tokens"] > 3 * 64
    assert result["bpb"] == pytest.approx(reference_bpb(trained / "model", TEXTS, 64), rel=1e-5)


def test_a_hub_model_in_bf16_is_scored_exactly_too(tmp_path, smollm2):
    done = alambique(
        "eval", smollm2, "--text", write_rows(tmp_path / "a.jsonl", ["Pão é", "x"]), "--limit", 1, "--json"
    )
    assert done.json["results"][0]["bpb"] == pytest.approx(reference_bpb(smollm2, ["Pão é"], 2048), rel=1e-4)


def test_against_tells_a_real_difference_from_none(tmp_path, trained, tiny_recipe, corpus):
    alambique("train", tiny_recipe, "--data", corpus, "--out", tmp_path / "brief")
    text = "--text", write_rows(tmp_path / "a.jsonl", documents(20, seed=8))
    (result,) = alambique("eval", trained, *text, "--against", tmp_path / "brief", "--json").json["results"]
    low, high = result["against"]["interval"]
    assert low < result["bpb"] - result["against"]["bpb"] < high < 0 and result["against"]["verdict"] == "better"
    assert "no clear difference" in alambique("eval", trained, *text, "--against", trained).out
    assert "too few" in alambique("eval", trained, *text, "--against", trained, "--limit", 2).out


def test_the_interval_is_the_normal_one_for_normal_differences():
    differences = np.random.default_rng(1).normal(0.1, 1, 900)
    margin = 1.96 * differences.std() / 30
    found = paired_difference(differences, np.ones(900), lower_is_better=True)
    assert found["interval"] == pytest.approx(
        [differences.mean() - margin, differences.mean() + margin], abs=0.1 * margin
    )


def test_saved_scores_reach_the_card(tmp_path, trained):
    run, text = shutil.copytree(trained, tmp_path / "run"), write_rows(tmp_path / "notícias.jsonl", TEXTS)
    for _ in range(2):
        (result,) = alambique("eval", run, "--text", text, "--save", "--json").json["results"]
    alambique("release", run, "--version", "1.0.0", "--out", tmp_path / "release")
    assert (tmp_path / "release/README.md").read_text().count(f"{result['bpb']:.4f}") == 1
    assert "--save" in refused("eval", tmp_path / "release", "--text", text, "--save")


def test_files_of_one_name_and_the_runs_own_field_are_scored_and_saved_apart(tmp_path, tiny_recipe):
    data = write_rows(tmp_path / "x" / "a.jsonl", [{"capitulo": text} for text in documents(9)])
    other = write_rows(tmp_path / "y" / "a.jsonl", TEXTS)
    alambique("train", tiny_recipe, "--data", data, "--set", "data.field=capitulo", "--out", tmp_path / "run")
    for limit in (9, 2):
        alambique("eval", tmp_path / "run", "--text", data, "--text", other, "--limit", limit, "--save")
    saved = sorted((score["data"], score["n"]) for score in RunFolder(tmp_path / "run").scores())
    assert saved == [("x/a.jsonl", 2), ("x/a.jsonl", 9), ("y/a.jsonl", 2), ("y/a.jsonl", 5)]
