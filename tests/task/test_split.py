"""Near-copies stay on one side of the split, and a row keeps its side."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alambique.errors import InputError
from alambique.task.example import Example
from alambique.task.prompts import Prompt
from alambique.task.split import near_copy_groups, split_examples

RNG = random.Random(0)
WORDS = ["".join(RNG.choices("abcdeéfgmnoprstu", k=6)) for _ in range(3000)]
TEXTS = [" ".join(RNG.choices(WORDS, k=RNG.choice([3, 8, 60]))) for _ in range(600)]
RETYPINGS = [
    str.upper,
    "{}?".format,
    " {} !".format,
    lambda text: text.replace("é", "e"),
    lambda text: text.replace(" ", ", "),
]


def examples(texts, origin="given"):
    return [Example(None, Prompt((("user", text),), bare=True), "a", "label", origin) for text in texts]


def texts_of(rows):
    return {row.prompt.text for row in rows}


@given(
    st.integers(0, 599),
    st.sampled_from(RETYPINGS),
    st.sampled_from(["", "Classifique esta mensagem do cliente com cuidado, por favor: " * 3]),
)
def test_a_retyped_text_joins_its_original_and_nothing_else(index, retype, template):
    groups = near_copy_groups([template + text for text in (*TEXTS, retype(TEXTS[index]))])
    assert groups[-1] == groups[index] and len(set(groups)) == len(TEXTS)


def test_a_long_text_with_one_word_changed_is_a_near_copy():
    long = [text for text in TEXTS if len(text) > 300]
    groups = near_copy_groups([*long, *(f"{text[:-6]} outra" for text in long)])
    assert groups[: len(long)] == groups[len(long) :]


def test_no_copy_of_a_held_out_row_is_trained_on():
    split = split_examples(examples([text + sign for text in TEXTS for sign in ("", ".", "?")]))
    train, dev, test = ({text.rstrip(".?") for text in texts_of(side)} for side in (split.train, split.dev, split.test))
    assert (
        (len(train), len(dev), len(test)) == (498, 42, 60) and len(train | dev | test) == 600 and len(split.test) == 60
    )


def test_rows_keep_their_side_when_a_few_are_added_or_the_order_changes():
    before, after = split_examples(examples(TEXTS[:590])), split_examples(examples(TEXTS[::-1]))
    assert len(texts_of(before.test) - texts_of(after.test)) <= 2 and not texts_of(before.dev) & texts_of(after.test)


def test_a_large_given_test_takes_nothing_from_the_training_rows():
    split = split_examples(examples(TEXTS[:100]), examples(TEXTS[100:]))
    assert (len(split.train), len(split.dev), len(split.test)) == (80, 20, 500)


def test_written_rows_are_never_held_out_while_real_ones_exist():
    split = split_examples(examples(TEXTS[:30]) + examples(TEXTS[30:], "written"))
    assert {row.origin for row in (*split.dev, *split.test)} == {"given"}


def test_rows_that_are_all_copies_are_refused():
    with pytest.raises(InputError, match="near-copies of only 1 inputs"):
        split_examples(examples([TEXTS[0] + "!" * n for n in range(30)]))
