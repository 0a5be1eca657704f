"""A plan rebuilds the user's own answers from right tags and labels, and reads values in other spellings."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alambique.fields.locating import Text
from alambique.fields.losses import Wanted
from alambique.fields.planning import learn_plan
from alambique.fields.targets import Aligner, with_guide
from alambique.runtime.decoding import Calibration, Decoder
from alambique.runtime.spelling import Spelling
from alambique.runtime.words import split_windows, split_words
from tests.orders import CITIES, GOODS, orders, trips


def rebuilt(train, test=None, kind="json", offsets=()):
    rows = [(Text(text), answer) for text, answer in train]
    aligner = Aligner(plan := learn_plan(rows, kind))
    plan = with_guide(plan, [aligner.target(*row) for row in rows])
    decoder, found = Decoder(plan, np.zeros((plan.tag_count,) * 2), Calibration()), []
    for written, answer in test or train:
        wanted = Wanted.of(plan, aligner.target(text := Text(written), answer, offsets), plan.head_slices)
        found.append(
            decoder.decode(
                written, text.words, 20.0 * wanted.tag_chances(plan.tag_count), np.where(wanted.labels, 9.0, -9)
            )
        )
    return found


def pairs(rows):
    return [(row["prompt"], json.loads(row["completion"])) for row in rows]


def calls(number, name):
    buy, cancel = {"name": "buy", "arguments": {"item": name}}, {"name": "cancel", "arguments": {"id": number}}
    return [
        (f"buy {name}", buy),
        (f"cancel {number}", cancel),
        (f"hello {name}", []),
        (f"buy {name}, cancel {number}", [buy, cancel]),
    ][number % 4]


SHAPES = {
    "pairs": lambda n, w: (
        f"{n} de {w}",
        {"slots": [{"name": "count", "value": str(n)}, {"name": "item", "value": w}]},
    ),
    "lists": lambda n, w: (f"{w}, {n} {w}", {"items": [w, w], "people": []}),
    "absent and null": lambda n, w: (f"{w} {n}", {"a": w if n % 2 else None} | ({"b": {"n": n}} if n % 3 else {})),
    "upper case": lambda n, w: (f"quero {w}", {"item": w.upper(), "kind": [True, 1, "1"][n % 3]}),
    "digits": lambda n, w: (f"CPF {n:03}.456.789-0{n % 10}", {"cpf": f"{n:03}4567890{n % 10}"}),
    "prices": lambda n, w: (f"{w}: R$ 1.{n:03},50", {"total": 1000.5 + n}),
    "labels in a list": lambda n, w: (w, {"tags": ["a", "b"][: n % 3], "item": w}),
    "tool calls": calls,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_right_tags_and_labels_give_back_the_answer_with_new_values(shape):
    train, test = (
        [SHAPES[shape](n, names[n % len(names)]) for n in numbers]
        for numbers, names in ((range(100), GOODS[:19]), (range(500, 512), GOODS[20:]))
    )
    assert [json.dumps(each.value) for each in rebuilt(train, test)] == [json.dumps(answer) for _, answer in test]


@pytest.mark.parametrize("rows", [orders, trips])
def test_records_dates_and_unspaced_text_are_rebuilt(rows):
    test = pairs(rows(40, unseen=True))
    assert [each.value for each in rebuilt(pairs(rows(300)), test)] == [answer for _, answer in test]


def test_a_value_that_is_spelt_in_full_is_a_label_beside_the_spans():
    train = [(f"to {city}", {"city": city}) for city in CITIES] * 3 + [("to NYC", {"city": "New York"})] * 9
    test = [("to NYC", {"city": "New York"}), ("to Recife", {"city": "Recife"})]
    assert [each.value for each in rebuilt(train, test)] == [answer for _, answer in test]


def test_an_answer_that_copies_its_input_is_learned_as_edits():
    rows = [
        (f"Who uh no, what made the {w}, I mean, the {n} pots?", f"What made the {n} pots?")
        for n, w in enumerate(GOODS)
    ]
    assert [each.value for each in rebuilt(rows, kind="text")] == [answer for _, answer in rows]


def test_a_value_that_one_row_has_is_not_stored():
    rows = [(Text(f"pedido de {name}"), {"senha": f"x{n}y", "tipo": "ab"[n % 2]}) for n, name in enumerate(GOODS)]
    assert [head.values for head in learn_plan(rows, "json").heads] == [['""'], ['"a"', '"b"']]


def test_given_offsets_say_which_of_two_mentions_is_meant():
    train = [(f"ver {name}", {"LOC": [name]}) for name in GOODS]
    (found,) = rebuilt(train, [("Santos foi a Santos", {"LOC": ["Santos"]})], offsets=[("LOC", 13, 19)])
    assert [(span.field, span.start, span.end) for span in found.spans] == [("LOC", 13, 19)]


@pytest.mark.parametrize(
    ("spelling", "span", "value"),
    [
        (Spelling("number", "en", "int"), "twenty-two", 22),
        (Spelling("number", "pt", "int"), "vinte e duas", 22),
        (Spelling("number", "pt", "float"), "1.234,5", 1234.5),
        (Spelling("number", "en", "float"), "1,234.5", 1234.5),
        (Spelling("number", "en", "int"), "1.5", None),
        (Spelling("date", "pt", "%Y-%m-%d", 2026), "1º de maio", "2026-05-01"),
        (Spelling("date", "pt", "%Y-%m-%d", 2026), "cinco de março de 2024", "2024-03-05"),
        (Spelling("date", "pt", "%Y-%m-%d", 2026), "05/03/2024", "2024-03-05"),
        (Spelling("date", "en", "%Y-%m-%d", 2026), "05/03/2024", "2024-05-03"),
        (Spelling("date", "en", "%Y-%m-%d", 2026), "March", None),
        (Spelling("date", "pt", "%H:%M"), "14h30", "14:30"),
        (Spelling("date", "en", "%H:%M"), "1:30 pm", "13:30"),
    ],
)
def test_spans_are_read_in_english_and_portuguese(spelling, span, value):
    assert spelling.read(span) == value


@given(st.text("ab .\nÉ中", max_size=200), st.integers(1, 20))
def test_windows_hold_every_word_once_and_none_is_too_long(text, size):
    words = split_words(text)
    windows = split_windows(text, words, size)
    assert [at for first, stop in windows for at in range(first, stop)] == list(range(len(words)))
    assert all(0 < stop - first <= size for first, stop in windows)
    assert "".join(text[a:b] for a, b in words) == "".join(text.split())
