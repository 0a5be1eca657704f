"""Which spellings are one label, and which label a reply names."""

import random

import pytest

from alambique.data.rows.labels import join_spellings, match_label, respellings

LABELS = ["c#", "C++", "C", "o+", "O-", "-1", "1", "1.5", "15", "Cobrança", "card_lost", "US", "us", "a: b", "007"]


@pytest.mark.parametrize(
    ("said", "label"),
    [
        *((label, label) for label in LABELS),
        *[("C#", "c#"), ("c++.", "C++"), ("O+", "o+"), ("o-", "O-"), ("`-1`", "-1"), ("1.0", "1"), ("1.5.", "1.5")],
        *[('"COBRANCA".', "Cobrança"), ("**Label:** Card lost", "card_lost"), ("US.", "US"), ("A: B", "a: b")],
        *[("Us", None), ("O", None), ("-15", None), ("C+", None), ("not card_lost", None), ("", None), ("0.15", None)],
    ],
)
def test_a_reply_names_one_label_or_none(said, label):
    assert match_label(said, LABELS) == label


def texts(topic, count, seed):
    draw = random.Random(seed)
    return [" ".join([topic, *(f"w{draw.randrange(60)}" for _ in range(6))]) for _ in range(count)]


def test_paddings_in_regular_use_are_different_labels_and_a_stray_one_is_not():
    assert join_spellings(["01", "001", "1", "1"] * 5 + ["1.0"], "a") == {"1.0": "1"}
    assert join_spellings(["01"] * 30 + ["1"], "a") == {"1": "01"}
    assert respellings(["1.0", "0001"], ["01", "1"]) == {"1.0": "1"}


@pytest.mark.parametrize("seed", range(10))
def test_short_labels_that_differ_in_case_are_joined_unless_their_inputs_differ(seed):
    labels = ["US"] * 30 + ["us"] * 20
    assert join_spellings(labels, "a", texts("country", 30, seed) + texts("pronoun", 20, -seed - 1)) == {}
    assert join_spellings(labels, "a", texts("country", 50, seed)) == {"us": "US"}


def test_labels_that_a_model_tells_apart_are_not_joined_in_its_test_file():
    assert join_spellings(["US", "US", "us"], "a", known=["US", "us"]) == {}
