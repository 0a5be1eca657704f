"""Types that a file declares: class names, and a workbook's number formats, merged cells and errors."""

from datetime import date, time, timedelta

import datasets
import pytest
from openpyxl import Workbook

from alambique.errors import InputError
from alambique.evals.tasks.questions import read_questions
from alambique.task.example import read_examples
from tests.corpora import write_rows
from tests.stand_in_hub import stand_in_hub  # noqa: F401


def answers(path):
    return [row.answer for row in read_examples(str(path))]


def saved(path, columns, **features):
    table = datasets.Dataset.from_dict(columns)
    table.cast(datasets.Features(table.features | features)).to_parquet(path)
    return path


def test_a_class_label_is_read_by_its_names(tmp_path):
    path, names = tmp_path / "a.parquet", datasets.ClassLabel(names=["O", "B-PER"])
    assert answers(saved(path, {"text": ["a", "b", "c"], "label": [1, 0, -1]}, label=names)) == ["B-PER", "O", None]
    assert answers(saved(path, {"text": ["a"], "labels": [[1, 0]]}, labels=datasets.List(names))) == ['["B-PER", "O"]']
    tagged = {"tokens": [["oi", "Ana"]], "ner_tags": [[0, 1]]}
    assert answers(saved(path, tagged, ner_tags=datasets.List(names))) == ['{"PER": ["Ana"]}']


@pytest.mark.parametrize("options", [{"choice1": ["x"], "choice2": ["y"]}, {"choices": [["x", "y"]]}])
def test_an_exam_keeps_its_answer_under_a_class_name(tmp_path, options):
    names = datasets.ClassLabel(names=["choice1", "choice2"])
    path = saved(tmp_path / "a.parquet", {"question": ["why"], "label": [1]} | options, label=names)
    assert read_questions(str(path))[0].right == 1


def test_a_hub_card_names_the_classes_of_any_kind_of_file(hub):
    names = "{class_label: {names: {'0': neg, '1': pos}}}"
    card = f"---\ndataset_info:\n  features:\n  - {{name: label, dtype: {names}}}\n---\n"
    hub.repository("ana/set", "dataset").commit({"README.md": card, "train.csv": "text,label\na,1\nb,-1\n"})
    assert answers("hf://datasets/ana/set") == ["pos", None]


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (1310100, r"00000\-000", "01310-100"),
        (1234567890, '000"."000"."000"-"00', "012.345.678-90"),
        (1234567000189, r"00\.000\.000\/0000\-00", "01.234.567/0001-89"),
        (1234567000189, '00"."000"."000"/"0000"-"00', "01.234.567/0001-89"),
        (0.15, "0%", "15%"),
        (1234.5, r'_-"R$"\ * #,##0.00_-', "R$ 1,234.50"),
        (date(2026, 3, 4), "dd/mm/yyyy", "04/03/2026"),
        (date(2026, 3, 4), r"dd\/mm\/yyyy", "04/03/2026"),
        (date(2026, 3, 4), "mm-dd-yy", "2026-03-04"),
        (time(8, 30), "hh:mm", "08:30"),
        (timedelta(hours=30), "[h]:mm", "30:00"),
        (0.1 + 0.2, "General", "0.3"),
        ("#N/A", "General", None),
    ],
)
def test_a_cell_is_what_it_shows(tmp_path, value, code, shown):
    book = Workbook()
    book.active.append(["text", "label"])
    book.active.append(["oi", value])
    book.active["B2"].number_format = code
    book.save(tmp_path / "a.xlsx")
    assert answers(tmp_path / "a.xlsx") == [shown]


def test_every_row_of_a_merged_cell_has_its_value(tmp_path):
    book = Workbook()
    for row in [["Título"], ["text", "label"], ["p0", "a"], ["p1"], ["p2", "b"], [], ["p3"]]:
        book.active.append(row)
    for merged in ("A1:B1", "B3:B4", "A5:A6", "B5:B6"):
        book.active.merge_cells(merged)
    book.save(tmp_path / "a.xlsx")
    assert answers(tmp_path / "a.xlsx") == ["a", "a", "b", None]


@pytest.mark.parametrize(
    "options",
    [
        {"options": [{"text": "b", "correct": False}, {"text": "a", "correct": True}]},
        {"options": ["b", "*a"]},
        {"A": "b", "B": "a (correta)"},
        {"target_scores": {"b": 0, "a": 1}},
        {"mc1_targets": {"choices": ["b", "a"], "labels": [0, 1]}},
    ],
)
def test_an_exam_may_mark_its_right_option(tmp_path, options):
    (question,) = read_questions(str(write_rows(tmp_path / "a.jsonl", [{"question": "which?"} | options])))
    assert (question.options, question.right) == (["b", "a"], 1)


def test_only_a_column_that_would_work_is_suggested(tmp_path):
    asked = {"id": 1, "question": "which?", "options": ["x", "y"]}
    with pytest.raises(InputError, match=r"Name them: --column answer=chave\."):
        read_questions(str(write_rows(tmp_path / "a.jsonl", [asked | {"chave": "B", "valid": True}])))
    with pytest.raises(InputError, match="no column says which choice is right"):
        read_questions(str(write_rows(tmp_path / "a.jsonl", [asked | {"valid": True}])))
    with pytest.raises(InputError, match="no other holds words") as refusal:
        read_examples(str(write_rows(tmp_path / "a.jsonl", [{"id": "abc-def", "file": "tickets.csv", "n": 1}])))
    assert "--column" not in str(refusal.value)
