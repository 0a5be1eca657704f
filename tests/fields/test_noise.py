"""Wrong answers that a field student leaves out, or that neighbours outvote."""

import json
import random

import numpy as np

from alambique.fields.batches import Frozen, Item
from alambique.fields.dataset import prepare
from alambique.fields.losses import Wanted
from alambique.fields.neighbours import with_neighbours_votes
from alambique.task.example import read_examples
from alambique.task.grounding import ungrounded
from tests.corpora import write_rows


def booking(number, said=None):
    answer = {"guest": f"Guest{number}x", "hotel": f"Hotel{number}x", "city": "New York" if said else f"City{number}x"}
    prompt = f"Put {answer['guest']} in {answer['hotel']} of {said or answer['city']}"
    return {"prompt": prompt, "completion": json.dumps(answer)}


def examples_of(tmp_path, rows):
    return read_examples(str(write_rows(tmp_path / "rows.jsonl", rows)))


def test_the_answers_of_other_rows_are_left_out_and_change_no_field_s_kind(tmp_path):
    rows, wrong = list(map(booking, range(200))), random.Random(0).sample(range(200), 20)
    noisy = [row | {"completion": rows[0]["completion"]} if n in wrong else row for n, row in enumerate(rows)]
    examples = examples_of(tmp_path, noisy)
    assert np.flatnonzero(ungrounded(examples)).tolist() == sorted(set(wrong) - {0})
    dataset = prepare(examples, examples[:5])
    assert not dataset.plan.heads and len(dataset.train) == 200 - dataset.ungrounded == 200 - len(set(wrong) - {0})
    assert prepare(examples, examples[:5], keeps_all=True).plan.heads


def test_a_value_that_is_sometimes_spelt_in_another_way_costs_no_row(tmp_path):
    rows = [booking(n, "NYC" if n % 10 == 0 else None) for n in range(200)]
    rows += [{"prompt": f"Fly {n} to NYC", "completion": '{"city": "New York"}'} for n in range(10)]
    assert not any(ungrounded(examples_of(tmp_path, rows)))


def test_neighbours_correct_a_teacher_s_guess_and_never_a_given_answer():
    rng, truth = np.random.default_rng(0), np.arange(90) % 3
    guessed = np.where(np.arange(90) % 10 == 0, (truth + 1) % 3, truth)
    sentences = (np.eye(3, 8)[truth] + 0.1 * rng.normal(size=(90, 8))).astype("f")
    labels = (0.2 + 0.4 * np.eye(3)[guessed]).astype("e")
    items = [
        Item(np.zeros(1), Frozen(np.zeros(1), s), Wanted(np.zeros(1), w))
        for s, w in zip(sentences, labels, strict=True)
    ]
    voted = [item.wanted.labels for item in with_neighbours_votes(items, [False] + [True] * 89)]
    assert np.array_equal(voted[0], labels[0]) and np.array_equal(np.argmax(voted[1:], 1), truth[1:])
    assert np.allclose(np.sum(voted, 1), 1, atol=0.01)
