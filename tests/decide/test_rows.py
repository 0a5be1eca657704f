"""Users' files of decisions."""

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alambique.decide.fields import to_row
from alambique.decide.rows import joined, labels_of, read_decisions, with_options
from alambique.errors import InputError
from tests.corpora import write_rows

ASKED = {"state": "s", "options": ["no", "yes"]}


def read(path):
    return read_decisions(str(path))


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"label": "yes"}, {"yes": 1}),
        ({"Label": 1}, {"yes": 1}),
        ({"options": ["1", "0"], "label": 0}, {"1": 1}),
        ({"options": ["1", "0"], "label": "0"}, {"0": 1}),
        ({"options": [5, 0], "label": 0}, {"0": 1}),
        ({"options": ["true", "false"], "label": False}, {"false": 1}),
        ({"options": "no | yes", "votes": "1|3"}, {"no": 0.25, "yes": 0.75}),
        ({"label": [1, 3]}, {"no": 0.25, "yes": 0.75}),
        ({"distribution": {"yes": 2}}, {"yes": 1}),
        ({"probabilities": [0.5, 0.5]}, {"no": 0.5, "yes": 0.5}),
        ({"label": "no", "probabilities": [0.1, 0.9]}, {"no": 1}),
    ],
)
def test_an_answer_is_a_label_a_place_or_a_distribution(row, wanted):
    assert to_row(ASKED | row, "").wanted == wanted


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"label": "maybe"}, "none of the options"),
        ({"label": 2}, "counted from 0"),
        ({"label": -1}, "none of the options"),
        ({"options": ["a", "a "]}, "there twice"),
        ({"options": ["a"]}, "2 to 10,000 options"),
        ({"options": ["a", None]}, "must be text"),
        ({"state": " "}, "no text"),
        ({"votes": [1, None]}, "must hold numbers"),
        ({"votes": [1]}, "a number for each"),
        ({"votes": [0, 0]}, "not all zero"),
        ({"votes": [-1, 2]}, "below zero"),
        ({"votes": [float("nan"), 2]}, "must hold numbers"),
        ({"votes": {"sim": 1}}, "'sim', which is none"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(tmp_path, row, words):
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{words}"):
        read(write_rows(tmp_path / "a.jsonl", [ASKED, ASKED | row]))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "a", "b", "a|b", "0", "[", "[1]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
)


OPTIONAL = dict.fromkeys(("question", "options", "label", "votes", "probabilities"), VALUES)


@given(st.fixed_dictionaries({"state": VALUES}, optional=OPTIONAL))
def test_any_row_is_either_refused_in_words_or_sound(raw):
    try:
        row = to_row(raw, "")
    except ValueError as error:  # Python's own errors, as from int() or json, end in no full stop.
        assert type(error) is ValueError and str(error).endswith("."), error
    else:
        assert not row.wanted or sum(row.wanted.values()) == pytest.approx(1)
        assert not row.options or set(row.wanted) <= set(row.options)


@given(st.lists(st.integers(0, 9), min_size=2, max_size=4).filter(any), st.booleans())
def test_sound_votes_are_never_refused(votes, by_name):
    options = [f"option {place}" for place in range(len(votes))]
    given_votes = dict(zip(options, votes, strict=True))
    row = to_row({"state": "s", "options": options, "votes": given_votes if by_name else votes}, "")
    assert row.wanted == pytest.approx({option: n / sum(votes) for option, n in given_votes.items() if n})


def test_blank_labels_are_a_class_or_are_left_out_as_the_recipe_says(tmp_path):
    path = str(write_rows(tmp_path / "a.jsonl", [{"text": "t", "label": label} for label in ("", "", "a", None)]))
    found = [read_decisions(path, scored=True, blank=blank) for blank in ("auto", "none", "unanswered")]
    assert [[[*row.wanted] for row in rows] for rows in found] == [
        [["none"], ["none"], ["a"], []], [["none"], ["none"], ["a"], ["none"]], [["a"]]
    ]  # fmt: skip


def test_the_labels_of_a_spreadsheet_become_its_options(tmp_path):
    (tmp_path / "a.csv").write_bytes("Texto;Rótulo\r\nolá;saudação\r\n;\r\ntchau;despedida\r\n".encode("cp1252"))
    rows = read(tmp_path / "a.csv")
    filled = with_options(rows, labels_of(rows))
    assert [(row.state, row.right) for row in filled] == [("olá", ["saudação"]), ("tchau", ["despedida"])]
    assert filled[0].options == ("despedida", "saudação")
    with pytest.raises(InputError, match="every label is 'saudação'"):
        with_options(rows[:1], labels_of(rows[:1]))


def test_parquet_holds_lists_and_json_states(tmp_path):
    table = pyarrow.Table.from_pylist([{"state": {"total": 3}, "options": ["a", "b"], "label": 1}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    (row,) = read(tmp_path / "a.parquet")
    assert (row.state, row.right) == ('{"total": 3}', ["b"])


def test_a_sample_of_a_task_is_offered_all_its_labels_and_another_task_only_its_own():
    assert joined(("a", "b"), ("a", "b", "c")) == ("a", "b", "c")
    assert joined(("other", "x", "y"), ("a", "b", "other")) == ("other", "x", "y")
