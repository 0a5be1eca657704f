"""review.xlsx finds wrong answers, and `--from` makes the next version without moving or paying for a row again."""

import json
import random
import shutil
from pathlib import Path

import openpyxl
import pytest

from alambique import api
from alambique.distill.sides import extend_split
from alambique.errors import InputError
from alambique.task.example import read_examples
from alambique.task.split import near_copy_groups, split_examples
from tests.commands import alambique, refused, sets
from tests.corpora import write_rows
from tests.distill.test_verdict import QUICK, WORDS, rows_of
from tests.logs import pair, request
from tests.stand_in_teacher import answered, reply, sentences, stand_in_teacher

TEAMS = {"billing": "invoice", "delivery": "courier", "returns": "refund"}
SIDES = ("train", "dev", "test")
JOB = {"minutes": 0.2, "format": "onnx", "overrides": QUICK}


def tickets(count, seed=0):
    rng = random.Random(seed)
    teams = rng.choices(list(TEAMS), k=count)
    return [{"text": " ".join([TEAMS[team], *rng.sample(WORDS, 5)]), "label": team} for team in teams]


def team_of(text):
    return next(team for team, word in TEAMS.items() if word in text)


def other_than(team):
    return next(each for each in TEAMS if each != team)


def sides_of(job):
    rows = {side: rows_of(job / f"{side}.jsonl") for side in SIDES}
    return {row.get("text") or row["prompt"]: (side, row) for side in SIDES for row in rows[side]}


def sheet_of(path):
    header, *rows = openpyxl.load_workbook(path).active.iter_rows(values_only=True)
    return [dict(zip(header, row, strict=True)) for row in rows]


def fill_in(path, fixes):
    """Type `fixes` into a sheet, adding the inputs that it lacks."""
    sheet, left = (workbook := openpyxl.load_workbook(path)).active, dict(fixes)
    for row in sheet.iter_rows(min_row=2):
        row[3].value = left.pop(row[0].value, None)
    for text, fix in left.items():
        sheet.append([text, None, None, fix])
    workbook.save(path)


def served(text, answer, reason="unsure", **more):
    return {"alambique": {"answered_by": "fallback", "reason": reason}} | pair(request(text, **more), answer)


NOISY = [row | {"label": other_than(row["label"])} if n % 10 == 0 else row for n, row in enumerate(tickets(400))]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    api.distill(data=NOISY, out=(job := tmp_path_factory.mktemp("versions") / "v1"), accuracy=0.7, **JOB)
    return job


@pytest.fixture
def first(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "v1")


def test_the_sheet_starts_with_the_wrong_answers_and_holds_only_training_rows(first):
    sheet, sides = sheet_of(first / "review.xlsx"), sides_of(first)
    wrong = {text for text, (side, row) in sides.items() if side == "train" and row["label"] != team_of(text)}
    assert list(sheet[0]) == ["input", "answer", "suggested", "corrected"] and len(wrong) > 25
    assert sum(row["input"] in wrong for row in sheet[: len(wrong)]) >= 0.9 * len(wrong)
    assert all(row["suggested"] == team_of(row["input"]) for row in sheet[:20])
    assert {sides[row["input"]][0] for row in sheet} == {"train"} and not any(row["corrected"] for row in sheet)


def test_fixes_replace_answers_and_every_row_keeps_its_side(first, tmp_path):
    before = sides_of(first)
    wrong = {text: side for text, (side, row) in before.items() if row["label"] != team_of(text)}
    in_test = next(text for text, side in wrong.items() if side == "test")
    fixed = [in_test, *(text for text, side in wrong.items() if side == "train")]
    fill_in(first / "review.xlsx", {text: f" {team_of(text).upper()}" for text in fixed})
    again = write_rows(tmp_path / "again.jsonl", [{"Ticket": r["text"], "Team": r["label"]} for r in NOISY])
    named = "--column", "text=Ticket", "--column", "label=Team"
    quick = "--minutes", 0.2, *sets("fields.encoder=false", "budget.steps=5"), "--out", tmp_path / "v2"
    done = alambique("distill", "--from", first, "--data", again, *named, *quick, "--json")
    after, previous = sides_of(tmp_path / "v2"), done.json["against_previous"]
    assert {text: side for text, (side, _) in after.items()} == {text: side for text, (side, _) in before.items()}
    for text, (_, row) in after.items():
        expected = (team_of(text), "corrected") if text in fixed else (before[text][1]["label"], "given")
        assert (row["label"], row["answer_origin"]) == expected
    assert "changes nothing" not in done.err
    assert "1 test row corrects the test set, and was not trained on" in done.err and done.json["accuracy"] == 0.7
    test = rows_of(tmp_path / "v2" / "test.jsonl")
    found = api.load(first / "release").predict([row["text"] for row in test])
    score = sum(each.value == row["label"] for each, row in zip(found, test, strict=True)) / len(test)
    assert previous["difference"] == pytest.approx(done.json["student"]["score"] - score) and previous["n"] == len(test)
    assert not {row["input"] for row in sheet_of(tmp_path / "v2" / "review.xlsx")} & set(fixed)
    assert "0.2.0" in (tmp_path / "v2" / "release" / "README.md").read_text("utf-8")
    assert "Against the earlier version" in alambique("distill", "--from", first, "--data", again, *named, *quick).out


def test_a_later_fix_wins_and_an_edited_answer_is_no_fix(first, tmp_path):
    twice, edited = (row["input"] for row in sheet_of(first / "review.xlsx")[:2])
    fill_in(first / "review.xlsx", {twice: "billing"})
    (workbook := openpyxl.load_workbook(first / "review.xlsx")).active["B3"] = team_of(edited)
    workbook.save(first / "review.xlsx")
    later = write_rows(tmp_path / "a.jsonl", [{"text": twice, "label": "returns", "answer_origin": "corrected"}])
    quick = "--minutes", 0.2, *sets("fields.encoder=false", "budget.steps=5"), "--out", tmp_path / "v2"
    said, after = alambique("distill", "--from", first, "--data", later, *quick).err, sides_of(tmp_path / "v2")
    assert after[twice][1]["label"] == "returns" and after[edited] == sides_of(first)[edited]
    assert 'row 3: its "answer" is not the earlier job' in said


def test_without_from_a_fix_still_replaces_its_answer(first, tmp_path):
    text = sheet_of(first / "review.xlsx")[0]["input"]
    fill_in(first / "review.xlsx", {text: team_of(text)})
    data = [first / "review.xlsx", write_rows(tmp_path / "rows.jsonl", NOISY)]
    api.distill(data=data, out=tmp_path / "job", **JOB)
    train = rows_of(tmp_path / "job" / "train.jsonl")
    assert [row["label"] for row in train if row["text"] == text] == [team_of(text)]
    assert len(train) == len(rows_of(first / "train.jsonl"))


def test_the_log_of_serve_only_trains_and_loses_to_the_users_answers(first, tmp_path):
    before, new = sides_of(first), tickets(200, seed=1)
    old = [next(text for text, (side, _) in before.items() if side == each) for each in SIDES]
    log = [served(row["text"], row["label"].title() + ".") for row in new]
    log += [served(text, other_than(before[text][1]["label"])) for text in old]
    log += [served("refund in French", "returns", "other_task"), served("hello", "How can I help you today?")]
    api.distill(data=write_rows(tmp_path / "log.jsonl", log), from_=first, out=tmp_path / "v2", **JOB)
    added = {row["text"]: ("train", row | {"answer_origin": "teacher"}) for row in new}
    assert sides_of(tmp_path / "v2") == before | added


def test_no_answer_is_paid_for_twice(tmp_path):
    rows = [row if n < 100 else {"text": row["text"]} for n, row in enumerate(tickets(200))]
    rows += [{"text": row["text"] + "!"} for row in rows[:100]]  # Some of these are left out, as near-copies.
    new = [{"text": row["text"]} for row in tickets(30, seed=1)]
    with stand_in_teacher() as teacher:
        teacher.behave = lambda text, *_: reply(json.dumps({"label": team_of(text)}))
        api.distill(data=rows, teacher=teacher.url, out=tmp_path / "v1", **JOB)
        paid = set(teacher.asked())
        second = api.distill(data=tickets(100, seed=2), from_=tmp_path / "v1", out=tmp_path / "v2", **JOB)
        teacher.requests.clear()
        third = api.distill(data=rows + new, teacher=teacher.url, from_=tmp_path / "v2", out=tmp_path / "v3", **JOB)
    assert {row["text"] for row in new} <= set(teacher.asked()) and not paid & set(teacher.asked())
    assert second["teacher"]["n"] < second["rows"]["test"]
    assert second["teacher"]["score"] == third["teacher"]["score"] == 1 and third["scored_on"] == "labels"


def test_a_job_of_format_1_has_a_next_version(tmp_path):
    job = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1-job" / "job", tmp_path / "v1")
    result = api.distill(data=answered(sentences(20, seed=5)), from_=job, out=tmp_path / "v2", **JOB)
    after = sides_of(tmp_path / "v2")
    assert {after[row["prompt"]][0] for row in rows_of(job / "test.jsonl")} == {"test"}
    assert not any(after.get(row["prompt"], "-")[0] == "test" for row in rows_of(job / "train.jsonl"))
    assert {row["answer_origin"] for _, row in after.values()} == {"given", "teacher"} and result["rows"]["dev"]
    assert result["against_previous"]["score"] > 0.9
    fill_in(tmp_path / "v2" / "review.xlsx", {sheet_of(tmp_path / "v2" / "review.xlsx")[0]["input"]: "{quem: eu"})
    with pytest.raises(InputError, match=r"review.xlsx.*row 2.*is not JSON"):
        api.distill(from_=tmp_path / "v2", out=tmp_path / "v3", **JOB)


def test_what_cannot_be_continued_is_refused(first, tmp_path):
    out = "--out", tmp_path / "v2"
    assert "no distill.json" in refused("distill", "--from", first / "release", *out)
    assert "Choose another --out" in refused("distill", "--from", first, "--out", first)
    log = write_rows(tmp_path / "log.jsonl", [pair(request("hi", tools=[{"name": "greet"}]), "billing")])
    assert "another task" in refused("distill", "--from", first, "--data", log, *out)
    assert "Give --data" in refused("distill", *out)
    (first / "dev.jsonl").unlink()
    assert "dev.jsonl is missing" in refused("distill", "--from", first, *out)


@pytest.mark.parametrize("seed", range(5))
def test_added_rows_never_put_near_copies_on_two_sides(tmp_path, seed):
    old, new = tickets(300, seed), tickets(300, seed + 100)
    copies = [row | {"text": row["text"] + "?"} for row in random.Random(seed).sample(old + new, 200)]
    examples = read_examples(str(write_rows(tmp_path / "rows.jsonl", old + new + copies)))
    before = split_examples(examples[:300])
    after = extend_split(before, examples[300:], [], lambda row: True)
    rows = [(side, row.prompt.text) for side in SIDES for row in getattr(after, side)]
    groups = near_copy_groups([text for _, text in rows])
    assert len({(group, side) for group, (side, _) in zip(groups, rows, strict=True)}) == len(set(groups))
    for side in SIDES:
        assert {(side, row.prompt.text) for row in getattr(before, side)} < {row for row in rows if row[0] == side}
