"""What users stored must open in every later release. The folders beside this file are never regenerated."""

import shutil
from pathlib import Path

import pytest

from alambique.files import read_json
from alambique.runs.log import read_log
from tests.commands import alambique, sets

MODELS = Path(__file__).with_name("format-1-models")


@pytest.mark.parametrize("with_cache", [True, False])
def test_a_paused_run_of_format_1_ends_as_it_would_have(tmp_path, monkeypatch, with_cache):
    stored = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored")
    monkeypatch.setenv("ALAMBIQUE_CACHE", str(stored / ("cache" if with_cache else "empty")))
    done = alambique("train", stored / "paused" / "recipe.toml", "--out", stored / "paused", "--json")
    assert "Resuming after step 3" in done.err and (done.json["teacher_cache"]["filled_tokens"] == 0) is with_cache
    resumed, unbroken = read_log(stored / "paused" / "log.jsonl"), read_log(stored / "unbroken-log.jsonl")
    for key in ("tokens", "lr", "loss", "valid_loss"):
        assert [line.get(key, 0) for line in resumed] == pytest.approx(
            [line.get(key, 0) for line in unbroken], rel=1e-3
        )
    assert "An earlier release began this run" in done.err
    alambique("release", stored / "teacher", "--version", "1.0.0", "--out", tmp_path / "release")


def test_an_adapter_with_new_rows_scores_as_it_did_and_keeps_its_failed_gate(tmp_path):
    alambique("verify", MODELS / "adapter")
    scored = alambique("eval", MODELS / "adapter", "--text", MODELS / "held.jsonl", "--json").json
    assert scored["results"][0]["bpb"] == pytest.approx(0.761026, rel=1e-4)
    merged = "--version", "2.0.0", "--format", "transformers", "--out", tmp_path / "merged"
    assert "the gate held-out failed" in alambique("release", MODELS / "adapter", *merged, expect=1).err


def test_an_adapted_base_still_has_its_new_rows_trained(tmp_path):
    given = "--base", MODELS / "adapted", "--data", MODELS.with_name("format-1") / "corpus.jsonl", "--steps", 1
    alambique("train", "smollm2-135m-task", *given, *sets("data.context=32"), "--out", tmp_path / "run")
    now, then = (read_json(path / "adapter_config.json") for path in (tmp_path / "run" / "model", MODELS / "adapter"))
    assert now["trainable_token_indices"] == then["trainable_token_indices"] is not None
    assert now["revision"] == then["revision"]


def test_a_decision_model_decides_as_it_did():
    found = alambique("decide", MODELS / "decider", "--state", "please rain now", "--json").json
    expected = {"GetWeather": 0.99525, "book table": 9.8672e-05, "pay_bill": 9.2861e-04, "play_music": 3.7226e-03}
    assert found["probabilities"] == pytest.approx(expected, rel=1e-3)
    assert found["confidence"] == pytest.approx(0.992662, rel=1e-4)
