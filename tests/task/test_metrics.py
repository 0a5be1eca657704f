"""Metrics against scikit-learn and sacrebleu, and the threshold against fresh rows."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu import sentence_chrf
from scipy.stats import binomtest
from sklearn.metrics import f1_score, recall_score
from sklearn.preprocessing import MultiLabelBinarizer

from alambique.task.metrics import Grades, field_scores, grade, metric_for
from alambique.task.threshold import choose_threshold, coverage_at, lower_bound, rows_needed

LISTS = st.lists(st.sampled_from("abcd"), unique=True)


@given(st.lists(st.tuples(LISTS, LISTS), min_size=1, max_size=20))
def test_f1_over_values_is_scikit_learn_s_micro_average(rows):
    got, wanted = zip(*rows, strict=True)
    binary = MultiLabelBinarizer(classes=list("abcd")).fit([])
    expected = f1_score(binary.transform(wanted), binary.transform(got), average="micro", zero_division=0)
    for kind, spell in (("labels", json.dumps), ("json", lambda each: json.dumps({"x": each}))):
        assert grade(kind, list(map(spell, got)), list(map(spell, wanted)), "f1").mean == pytest.approx(expected)


def test_each_label_s_recall_is_scikit_learn_s():
    got, wanted = list("aabacbca"), list("aaabbccc")
    found = {each.name: each.recall for each in field_scores("label", got, wanted)}
    assert [found[label] for label in "abc"] == pytest.approx(recall_score(wanted, got, average=None))


def test_prose_is_graded_by_sacrebleu_s_chrf():
    grades = grade("text", ["O pedido saiu ontem.", None], ["O seu pedido saiu hoje.", "Bom dia."], "chrf")
    assert grades.right.tolist() == [
        pytest.approx(sentence_chrf("O pedido saiu ontem.", ["O seu pedido saiu hoje."]).score / 100),
        0,
    ]


def test_a_record_s_values_count_only_in_that_record():
    wanted, swapped = (json.dumps([{"n": a, "item": "mesa"}, {"n": b, "item": "rede"}]) for a, b in ((1, 2), (2, 1)))
    assert grade("json", [swapped], [wanted]).mean == 0.5


@pytest.mark.parametrize(
    ("kind", "answers", "metric"),
    [
        ("label", ["a", "b"], "accuracy"),
        ("label", ["a", ""], "f1"),
        ("text", [f"product_category_{n:04}" for n in range(9)], "accuracy"),
        ("text", ["5 de março de 2026", "Rio de Janeiro", "2026-03-05"], "accuracy"),
        ("text", ["O seu pedido saiu hoje de manhã."], "chrf"),
        ("json", ['{"id": 1, "priority": "low"}'], "accuracy"),
        ("json", ['{"artists": ["Gal"]}'], "f1"),
        ("json", ['{"name": null}', '{"name": "Gal"}'], "f1"),
    ],
)
def test_the_metric_suits_the_answers(kind, answers, metric):
    assert metric_for(kind, answers) == metric


def test_a_perfect_f1_on_few_rows_still_has_an_interval():
    answers = ['["a"]'] * 12 + ["[]"] * 50
    low = binomtest(12, 12).proportion_ci(method="wilson").low
    assert grade("labels", answers, answers).score().interval == pytest.approx([low, 1])


def graded(right, sizes=None):
    right = np.array(right, float)
    return Grades("accuracy", right, np.ones(len(right)) if sizes is None else np.array(sizes), right)


@given(st.integers(1, 300), st.floats(0, 1))
def test_the_bound_is_scipy_s_exact_one(rows, share):
    right = round(share * rows)
    wanted = binomtest(right, rows, alternative="greater").proportion_ci(0.95).low
    assert lower_bound(np.array(right), np.array(rows)) == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize("rows", [40, 300, 1000])
def test_the_promise_holds_on_fresh_rows(rows):
    rng, broken, made = np.random.default_rng(0), 0, 0
    fresh = rng.beta(4, 0.5, 100_000)
    for _ in range(200):
        confidences = rng.beta(4, 0.5, rows)
        if (threshold := choose_threshold(graded(rng.random(rows) < confidences), confidences, 0.95)) is not None:
            made, broken = made + 1, broken + (fresh[fresh >= threshold].mean() < 0.95)
    assert broken <= 20 and (made > 150 if rows > rows_needed(0.95) else made == 0)


def test_empty_answers_do_not_carry_the_threshold():
    right, sizes = [1] * 900 + [1, 0] * 50, [0] * 900 + [2] * 100
    confidences = np.linspace(1, 0.5, 1000)
    assert choose_threshold(graded(right, sizes), confidences, 0.9) is None
    assert coverage_at(0.5, graded(right, sizes), confidences, 0.9).accuracy == 0.5
