"""The teacher is asked about the rows that a student is unsure of, and a rerun pays for none again."""

import random

import pytest

from alambique.runtime.prediction import Prediction
from alambique.task.example import read_examples
from alambique.teacher.choosing import choose_rows, spread
from alambique.teacher.labelling import TeacherOptions, label_rows, open_labeller
from tests.corpora import write_rows
from tests.stand_in_teacher import reply

RNG = random.Random(0)
WORDS = ["".join(RNG.choices("abcdefghij", k=7)) for _ in range(2000)]
TRUTH = {" ".join([*RNG.sample(WORDS, 5), "difícil" if n % 4 == 0 else "fácil"]): RNG.choice("ab") for n in range(640)}


def unsure_of_hard_rows(examples):
    return lambda texts: [Prediction("a", 0.1 if "difícil" in text else 0.9) for text in texts]


@pytest.fixture
def choose(teacher, tmp_path):
    teacher.behave = lambda text, *_: reply(TRUTH[text])
    texts = [*list(TRUTH)[:600], *(text.upper() for text in list(TRUTH)[:50])]
    pool = read_examples(str(write_rows(tmp_path / "pool.jsonl", [{"text": text} for text in texts])))

    def run(fit, most, **more):
        options, out = TeacherOptions(teacher.url, labels={"a": "", "b": ""}, max_requests=most), tmp_path / "o.jsonl"
        with open_labeller(options, [], out) as labeller:
            label_rows(labeller, [], [], out)  # One run may write the output more than once.
            choice = choose_rows(labeller, pool, fit, **more)
            return choice, label_rows(labeller, choice.rows, [], out)[0]

    return run


def test_after_a_spread_the_unsure_rows_are_asked_about_once(teacher, choose):
    choice, answered = choose(unsure_of_hard_rows, 70, reserve=6)
    assert len(teacher.requests) == len(set(teacher.asked())) == 64
    assert all("difícil" in text for text in teacher.asked()[16:]) and "fácil" in " ".join(teacher.asked()[:16])
    assert {row.prompt.text: (row.answer, row.origin) for row in answered} == {
        text: (TRUTH[text], "teacher") for text in teacher.asked()
    }
    assert choose(None, 70, reserve=6)[0] == choice and len(teacher.requests) == 64
    choose(unsure_of_hard_rows, 90)
    assert len(teacher.requests) == len(set(teacher.asked())) == 90


@pytest.mark.parametrize("learns", [False, True])
def test_it_stops_early_only_if_dev_stops_rising(teacher, choose, tmp_path, learns):
    rows = [{"text": text, "label": "a"} for text in list(TRUTH)[600:]]
    dev = read_examples(str(write_rows(tmp_path / "dev.jsonl", rows)))

    def fit(examples):
        right = len(examples) // 16 if learns else 5
        return lambda texts: [Prediction("a" if place < right else "b", 0.5) for place in range(len(texts))]

    choice, _ = choose(fit, 160, dev=dev)
    assert (choice.stopped_early, len(teacher.requests)) == ((False, 160) if learns else (True, 96))
    assert choice.curve[0] == (16, (1 if learns else 5) / 40) and choose(None, 160, dev=dev)[0] == choice


def test_a_spread_reaches_every_topic():
    topics = ["quero cancelar o pedido", "where is my parcel", "mot de passe oublié"]
    texts = [
        f"{topic} {number % 3}" for topic, count in zip(topics, (90, 6, 4), strict=True) for number in range(count)
    ]
    assert {texts[place].rpartition(" ")[0] for place in spread(texts, 5)} == set(topics)
