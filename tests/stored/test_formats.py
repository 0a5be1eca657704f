"""What users stored must open in every later release. The folders beside this file are never regenerated."""

import shutil
from pathlib import Path

import pytest

from alambique.runs.log import read_log
from tests.commands import alambique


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
    assert len(list((stored / ("cache" if with_cache else "empty") / "shards").iterdir())) == 1
    alambique("release", stored / "teacher", "--version", "1.0.0", "--out", tmp_path / "release")
