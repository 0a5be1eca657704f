"""Tables with several input columns and several answer columns."""

import json
from collections import Counter

import pytest

from alambique.config.overrides import parse_columns
from alambique.config.schema import Data
from alambique.data.files.finding import find_files
from alambique.data.rows.readers import Reading, read_file
from alambique.decide.rows import read_decisions
from alambique.errors import InputError
from alambique.task.example import read_examples, read_rows_by_flag

TABLE = """Chamados de março
Id;Assunto;Corpo;Equipe;Prioridade
1;Boleto;Veio em dobro;Cobrança;alta
2;;Não chegou;Entrega;
3;Senha;Esqueci;cobranca;Alta
4;Oi;Tudo bem;;
5;Taxa;Que taxa é essa;Cobrança;alta
"""
INPUTS = ["text=assunto", "text=Corpo"]
FIRST = "assunto: Boleto\nCorpo: Veio em dobro"


@pytest.fixture
def table(tmp_path):
    (tmp_path / "a.csv").write_text(TABLE, "utf-8")
    return str(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "columns",
    [
        parse_columns([*INPUTS, "label=Equipe", "label=Prioridade"]),
        {"text": ["assunto", "Corpo"], "label": ["Equipe", "Prioridade"]},
    ],
)
def test_inputs_become_lines_and_answers_an_object(table, columns, caplog):
    caplog.set_level("INFO")
    (rows,) = read_rows_by_flag({"--data": [table]}, columns).values()
    assert [row.prompt.text for row in rows[:2]] == [FIRST, "Corpo: Não chegou"]
    billing = {"Equipe": "Cobrança", "Prioridade": "alta"}
    wanted = [billing, {"Equipe": "Entrega", "Prioridade": None}, billing, None, billing]
    assert [row.answer and json.loads(row.answer) for row in rows] == wanted
    assert rows[0].answer_role == "completion" and "unused: Id." in caplog.text


def test_a_language_model_and_a_classifier_read_the_same_input(table):
    columns = Data(columns={"text": ["assunto", "Corpo"], "answer": ["Equipe", "Prioridade"]}).columns
    document = next(read_file(find_files(table)[0], Reading(columns=columns), Counter()))
    assert document.parts == [FIRST, '{"Equipe": "Cobrança", "Prioridade": "alta"}']
    assert read_decisions(table, None, parse_columns([*INPUTS, "label=Equipe"]))[0].state == FIRST
    with pytest.raises(InputError, match="a decision has one label"):
        read_decisions(table, None, parse_columns([*INPUTS, "label=Equipe", "label=Prioridade"]))


def test_one_misspelled_column_is_refused(table):
    with pytest.raises(InputError, match="--column text=Corpus: no such column"):
        read_examples(table, parse_columns(["text=Assunto", "text=Corpus", "label=Equipe"]))


def test_two_text_columns_are_offered_together_and_that_advice_works(tmp_path):
    (tmp_path / "a.csv").write_text("premise,hypothesis,label\nA dog runs far,A pet moves,yes\n")
    with pytest.raises(InputError, match="both as one input, add --column text=premise --column text=hypothesis"):
        read_examples(str(tmp_path / "a.csv"))
    (row,) = read_examples(str(tmp_path / "a.csv"), parse_columns(["text=premise", "text=hypothesis"]))
    assert (row.prompt.text, row.answer) == ("premise: A dog runs far\nhypothesis: A pet moves", "yes")
