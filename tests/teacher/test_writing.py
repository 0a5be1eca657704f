"""The teacher writes varied inputs, and only those that it confirms are kept."""

import json
import random
import re
from collections import Counter

import pytest

from alambique.runtime.prediction import Prediction
from alambique.task.example import read_examples
from alambique.teacher.labelling import TeacherOptions, label_rows, open_labeller
from alambique.teacher.writing import write_inputs
from tests.corpora import write_rows
from tests.stand_in_teacher import reply

LABELS = {"sol": "faz calor", "chuva": "", "neve": ""}
REAL = "sol na varanda hoje cedo pela manhã"


def nonsense(rng):
    return " ".join("".join(rng.choices("abcdefghij", k=7)) for _ in range(5))


def writes_labels(text, *_):
    """Write six good inputs, a copy of a real one, and one of another label. An input's label is its first word."""
    if not (wanted := re.search(r'whose label is "(\w+)"', text)):
        return reply(text.split()[0].lower())
    rng, other = random.Random(text), next(label for label in LABELS if label != wanted[1])
    inputs = [f"{label} {nonsense(rng)}" for label in [other, *[wanted[1]] * 6]]
    return reply(json.dumps({"inputs": [REAL.upper() + "!", *inputs]}))


@pytest.fixture
def write(teacher, tmp_path):
    teacher.behave = writes_labels

    def run(count, rows=None, options=None, **more):
        like, out = (
            read_examples(str(write_rows(tmp_path / "real.jsonl", rows or [{"text": REAL}]))),
            tmp_path / "out.jsonl",
        )
        with open_labeller(TeacherOptions(teacher.url, **options or {"labels": LABELS}), [], out) as labeller:
            written = write_inputs(labeller, count, like, **more)
            label_rows(labeller, written.rows, [], out)
            return written

    return run


def test_rows_are_balanced_confirmed_new_and_paid_for_once(teacher, write, tmp_path):
    written = write(60)
    counts = Counter(row.answer for row in written.rows)
    assert counts.total() == 60 and min(counts[label] for label in LABELS) >= 15
    assert all(row.prompt.text.split()[0] == row.answer for row in written.rows)
    assert written.dropped["near-copies"] >= 8 and written.dropped["not confirmed"] >= 8
    writing = [request for request in teacher.requests if request["temperature"]]
    assert all(REAL in request["messages"][0]["content"] for request in writing) and "faz calor" in str(writing)
    assert write(60).rows == written.rows and len(teacher.requests) == written.requests
    read_back = read_examples(str(tmp_path / "out.jsonl"))
    assert [(row.prompt, row.answer, row.origin) for row in read_back] == [
        (row.prompt, row.answer, "written") for row in written.rows
    ]


@pytest.mark.parametrize("limit", ["most_requests", "max_requests"])
def test_a_limit_on_requests_holds_over_reruns(teacher, write, limit):
    more = {"options": {"labels": LABELS, limit: 50}} if limit == "max_requests" else {limit: 50}
    written = write(500, **more)
    assert 20 < len(written.rows) < len(teacher.requests) <= 50
    assert write(500, **more).rows == written.rows and len(teacher.requests) == written.requests


def test_a_teacher_that_cannot_write_is_given_up_on(teacher, write):
    teacher.behave = lambda *_: reply("Não sei.")
    written = write(500)
    assert not written.rows and written.dropped == {"unusable replies": 32} and len(teacher.requests) == 32


def test_a_writer_that_runs_on_is_cut_short_and_not_given_more_room(teacher, write):
    teacher.behave = lambda text, _, request: reply('{"inputs": ["sol sol', "length", (10, request["max_tokens"]))
    assert not write(8).rows
    assert max(request["max_tokens"] for request in teacher.requests) < 600
    assert len(set(teacher.asked())) == len(teacher.requests)


def test_the_second_half_is_aimed_at_the_students_mistakes(teacher, write):
    def never_says_snow(examples):
        return lambda texts: [Prediction(text.split()[0].replace("neve", "sol"), 1.0) for text in texts]

    written = write(160, fit=never_says_snow)
    later = Counter(row.answer for row in written.rows[80:])
    assert later["neve"] > 50 and "gets inputs like these wrong" in "".join(teacher.asked())
    assert write(160, fit=lambda _: 1 / 0).rows == written.rows and len(teacher.requests) == written.requests


def test_json_rows_keep_the_system_turn_and_need_the_same_answer_twice(teacher, write):
    def behave(text, *_):
        if not text.startswith("You write"):
            return reply(json.dumps({"primeira": text.split()[0]}))
        texts = [nonsense(random.Random(f"{text} {number}")) for number in range(4)]
        rows = [{"input": each, "answer": {"primeira": each.split()[n % 2]}} for n, each in enumerate(texts)]
        return reply(json.dumps({"rows": rows}))

    teacher.behave, schema = behave, {"type": "object", "properties": {"primeira": {"type": "string"}}}
    chat = {"messages": [{"role": "system", "content": "Extraia."}, {"role": "user", "content": REAL}]}
    written = write(10, [chat], {"schema": schema})
    assert len(written.rows) == 10 and written.dropped["not confirmed"] >= 5
    for row in written.rows:
        (_, system), (_, text) = row.prompt.turns
        assert system == "Extraia." and json.loads(row.answer) == {"primeira": text.split()[0]}
    assert any('a value for "primeira"' in text for text in teacher.asked())
