"""`alambique predict` on a stored student, with its files read back by csv, openpyxl and pandas."""

import csv
import io
import json
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.utils.escape import unescape

from alambique import api
from alambique.data.files.writing import write_rows
from alambique.errors import InputError
from alambique.runtime.prediction import Prediction, Span
from alambique.task.example import read_examples
from alambique.task.frame import learn_frame
from tests.commands import alambique, refused
from tests.corpora import write_rows as write_lines
from tests.logs import pair, request

RELEASE = Path(__file__).parents[1] / "stored" / "format-1-job" / "job" / "release"
TEXT, ANSWER = "A avó comprou a canção à noite.", {"quem": "A avó", "onde": "à noite"}


def lines_of(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@pytest.fixture
def first_word(monkeypatch):
    """Stand in for a student that points into its input, and reads 30 characters at most."""

    class FirstWord:
        def predict(self, inputs):
            if any(len(text) > 30 for text in inputs):
                raise ValueError("the input is too long.")
            words = [text.split()[0] for text in inputs]
            return [Prediction({"a": {"b": word}}, 0.75, True, (Span("a.b", 0, len(word), 0.5),)) for word in words]

    monkeypatch.setattr("alambique.students.loading.open_predictor", lambda *_: nullcontext(FirstWord()))


def test_rows_keep_their_fields_and_gain_the_students_answer(tmp_path):
    row = {"id": 7, "tags": ["a"], "prompt": TEXT, "confidence": "high"}
    assert api.predict(RELEASE, data=[row], out=tmp_path / "a.jsonl")["rows"] == 1
    (got,) = lines_of(tmp_path / "a.jsonl")
    assert got.pop("confidence") > 0.9 and isinstance(got.pop("sure"), bool)
    assert got == {"id": 7, "tags": ["a"], "prompt": TEXT, "source_confidence": "high", "prediction": ANSWER}


def test_a_workbook_keeps_its_types_and_formats(tmp_path):
    book = openpyxl.Workbook()
    for row in (
        ["Relatório"],
        [],
        ["dia", "text", "cep", "pago", "valor"],
        [datetime(2026, 3, 4), TEXT, 1310100, True, 2.5],
    ):
        book.active.append(row)
    book.active["C4"].number_format = "00000-000"
    book.save(tmp_path / "in.xlsx")
    for _ in range(2):  # An earlier result is replaced.
        alambique("predict", RELEASE, "--data", tmp_path / "in.xlsx", "--out", tmp_path / "out.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    header, row = sheet.values
    assert header == ("dia", "text", "cep", "pago", "valor", "prediction.quem", "prediction.onde", "confidence", "sure")
    assert row[:7] == (datetime(2026, 3, 4), TEXT, 1310100, True, 2.5, *ANSWER.values())
    assert sheet["C2"].number_format == "00000-000"


def test_a_row_that_cannot_be_answered_keeps_its_place(first_word, tmp_path):
    (tmp_path / "in.csv").write_text(f"id;text\n1;ação boa\n2;\n3;{'a ' * 40}\n4;fim\n", "utf-8")
    command = "predict", RELEASE, "--data", tmp_path / "in.csv", "--out", tmp_path / "out.csv", "--json"
    alambique(*command)
    outcome = alambique(*command)
    assert outcome.json == {"out": str(tmp_path / "out.csv"), "rows": 4, "sure": 2, "unanswered": 2}
    assert "line 3: the input is empty" in outcome.err
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    table = pd.read_csv(tmp_path / "out.csv", keep_default_na=False)
    assert list(table["prediction.a.b"]) == ["ação", "", "", "fim"] and list(table["sure"]) == [
        True,
        False,
        False,
        True,
    ]
    assert list(table["error"]) == ["", "the input is empty.", "the input is too long.", ""]
    assert json.loads(table["spans"][0]) == [{"field": "a.b", "start": 0, "end": 4, "confidence": 0.5}]


def test_the_input_is_read_as_in_training(first_word, tmp_path):
    def answered(trained, columns, new):
        learn_frame(read_examples(str(write_lines(tmp_path / "train.jsonl", trained)), columns))[0].save(tmp_path)
        api.predict(tmp_path, data=new, out=tmp_path / "out.jsonl")
        rows = lines_of(tmp_path / "out.jsonl")
        assert [row.keys() - {"prediction", "confidence", "sure", "spans", "error"} for row in rows] == [*map(set, new)]
        return [row.get("error") or row["prediction"]["a"]["b"] for row in rows]

    row = {"Cliente": "Ana de Souza e Silva", "Assunto": "oi", "Corpo": "socorro"}
    assert answered([{"Corpo": "ajuda", "label": "a"}], None, [row]) == ["socorro"]
    assert answered([{"Corpo": "ajuda", "label": "a"}], None, [{"text": "outra"}]) == ["outra"]
    assert answered([row | {"label": "a"}], {"text": ["Assunto", "Corpo"]}, [row]) == ["Assunto:"]
    calls = [pair(request("refund"), "billing"), pair(request("refund", "Translate."), "reembolso")]
    assert answered(calls[:1], None, calls) == ["refund", "the call is of another task (it has another system prompt)."]


def test_no_other_file_is_overwritten(first_word, tmp_path):
    data, out = tmp_path / "in.csv", tmp_path / "out.jsonl"
    data.write_text("text\nolá\n", "utf-8")
    assert "holds no predictions" in refused("predict", RELEASE, "--data", data, "--out", data)
    assert "ends in .jsonl, .csv or .xlsx" in refused("predict", RELEASE, "--data", data, "--out", tmp_path / "a.txt")
    openpyxl.Workbook().save(tmp_path / "mine.xlsx")
    assert "holds no predictions" in refused("predict", RELEASE, "--data", data, "--out", tmp_path / "mine.xlsx")
    alambique("predict", RELEASE, "--data", data, "--out", out)
    assert "is also the data" in refused("predict", RELEASE, "--data", out, "--out", out)


CELLS = st.sampled_from(["+1-555-0100", "x;=1+1", "#N/A", "_x0041_"]) | st.text('=+-@;,\t\r\n" 1a\x1b', min_size=1)


@given(st.lists(CELLS, min_size=1, max_size=3))
def test_no_cell_of_a_csv_is_a_formula_whatever_separates(tmp_path_factory, cells):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    write_rows(path, [{f"={index}": cell for index, cell in enumerate(cells)}])
    text = path.read_bytes().decode("utf-8-sig")
    for separator in ",;\t":
        for cell in (cell for row in csv.reader(io.StringIO(text, newline=""), delimiter=separator) for cell in row):
            # A negative number may be followed by the next cell's quote, which no formula can hold there.
            is_number = cell.startswith("-") and not cell[1:].partition(',"')[0].strip("1,")
            assert is_number or not cell.lstrip().startswith(("=", "+", "-", "@"))
    assert [cell.replace("'", "") for cell in list(csv.reader(io.StringIO(text, newline="")))[1]] == cells


@given(st.lists(CELLS, min_size=1, max_size=3))
def test_every_text_of_a_workbook_stays_that_text(tmp_path_factory, cells):
    path = tmp_path_factory.mktemp("xlsx") / "a.xlsx"
    write_rows(path, [{"=a": cell} for cell in cells])
    found = [row[0] for row in openpyxl.load_workbook(path).active]
    assert [(cell.data_type, unescape(cell.value)) for cell in found] == [("s", cell) for cell in ["=a", *cells]]


def test_a_workbook_loses_no_digits_and_cuts_no_text(tmp_path):
    write_rows(tmp_path / "a.xlsx", [{"id": 12345678901234567890, "n": -3, "none": float("nan")}])
    assert list(openpyxl.load_workbook(tmp_path / "a.xlsx").active.values)[1] == ("12345678901234567890", -3, None)
    with pytest.raises(InputError, match='"text" of row 1 is over 32,767'):
        write_rows(tmp_path / "b.xlsx", [{"text": "a" * 40_000}])
