"""`train RUN --out NEW` goes on from a finished run's weights, with its settings."""

import shutil
import tomllib
from pathlib import Path

import pytest

from alambique import api
from tests.commands import alambique, refused, sets, summary_of, weights_of
from tests.corpora import documents, write_rows
from tests.distill.test_verdict import WORDS
from tests.encoders import requests

PAUSE = "--pause-after", 1e-6


def recipe_of(run):
    return tomllib.loads((run / "recipe.toml").read_text("utf-8"))


@pytest.mark.parametrize("kind", ["fresh", "adapter", "decision"])
def test_the_new_run_starts_where_the_old_one_ended_and_resumes(kind, tmp_path, tiny_recipe, trained, bert):
    rows = [{"text": text, "label": label} for text, label in requests(30)] if kind == "decision" else documents(30)
    data, valid = write_rows(tmp_path / "a.jsonl", rows[:16]), write_rows(tmp_path / "valid.jsonl", rows[22:])
    old, new = tmp_path / "old", tmp_path / "new"
    first = {
        "fresh": [tiny_recipe],
        "adapter": [tiny_recipe, "--base", trained, *sets("lora.rank=2", "optimizer.adamw_lr=0.01", "train.keep=last")],
        "decision": ["dinah-mini", "--base", bert, *sets("train.batch=4", "optimizer.adamw_lr=0.002")],
    }[kind]
    alambique("train", *first, "--data", data, "--valid", valid, "--steps", 5, "--out", old)
    before = {file: file.read_bytes() for file in old.rglob("*") if file.is_file()}

    write_rows(data, rows[:22])
    assert "replaces" not in alambique("train", old, "--steps", 3, "--out", new).err
    assert summary_of(new)["base_valid_loss"] == pytest.approx(summary_of(old)["valid_loss"], rel=1e-5)
    assert summary_of(new)["steps"] == 3 and weights_of(new) != weights_of(old)
    assert all(recipe_of(new)[section] == recipe_of(old)[section] for section in ("train", "schedule"))
    assert recipe_of(new)["data"] == recipe_of(old)["data"] | {"one_answer": True}
    assert before == {file: file.read_bytes() for file in old.rglob("*") if file.is_file()}

    alambique("train", old, "--steps", 3, *PAUSE, "--out", tmp_path / "cut", expect=75)
    alambique("train", old, "--steps", 3, "--out", tmp_path / "cut")
    assert weights_of(tmp_path / "cut") == weights_of(new)
    if kind == "adapter":
        assert "lora.rank = 2" in refused("train", old, *sets("lora.rank=4"), "--out", tmp_path / "wider")
        scoring = "eval", new, "--text", valid, "--json"
        scored = alambique(*scoring).json["results"][0]["bpb"]
        old.rename(tmp_path / "gone")  # The new adapter stands on the first base, and needs no other.
        assert alambique(*scoring).json["results"][0]["bpb"] == scored
        alambique("release", new, "--version", "1.0.0", "--force", "--out", tmp_path / "release")
        released = alambique("eval", tmp_path / "release", *scoring[2:]).json["results"][0]["bpb"]
        assert released == pytest.approx(scored)


@pytest.mark.parametrize("kind", ["language", "decision", "fields"])
def test_a_fix_replaces_its_answer_and_new_validation_rows_are_counted(kind, tmp_path, tiny_recipe, bert):
    asked, answer = ("prompt", "completion") if kind == "language" else ("text", "label")
    rows = [{asked: f"{text} {WORDS[n]} {WORDS[-n]}", answer: label} for n, (text, label) in enumerate(requests(280))]
    recipe = {"language": [tiny_recipe], "decision": ["dinah-mini", "--base", bert], "fields": ["field-words"]}[kind]
    data, old = write_rows(tmp_path / "rows.jsonl", rows[:140]), tmp_path / "old"
    alambique("train", *recipe, "--data", data, "--steps", 1, "--out", old)
    assert "held out for validation that" not in alambique("train", old, "--steps", 1, "--out", tmp_path / "same").err

    labels = sorted({row[answer] for row in rows})
    other = [row | {answer: labels[labels.index(row[answer]) - 1]} for row in rows[:30]]
    origins = ["corrected"] * 10 + ["given"] * 10 + ["teacher"] * 10
    marked = [row | {"answer_origin": origin} for row, origin in zip(other, origins, strict=True)]
    write_rows(data, [*marked[:10], *rows, *marked[10:]])
    assert "that old did not hold out" in alambique("train", old, "--steps", 1, "--out", tmp_path / "mixed").err
    write_rows(data, [*marked[:10], *rows[20:], *marked[10:20]])
    alambique("train", old, "--steps", 1, "--out", tmp_path / "clean")
    mixed, clean = (summary_of(tmp_path / name) for name in ("mixed", "clean"))
    assert mixed["valid_loss"] == pytest.approx(clean["valid_loss"], rel=1e-6)


def test_from_python_a_run_goes_on_with_rows_in_memory(tmp_path, tiny_recipe):
    rows = [{"text": text} for text in documents(24)]
    first = api.train(tiny_recipe, data=rows[:12], valid=rows[20:], steps=2, out=tmp_path / "first")
    second = api.train(first, data=rows[:20], steps=1, out=tmp_path / "second")
    assert second.summary["continues"] == "first" and second.summary["steps"] == 1
    assert second.summary["base_valid_loss"] == pytest.approx(first.summary["valid_loss"], rel=1e-5)
    assert recipe_of(second.path)["optimizer"]["muon_lr"] == pytest.approx(0.06 * 0.02)


def test_a_run_of_format_1_goes_on(tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", tmp_path / "stored") / "teacher"
    alambique("train", old, "--steps", 1, "--out", tmp_path / "new")
    assert summary_of(tmp_path / "new")["base_valid_loss"] == pytest.approx(summary_of(old)["valid_loss"], rel=1e-3)


def test_new_data_alone_and_less_than_one_pass_are_warned_of(tmp_path, trained, corpus):
    more = "--data", write_rows(tmp_path / "wrong.jsonl", documents(9, seed=3)), "--steps", 1
    assert f"add --data {corpus}" in alambique("train", trained, *more, "--out", tmp_path / "alone").err
    said = alambique("train", trained, *more, "--data", corpus, "--out", tmp_path / "both").err
    assert "replaces" not in said and "may have missed rows that you added" in said
    assert "missed" not in alambique("train", trained, *more[:2], "--steps", 4, "--out", tmp_path / "whole").err


def test_only_a_finished_run_can_be_continued_and_a_paused_one_resumes(tmp_path, tiny_recipe, corpus, trained):
    paused, out = tmp_path / "paused", ("--out", tmp_path / "new")
    alambique("train", tiny_recipe, "--data", corpus, "--steps", 2, *PAUSE, "--out", paused, expect=75)
    assert "has not finished" in refused("train", paused, *out)
    assert "Leave out --base" in refused("train", trained, "--base", trained, *out)
    assert "not a run" in refused("train", tmp_path, *out)
    assert "Resuming after step 1" in alambique("train", paused, "--out", paused).err
