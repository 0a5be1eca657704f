"""A `distill` job of format 1 opens, whether it had finished or not."""

import json
import shutil
from pathlib import Path

import pytest

from alambique import api
from alambique.digests import read_record, write_record
from tests.commands import alambique, sets
from tests.stand_in_teacher import extracted, sentences, stand_in_teacher

SETTINGS = sets("train.batch=2", "train.precision=fp32", "data.swap=0", "optimizer.muon_lr=0.02", "budget.steps=200")
COMMAND = "distill", "--data", "rows.jsonl", "--size", 1e5, *SETTINGS, "--out", "job", "--teacher"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1-job"), tmp_path / "stored"))


def test_a_finished_job_gives_its_result_again_and_its_student_answers(stored):
    command, before = (*COMMAND, "http://127.0.0.1:45005/v1"), Path("job/distill.json").read_bytes()  # It is never asked.
    then, now = json.loads(Path("result.json").read_bytes()), alambique(*command, "--json").json
    assert {key: now[key] for key in then if key != "advice"} == {key: then[key] for key in then if key != "advice"}
    assert "100.0% (86.2 to 100.0)" in alambique(*command).out and Path("job/distill.json").read_bytes() == before
    (found,) = api.load("job/release").predict([text := sentences(1)[0]])
    assert found.value == json.loads(extracted(text)) and found.sure
    alambique("release", "job/student", "--version", "0.2.0", "--out", "again")


def test_an_unfinished_job_keeps_its_work_and_pays_for_no_answer_again(stored):
    state = read_record(file := Path("job/distill.json"))
    del state["stages"]["release"], state["stages"]["scores"]
    write_record(file, state)
    shutil.rmtree("job/release")
    with stand_in_teacher() as teacher:
        result = alambique(*COMMAND, teacher.url, "--json").json
    paid = {json.loads(line)["prompt"] for line in Path("rows.jsonl").read_text("utf-8").splitlines()[60:]}
    assert not paid & set(teacher.asked()) and result["rows"]["dev"] > 0 and result["student"]["score"] > 0.8
    assert api.load("job/format-1/student").answer([text := sentences(1)[0]])[0].text == extracted(text)
