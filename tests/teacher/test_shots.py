"""A teacher is shown each row's nearest examples where that measures better than a fixed set."""

import random

import pytest

from alambique import api
from tests.stand_in_teacher import reply
from tests.teacher.outputs import rows_of

RNG = random.Random(0)
LABELS = ["".join(RNG.choices("abcdefghijklmnopqrstuvwxyz", k=12)) for _ in range(25)]


def rows(count, start=0):
    return [
        {"text": f"{LABELS[n % 25]} {random.Random(n).getrandbits(24):06x}", "label": f"L{n % 25}"}
        for n in range(start, start + count)
    ]


def from_examples(text, _, request):
    """Know only the labels that the examples in the request show."""
    shots = request["messages"][1:-1]
    pairs = zip(shots[::2], shots[1::2], strict=True)
    return reply(next((said["content"] for asked, said in pairs if asked["content"][:12] == text[:12]), "L0"))


def knowing(text, *_):
    return reply(f"L{LABELS.index(text[:12])}")


@pytest.mark.parametrize(("behave", "shots"), [(from_examples, 6), (knowing, 16)])
def test_the_nearest_examples_are_kept_only_if_they_help(teacher, tmp_path, behave, shots):
    teacher.behave, new, out = behave, rows(50, 1000), tmp_path / "out.jsonl"
    options = {"data": [{"text": row["text"]} for row in new], "examples": rows(400), "out": out}
    result = api.label(teacher.url, **options)
    assert [row["label"] for row in rows_of(out)] == [row["label"] for row in new]
    assert len(teacher.requests[-1]["messages"]) == 2 + 2 * shots and result["examples"]["score"] == 1
    assert result["requests"] == len(teacher.requests) == 150
    again = api.label(teacher.url, **options)
    assert (again["asked"], again["requests"], again["examples"]) == (0, 150, result["examples"])


def test_no_example_that_the_teacher_may_be_shown_is_a_test_row(teacher, tmp_path):
    teacher.behave, data = from_examples, [*rows(400), *({"text": row["text"]} for row in rows(60, 1000))]
    result = api.distill(data=data, teacher=teacher.url, write=0, minutes=0.2, out=tmp_path / "job")
    shown = {message["content"] for request in teacher.requests for message in request["messages"][1:-1]}
    assert len(shown) > 100 and not shown & {row["text"] for row in rows_of(tmp_path / "job" / "test.jsonl")}
    assert result["teacher"]["score"] == 1
