"""`--device cpu` must reach every model that a command runs, so that a GPU which is busy or broken is left alone."""

import pytest
import torch

from alambique.kernels import devices
from tests.commands import alambique, sets, summary_of
from tests.corpora import TINY_RECIPE, documents, write_rows
from tests.encoders import requests, write_labelled
from tests.stand_in_teacher import answered, sentences

CPU = "--device", "cpu"
GATE = '[[gates]]\nname = "prosa"\ntask = "text"\ndata = "a.jsonl"\nagainst = "base"\nat_most = 9\n'


class LookedForGpu(BaseException):
    """It is no Exception, so that no command can turn it into a warning."""


@pytest.fixture(autouse=True)
def no_looking(tmp_path, monkeypatch, trained):
    def look():
        raise LookedForGpu

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "_warn_of_unused_card", look)
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "a.jsonl", documents(30, seed=7))
    write_rows(tmp_path / "pairs.jsonl", answered(sentences(120)))


@pytest.mark.parametrize(
    "command",
    [
        "generate MODEL A --max-tokens 2",
        "eval MODEL --text a.jsonl --limit 2 --against MODEL",
        "report MODEL --out report.html",
        "vocab MODEL --data pairs.jsonl --decode-cost measure --macros 0 --merges 0 --out out",
        "shrink MODEL --data a.jsonl --layers 1 --out out",
    ],
    ids=lambda command: command.split()[0],
)
def test_a_command_looks_for_a_gpu_unless_it_is_told_not_to(trained, command):
    words = [trained if word == "MODEL" else word for word in command.split()]
    with pytest.raises(LookedForGpu):
        alambique(*words)
    assert alambique(*words, *CPU).out


def test_a_teacher_and_the_gates_follow_the_run_and_a_release_needs_no_gpu(tmp_path, trained, corpus):
    (tmp_path / "r.toml").write_text(TINY_RECIPE.replace('device = "cpu"', "") + GATE, "utf-8")
    models = "--base", trained, "--teacher", trained
    alambique("train", "r.toml", *models, "--data", corpus, "--steps", 2, "--out", "run", *CPU)
    assert [gate["passed"] for gate in summary_of(tmp_path / "run")["gates"]] == [True]
    alambique("release", trained, "--version", "0.1.0", "--format", "transformers", "--out", "release")


def test_a_decision_model_trains_decides_and_labels_on_the_device_given(tmp_path, bert):
    data = write_labelled(tmp_path / "a.csv", requests(40))
    unlabelled = write_rows(tmp_path / "new.jsonl", ["some jazz", "rain today"])
    alambique("train", "dinah-mini", "--base", bert, "--data", data, "--steps", 2, "--out", "run", *CPU)
    assert alambique("decide", "run", "--state", "some jazz", *CPU).out
    assert alambique("label", "run", "--data", unlabelled, "--out", "out.jsonl", "--json", *CPU).json["written"] == 2


def test_every_stage_of_distill_runs_on_the_device_given(tmp_path):
    valid = write_rows(tmp_path / "valid.jsonl", answered(sentences(122)[120:]))
    tiny = "--size", 1e5, *sets("train.batch=2", "budget.steps=2")
    done = alambique("distill", "--data", "pairs.jsonl", "--valid", valid, *tiny, "--out", "out", "--json", *CPU)
    assert done.json["student"]["n"] == 2
