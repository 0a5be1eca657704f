"""How `distill` spends a teacher's requests: on a fair test, on the rows that teach most, and on writing more."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest

from alambique import api
from alambique.backends import requests
from alambique.distill import run
from alambique.distill.declared import named_rows
from alambique.distill.quick_student import QuickStudent
from alambique.errors import AlambiqueError, InputError
from alambique.students.protocol import Wishes
from alambique.task.example import read_examples
from alambique.task.frame import Frame
from alambique.task.spec import AnswerShape
from tests.commands import alambique, refused, sets
from tests.corpora import write_rows
from tests.distill.test_verdict import QUICK, WORDS, distilled, rows_of
from tests.stand_in_teacher import answered, extracted, failure, reply, sentences, stand_in_teacher

LABELS = {"sun": "it is hot", "rain": "", "snow": ""}
SIDES = ("train", "dev", "test")


def weather(count, seed=0, labels=tuple(LABELS)):
    """Return texts whose first word is their label."""
    rng = random.Random(seed)
    return [" ".join([rng.choice(labels), *rng.choices(WORDS, k=6)]) for _ in range(count)]


def blank(texts):
    return [{"text": text} for text in texts]


def labelled(texts):
    return [{"text": text, "label": text.split()[0]} for text in texts]


def answers_and_writes(text, *_):
    if wanted := re.search(r'whose label is "(\w+)"', text):
        return reply(json.dumps({"inputs": weather(8, text, [wanted[1]])}))
    return reply(text.split()[0].lower())


@pytest.fixture
def teacher(monkeypatch):
    monkeypatch.setattr(requests, "FIRST_WAIT", 0.001)
    monkeypatch.setattr(requests, "LONGEST_WAIT", 0.01)
    with stand_in_teacher() as server:
        server.behave = answers_and_writes
        yield server


class Stopped(Exception):
    pass


@pytest.fixture
def sides(teacher, tmp_path, monkeypatch):
    """Return a function that runs a job as far as its rows, and gives the rows of each file."""

    def stop(*_):
        raise Stopped

    def prepare(rows, **keywords):
        with monkeypatch.context() as patch, pytest.raises(Stopped):
            patch.setattr(run, "_finish", stop)
            distilled(tmp_path, rows, **{"teacher": teacher.url, "labels": LABELS} | keywords)
        return {path.stem: rows_of(path) for path in (tmp_path / "job").glob("*.jsonl")}

    return prepare


def texts(rows):
    return [row["text"] for row in rows]


def origins(rows):
    return Counter(row["answer_origin"] for row in rows)


def test_a_budget_buys_the_rare_rows_for_training_and_a_random_sample_for_the_test(teacher, sides):
    pool = weather(1500, labels=["sun"] * 12 + ["rain"] * 12 + ["snow"])
    found = sides(blank([*pool, *(text.upper() + "!" for text in pool)]), max_requests=300)
    held, paid = (
        texts([*found["dev"], *found["test"]]),
        [row for row in found["train"] if row["answer_origin"] == "teacher"],
    )
    assert len(held) == 80 and len(teacher.requests) == len(found["labelled"]) == len(held) + len(paid) <= 300
    assert sum(row["label"] == "snow" for row in paid) > 0.1 * len(paid)
    assert sum(text.lower().startswith("snow") for text in held) < 0.1 * len(held)
    left = {text.lower().rstrip("!") for text in texts([*found["unanswered"], *found["train"]])}
    assert left >= set(pool) - {text.lower().rstrip("!") for text in held} and len(found["unanswered"]) > 2500
    assert not left & {text.lower().rstrip("!") for text in held}


def test_rows_are_chosen_for_json_too_and_the_student_never_reads_the_system_prompt(teacher, sides):
    teacher.behave = lambda text, *_: reply(extracted(text))
    system = {"role": "system", "content": "Diga quem e onde, em segredo."}
    rows = [{"messages": [system, {"role": "user", "content": text}]} for text in sentences(400)]
    found = sides(rows, labels=None, schema={"type": "object"}, max_requests=120)
    assert 100 < len(teacher.requests) <= 120 and "segredo" in str(teacher.requests[-1])
    assert all(row["completion"] == extracted(row["prompt"]) for side in SIDES for row in found[side])
    assert found["unanswered"] and "segredo" not in str([found[side] for side in (*SIDES, "unanswered")])


def test_a_prompt_labels_and_twenty_inputs_make_a_student(teacher, tmp_path):
    data, out = write_rows(tmp_path / "in.jsonl", blank(real := weather(20))), tmp_path / "job"
    flags = "--teacher", teacher.url, "--system", "Name the weather.", "--labels", "sun,rain,snow", "--out", out
    done = alambique(
        "distill", "--data", data, *flags, *sets(*(f"{k}={json.dumps(v)}" for k, v in QUICK.items())), "--json"
    )
    assert "It stops at 1,000 requests" in done.err and 300 < len(teacher.requests) < 400
    assert (done.json["scored_on"], done.json["student"]["score"], done.json["student"]["n"]) == ("agreement", 1, 8)
    held = texts([*rows_of(out / "dev.jsonl"), *rows_of(out / "test.jsonl")])
    writing = str([request for request in teacher.requests if request["temperature"]])
    assert set(held) < set(real) and {text for text in real if text in writing} == set(real) - set(held)
    assert origins(rows_of(out / "labelled.jsonl")) == {"teacher": 20, "written": 300}
    assert "another --write" in refused("distill", "--data", data, *flags, "--write", 5)

    again = distilled(tmp_path / "again", out / "labelled.jsonl")
    assert again["scored_on"] == "agreement" and set(texts(rows_of(Path(again["out"], "test.jsonl")))) < set(real)


@pytest.mark.parametrize(
    ("count", "dev", "test"), [(0, "written", "written"), (1, "written", "teacher"), (2, "teacher", "teacher")]
)
def test_written_rows_are_held_out_only_when_no_real_row_is_left(sides, tmp_path, count, dev, test):
    found = sides(blank(weather(count)) or None, write=60)
    assert (set(origins(found["dev"])), set(origins(found["test"]))) == ({dev}, {test})
    every = [text for side in SIDES for text in texts(found[side])]
    assert len(set(every)) == len(every) == count + 60 + 4
    state = json.loads((tmp_path / "job" / "distill.json").read_bytes())
    assert state["rows"]["scored_on"] == ("agreement" if count else "written")


def test_enough_rows_or_write_0_mean_no_writing(teacher, sides, tmp_path):
    with pytest.raises(InputError, match="at least 20 different rows"):
        distilled(tmp_path, blank(weather(5)), teacher=teacher.url, labels=LABELS, write=0)
    with pytest.raises(InputError, match="--max-requests is 10"):
        distilled(tmp_path, blank(weather(500)), teacher=teacher.url, labels=LABELS, max_requests=10)
    assert not teacher.requests
    sides(blank(weather(100)))
    assert len(teacher.requests) == 100


def test_if_the_teacher_cannot_write_the_real_rows_train_or_are_too_few(teacher, sides, tmp_path):
    teacher.behave = lambda *_: reply("sun")
    with pytest.raises(AlambiqueError, match="too few rows have an answer"):
        distilled(tmp_path / "six", blank(weather(6)), teacher=teacher.url, labels=LABELS)
    found = sides(blank(weather(50)))
    assert [origins(found[side])["teacher"] for side in SIDES] == [30, 10, 10]


@pytest.mark.parametrize("stop_at", [30, 150, 280])
def test_a_rerun_asks_nothing_twice_and_keeps_to_the_limit(teacher, sides, tmp_path, stop_at):
    rows, flags = [*labelled(weather(90, 1)), *blank(weather(600))], {"max_requests": 300, "write": 40}
    teacher.behave = lambda text, *_: (
        failure(402, "no balance") if len(teacher.requests) == stop_at else answers_and_writes(text)
    )
    try:
        sides(rows, **flags, concurrency=1)
    except AlambiqueError:
        assert len(teacher.requests) == stop_at
    else:
        assert len(teacher.requests) < stop_at
    found, asked = sides(rows, **flags), teacher.asked()
    del asked[stop_at - 1 : stop_at]
    assert len(set(asked)) == len(asked) and len(teacher.requests) <= 300
    assert origins(found["test"]) == {"given": (90 - 16) // 2} and origins(found["labelled"])["written"] == 40


def test_a_server_s_failure_on_a_test_row_is_not_the_teacher_s_mistake(teacher, tmp_path):
    valid = weather(40, 2)
    teacher.behave = lambda text, *_: (
        failure(403, "flagged")
        if text in valid[:5]
        else reply("hail")
        if text in valid[5:12]
        else answers_and_writes(text)
    )
    result = distilled(tmp_path, blank(weather(150)), valid=labelled(valid), teacher=teacher.url, labels=LABELS)
    assert (result["teacher"]["score"], result["teacher"]["n"], result["student"]["n"]) == (28 / 35, 35, 40)
    assert result["against_teacher"]["difference"] == pytest.approx(7 / 35)


def test_a_large_test_takes_a_fifth_of_the_budget(teacher, tmp_path):
    flags = {"valid": labelled(weather(400, 2)), "teacher": teacher.url, "labels": LABELS, "max_requests": 150}
    result = distilled(tmp_path, blank(weather(400)), **flags)
    assert (result["teacher"]["score"], result["teacher"]["n"], result["student"]["n"]) == (1, 30, 400)
    assert len(teacher.requests) <= 150


def test_without_a_teacher_labels_decide_the_kind_and_teach_one_that_no_row_has(tmp_path):
    names = [f"{word}_{n}" for n, word in enumerate(WORDS[:40])]  # Each is too rare to be taken for a label.
    rows = [{"prompt": text, "completion": name.upper()} for text, name in zip(weather(40), names, strict=True)]
    result = distilled(tmp_path, rows, labels=dict.fromkeys(names, "") | {"LostCard": "the wallet was stolen"})
    student = api.load(result["release"])
    assert result["kind"] == "label" and {row["label"] for row in rows_of(tmp_path / "job" / "test.jsonl")} < set(names)
    assert [each.value for each in student.predict(["lost my card", "my wallet got stolen"])] == ["LostCard"] * 2


def test_the_declared_schema_is_the_release_s(tmp_path):
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in ("quem", "onde", "quando")}}
    result = distilled(tmp_path, answered(sentences(60)), schema=schema)
    assert json.loads(Path(result["release"], "schema.json").read_bytes()) == schema
    for before, version in ("job", "2"), ("2/job", "3"):
        later = distilled(tmp_path / version, answered(sentences(70)), from_=tmp_path / before)
        assert json.loads(Path(later["release"], "schema.json").read_bytes()) == schema


def test_a_next_version_keeps_its_test_and_chooses_among_the_rows_that_were_left(teacher, sides, tmp_path):
    first = distilled(tmp_path / "1", blank(weather(900)), teacher=teacher.url, labels=LABELS, max_requests=150)
    paid, found = len(teacher.requests), sides(None, from_=first["out"], max_requests=100)
    assert len(set(teacher.asked())) == len(teacher.requests) and paid + 50 < len(teacher.requests) <= paid + 100
    assert set(texts(found["test"])) > set(texts(rows_of(Path(first["out"], "test.jsonl"))))
    assert all(row["label"] == row["text"].split()[0] for row in found["dev"] + found["test"])
    assert len({text for side in (*SIDES, "unanswered") for text in texts(found[side])}) == 900 + 4


TOOLS = [{"name": "forecast", "parameters": {"type": "object", "properties": {"day": {"type": "string"}}}}]
CALL = {"name": "forecast", "arguments": {"day": "today"}}


@pytest.mark.parametrize(
    ("shape", "good", "bad", "cause"),
    [
        ({"labels": LABELS}, "Sun", "hail", "not among --labels"),
        ({"labels": LABELS}, ["sun", "Rain"], ["sun", "hail"], "not among --labels"),
        ({"schema": {"type": "object", "required": ["a"]}}, {"a": 1}, {"b": 1}, "not valid for --schema"),
        ({"tools": TOOLS}, CALL, CALL | {"name": "other"}, "no valid call of --tools"),
    ],
)
def test_a_user_s_answer_of_another_shape_is_refused_and_a_teacher_s_left_out(sides, tmp_path, shape, good, bad, cause):
    first, *rows = [{"prompt": text, "completion": good} for text in weather(60)]
    with pytest.raises(InputError, match=f"line 1.*{cause}"):
        distilled(tmp_path, [first | {"completion": bad}, *rows], **shape)
    found = sides(
        [first | {"completion": bad, "answer_origin": "teacher"}, *rows], teacher=None, **{"labels": None} | shape
    )
    assert first["prompt"] not in str(found) and origins(found["test"]) == {"given": 11}
    assert not re.search("Sun|Rain", str(found))


def test_names_are_read_as_words_and_codes_are_not():
    rows = named_rows(AnswerShape.declared({"card_arrival": "", "PlayMusic": "", "7": "", "B": "quer cancelar"}))
    assert [(row.prompt.text, row.answer) for row in rows] == [
        ("card arrival", "card_arrival"), ("play music", "PlayMusic"), ("quer cancelar", "B")
    ]  # fmt: skip


def test_the_quick_student_of_labels_knows_words_that_no_row_has(minilm, tmp_path):
    known = {"the dog is barking at the cat": "animal", "I would like to eat some pizza": "food"}
    rows = read_examples(str(write_rows(tmp_path / "r.jsonl", [{"text": t, "label": n} for t, n in known.items()])))
    puppy, pasta, neither = QuickStudent(Frame(), Wishes(1)).fit(rows)(["puppies howling", "pasta", "tax return"])
    assert (puppy.value, pasta.value) == ("animal", "food")
    assert neither.confidence < min(puppy.confidence, pasta.confidence)
