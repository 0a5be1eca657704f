"""Rows as a task's examples: blanks, several labels, origins, spans and limits."""

import csv
import json
import unicodedata

import pytest

from alambique.config.exams import ExamSpec
from alambique.data.rows import source
from alambique.errors import InputError
from alambique.evals.tasks.answer_rows import read_items
from alambique.task import example
from alambique.task.example import read_examples, read_rows_by_flag
from tests.corpora import write_rows


def rows_of(answers, column="completion"):
    return [{"prompt": f"request {n}", column: answer} for n, answer in enumerate(answers)]


@pytest.fixture
def read(tmp_path):
    def read(rows, columns=None, name="a.jsonl", **options):
        if name.endswith(".csv"):
            with (tmp_path / name).open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
        else:
            write_rows(tmp_path / name, rows)
        return read_rows_by_flag({"--data": [str(tmp_path / name)]}, columns, **options)["--data"]

    return read


def answers(examples):
    return [each.answer for each in examples]


@pytest.mark.parametrize("columns", [None, {"label": "label"}])
def test_false_is_a_label_unless_the_row_has_another_answer(read, columns):
    assert answers(read(rows_of([True, False], "label"), columns)) == ["true", "false"]
    assert answers(read(rows_of([1, 0], "label"), columns)) == ["1", "0"]
    assert answers(read([{"messages": [{"role": "user", "content": "a"}], "label": False}], columns)) == ["false"]
    assert answers(read([{"prompt": "a", "completion": "bad", "label": False}], columns)) == [None]


@pytest.mark.parametrize("column", ["completion", "label", "resposta"])
def test_empty_strings_among_short_answers_mean_none_and_a_null_is_unanswered(read, caplog, column):
    given = ["", "music", "", None, "weather"]
    assert answers(read(rows_of(given, column))) == given and "data.blank=unanswered" in caplog.text
    assert answers(read(rows_of(given, column), blank="unanswered")) == [None, "music", None, None, "weather"]
    assert answers(read(rows_of(given, column), blank="none")) == ["", "music", "", "", "weather"]


@pytest.mark.parametrize(
    ("given", "name"),
    [(["a", "b", "", ""], "a.jsonl"), (["", "long " * 30, "", "text " * 30], "a.jsonl"), (["", "a", "", "b"], "a.csv")],
    ids=["unfinished", "prose", "table"],
)
def test_other_blanks_are_unanswered_and_that_is_said(read, caplog, given, name):
    assert answers(read(rows_of(given), name=name)) == [answer or None for answer in given]
    assert "data.blank=none" in caplog.text
    assert answers(read(rows_of(given), name=name, blank="none")) == given


def test_a_test_file_and_an_exam_read_blanks_as_the_data_does(tmp_path):
    data, test = (write_rows(tmp_path / n, rows_of(a)) for n, a in [("a.jsonl", ["", "", "a"]), ("b.jsonl", ["a", ""])])
    assert answers(read_rows_by_flag({"--data": [str(data)], "--test": [str(test)]}, None)["--test"]) == ["a", ""]
    for blank, wanted in [("none", [["a"], [""]]), ("unanswered", [["a"]])]:
        assert [item.answers for item in read_items(ExamSpec(task="answers", data=str(test), blank=blank))] == wanted


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ([["joy", "fúria"], ["Joy"], [], "joy"], "a.jsonl"),
        (["['joy', 'fúria']", '["joy"]', "[]", "joy"], "a.csv"),
    ],
)
@pytest.mark.parametrize("column", ["label", "labels"])
def test_a_list_is_several_labels(read, given, name, column):
    found = read(rows_of(given, column), name=name)
    assert answers(found) == ['["joy", "fúria"]', '["joy"]', "[]", '["joy"]']
    assert {each.answer_role for each in found} == {"label"}


def test_a_cell_that_lists_other_rows_labels_is_several_labels(read):
    assert answers(read(rows_of(["a", "b", "a; b"], "label"))) == ['["a"]', '["b"]', '["a", "b"]']
    assert answers(read(rows_of(["a", "food, drink"], "label"))) == ["a", "food, drink"]
    with pytest.raises(InputError, match=r"line 1: .* mark places"):
        read(rows_of([[0, 1, 0]], "labels"))


def test_labels_can_be_kept_apart(read):
    rows = rows_of(["Conta", "Conta", "conta"], "label")
    assert (answers(read(rows))[2], answers(read(rows, join_labels=False))[2]) == ("Conta", "conta")


def test_an_origin_travels_and_is_never_the_input(read):
    rows = [{"Pedido": "oi", "label": said, "answer_origin": origin} for said, origin in [("a", "teacher"), ("b", "")]]
    found = read([*rows, {"Pedido": "oi", "label": "", "answer_origin": "Corrected"}], name="a.csv")
    assert [(each.prompt.text, each.answer, each.origin) for each in found] == [
        ("oi", "a", "teacher"), ("oi", "b", "given"), ("oi", "", "corrected")
    ]  # fmt: skip
    with pytest.raises(InputError, match=r"line 1: .*given, corrected, teacher, written"):
        read([rows[0] | {"answer_origin": "me"}])


def test_spans_follow_their_words_into_the_prompt(read):
    text = unicodedata.normalize("NFD", "José\r\nviu José")
    row = {"context": "Ata.", "prompt": text, "completion": {"P": ["José"]}, "answer_spans": [["P", 10, 16]]}
    ((prompt, spans),) = ((each.prompt.text, each.spans) for each in read([row]))
    assert prompt == "Ata.\n\nJosé\nviu José" and spans == (("P", 15, 19),)
    with pytest.raises(InputError, match="line 1: the span 3 to 99 is not within"):
        read([row | {"answer_spans": [["P", 3, 99]]}])


@pytest.mark.parametrize("asked", ["text", "prompt", "pergunta", "instruction", "input", "Pedido"])
@pytest.mark.parametrize("answered", ["completion", "output", "answers", "label", "intent", "id"])
def test_the_shortcut_for_plain_rows_changes_nothing(tmp_path, monkeypatch, asked, answered):
    cells = ["a\r\nb ", " é", '["x"]', json.dumps([{"role": "user", "content": "hi"}])]
    path = str(write_rows(tmp_path / "a.jsonl", [{asked: a, answered: b} for a in cells for b in [*cells[:3], "", 3]]))
    quick = read_examples(path)
    monkeypatch.setattr(example, "_is_plain_text", lambda _: False)
    assert quick == read_examples(path)


def test_too_many_rows_are_refused_before_any_is_parsed(read, monkeypatch):
    monkeypatch.setattr(source, "MAX_ROWS", 3)
    with pytest.raises(InputError, match="over 3 rows, the limit"):
        read([{"prompt": ""}] * 4)
