"""What `label` reads, and what training and evaluation make of the rows that it writes."""

import json
from collections import Counter

import pytest

from alambique.data.files.finding import find_files
from alambique.data.rows.readers import Reading, read_file
from alambique.decide.rows import read_decisions
from alambique.errors import InputError
from alambique.task.example import read_examples
from tests.corpora import write_rows

ASKED = "vai chover?"
INPUTS = [
    ({"text": ASKED}, {}),
    ({"id": 7, "prompt": ASKED}, {}),
    ({"Pergunta": ASKED, "Resposta": ""}, {}),
    ({"instruction": ASKED, "input": ""}, {}),
    ({"Protocolo": "101", "Mensagem": ASKED}, {}),
    ({"Cliente": "Ana Lima", "Mensagem": ASKED}, {"text": "Mensagem"}),
    ({"Cliente": "Ana Lima", "Mensagem": ASKED}, {"question": "Mensagem"}),
]


@pytest.mark.parametrize(("row", "columns"), [*INPUTS, ({"messages": [{"role": "user", "content": ASKED}]}, {})])
def test_a_row_with_its_completion_is_laid_out_as_it_was_asked(tmp_path, row, columns):
    (asked,) = read_examples(str(write_rows(tmp_path / "a.jsonl", [row])), columns)
    assert (asked.prompt.messages, asked.answer) == ([{"role": "user", "content": ASKED}], None)
    written = str(write_rows(tmp_path / "b.jsonl", [asked.row.fields | {"completion": "sim"}]))
    (document,) = read_file(find_files(written)[0], Reading(columns=columns), Counter())
    assert document.parts == [ASKED, "sim"] and (document.kind == "pair") == asked.prompt.bare
    (again,) = read_examples(written, columns)
    assert (again.prompt, again.answer, again.answer_role) == (asked.prompt, "sim", "completion")


@pytest.mark.parametrize(("row", "columns"), [*INPUTS, ({"texto": ASKED}, {"label": "Setor"})])
def test_a_row_with_its_label_is_a_decision(tmp_path, row, columns):
    (found,) = read_decisions(str(write_rows(tmp_path / "a.jsonl", [row | {"label": "tempo"}])), None, columns)
    assert (found.state or found.question, found.right, found.fields) == (ASKED, ["tempo"], row | {"label": "tempo"})


def test_an_answer_is_a_label_or_a_completion(tmp_path):
    rows = [{"texto": "oi", "categoria": "saudação"}, {"prompt": "oi", "completion": {"a": "é"}}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    found = [(row.answer, row.answer_role) for row in read_examples(str(tmp_path / "a.json"))]
    assert found == [("saudação", "label"), ('{"a": "é"}', "completion")]


def test_each_line_of_a_text_file_is_a_prompt(tmp_path):
    (tmp_path / "a.txt").write_text("um\n\ndois\n")
    assert [row.row.fields for row in read_examples(str(tmp_path / "a.txt"))] == [{"text": "um"}, {"text": "dois"}]


def test_two_columns_of_words_are_not_guessed_between(tmp_path):
    (tmp_path / "a.csv").write_text("Cliente;Mensagem\nAna;meu pedido não chegou\n")
    with pytest.raises(InputError, match="--column text=Mensagem or --column text=Cliente"):
        read_examples(str(tmp_path / "a.csv"))
