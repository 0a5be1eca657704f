"""Columns, cells and sheets of the tables that people keep."""

import csv
import os
import unicodedata
from datetime import datetime

import pytest
from openpyxl import Workbook

from alambique.data.files import decoding
from alambique.decide.rows import check_answered, joined, labels_of, read_decisions, with_one_spelling, with_options
from alambique.errors import InputError
from alambique.evals.tasks.questions import Question, read_questions
from alambique.evals.tasks.text import read_documents
from tests.corpora import write_rows


@pytest.fixture
def saved(tmp_path):
    def save(content, name="a.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return save


def decisions(spec, **options):
    rows = read_decisions(spec, **options)
    check_answered(rows)
    return [(row.state or row.question, *row.right) for row in rows]


def texts(spec):
    return [document.text for document in read_documents(spec)]


@pytest.mark.parametrize(
    "table",
    [
        "texto;estado;categoria\nvai chover;RJ;tempo",
        "texto,resposta,categoria\nvai chover,Leve guarda-chuva,tempo",
        "text,category,label\nvai chover,outra,tempo",
        "question,category,options,answer\nvai chover,outra,\"['tempo', 'conta']\",tempo",
        "text,options,label\nvai chover,\"['conta' 'tempo']\",1.0",
        "text,options,label\nvai chover,conta|tempo,TEMPO",
        "text,label\nvai chover,['tempo']",
    ],
)
def test_a_decisions_columns_are_found(saved, table):
    assert decisions(saved(table)) == [("vai chover", "tempo")]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("text,state,label\nrain,TX,a", "--column text=text or --column text=state"),
        ("Mensagem;Estado;Categoria\nnão chegou nada;São Paulo;a", "--column text=Mensagem or --column text=Estado"),
        ("text,intent,category\nrain,a,b", "--column label=intent or --column label=category"),
        ("Protocolo;Mensagem;Setor\n101;não chegou;entrega", "--column text=Mensagem --column label=Setor"),
        ("texto;Meu setor\nnão chegou;entrega", "--column 'label=Meu setor'"),
        ("text,label,label\nrain,a,b", 'two columns are called "label"'),
        ("text,label\nrain,\"['a', 'b']\"", "line 2: the row has several labels"),
        ('text,label\nx,a\ny,b\nz,"a, b"', "line 4: the row has several labels"),
        ("text,options,label\nx,a|b|c,a|b", "line 2: the row has several labels"),
    ],
)
def test_what_nothing_settles_is_refused_with_the_flag_to_add(saved, table, words):
    with pytest.raises(InputError, match=words):
        decisions(saved(table))


def test_named_columns_win_and_the_others_are_reported(saved, caplog):
    caplog.set_level("INFO")
    table = saved("Relatório de março\n\nProtocolo;Mensagem;Setor;texto\n101;não chegou;entrega;outro")
    assert decisions(table, columns={"text": "mensagem", "label": "Setor"}) == [("não chegou", "entrega")]
    assert "text=Mensagem, label=Setor; unused: Protocolo, texto" in caplog.text
    with pytest.raises(InputError, match='no "Sector" field'):
        decisions(table, columns={"text": "Mensagem", "label": "Sector"})


@pytest.mark.parametrize(
    ("labels", "wanted"),
    [
        (["Entrega", "entrega", "Cobrança", "COBRANÇA ", "Cobranca"], ("Cobrança", "Entrega")),
        (["card_lost", "Card lost", "card_lost", "1", "1.0", "TRUE", "VERDADEIRO"], ("1", "TRUE", "card_lost")),
        (["avó", "avô", "A+", "A-", "C", "C#", "-1", "1", "1.1", "1.10"], None),
    ],
)
def test_labels_that_differ_only_in_how_they_were_typed_are_one(saved, caplog, labels, wanted):
    rows = read_decisions(saved("text,label\n" + "".join(f"row {n},{label}\n" for n, label in enumerate(labels))))
    assert labels_of(rows) == (wanted or tuple(sorted(labels)))
    assert ("were joined" in caplog.text) == bool(wanted)


def test_a_test_file_takes_the_models_spelling_of_a_label(saved):
    rows = with_one_spelling(read_decisions(saved("text,label\na,COBRANCA\n")), "a", ("cobrança", "entrega"))
    (row,) = with_options(rows, joined(labels_of(rows), ("cobrança", "entrega")))
    assert (row.options, row.right) == (("cobrança", "entrega"), ["cobrança"])


@pytest.mark.parametrize(
    ("table", "question"),
    [
        ("Questão;Enunciado;A;B;Gabarito\n1;Onde?;Acre;Pará;B", "Onde?"),
        ("n,pergunta,A,B,gabarito\n1,Onde?,Acre,Pará,B", "Onde?"),
        ("texto,pergunta,A,B,gabarito\nÉ no Pará.,Onde?,Acre,Pará,B", "É no Pará.\nOnde?"),
        ("question,choices,answer\nOnde?,\"['Acre', 'Pará']\",1", "Onde?"),
    ],
)
def test_an_exams_columns_are_found(saved, table, question):
    assert read_questions(saved(table)) == [Question(question, ["Acre", "Pará"], 1)]


def test_the_spaces_between_a_prompt_and_its_completion_are_kept(saved, seen):
    table = saved('prompt,completion\n"Pará:"," Belém"\n"def f():\n","    return 1"\nAcre:, Rio Branco\n')
    wanted = ["Pará:« Belém", "def f():\n«    return 1", "Acre:« Rio Branco"]
    assert seen(None, table) == [f"{text}<|endoftext|>»" for text in wanted]


def test_a_quote_in_dialogue_does_not_join_rows(saved):
    table = 'id\ttext\n1\t"Começa\n2\tcontinua\n3\tacaba"\n4\tfim\n'
    assert texts(saved(table, "a.tsv")) == ['"Começa', "continua", 'acaba"', "fim"]
    with pytest.raises(InputError, match="line 2: a quote is left open until line 4"):
        texts(saved(table.replace("\t", ",")))


def test_a_long_cell_is_read_without_changing_the_csv_modules_limit(saved):
    before = csv.field_size_limit(1000)
    try:
        assert texts(saved("id,text\n1," + "a" * 200_000)) == ["a" * 200_000]
        assert csv.field_size_limit() == 1000
    finally:
        csv.field_size_limit(before)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_short_portuguese_is_read_in_each_encoding(saved, encoding):
    for number, text in enumerate(["é já", "AÇÃO", "“É”, disse", "às 18h", "moça u", "1º de março – 30°C"]):
        assert texts(saved(text.encode(encoding), f"{number}.txt")) == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_read_however_little_it_looks_like_prose(saved, encoding):
    for number, text in enumerate(["→", "1°", "€", "é→", "1\u200b", "ñ─日本語", "│²││", "Ã©"]):
        assert texts(saved(text.encode(encoding), f"{number}.txt")) == [text]


def test_accents_that_are_stored_apart_and_wide_letters_change_no_decision(saved):
    table = unicodedata.normalize("NFD", "texto,rótulo\nnão,\uff41\nJosé,a")
    assert decisions(saved(table)) == [("não", "a"), ("José", "a")]


def test_an_answer_without_its_question_is_left_out(saved, seen):
    assert seen(None, saved("pergunta,resposta\n,Belém\nAcre?,Rio Branco")) == ["Acre?\n\n«Rio Branco<|endoftext|>»"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_file_longer_than_the_sample_is_read_wherever_the_sample_ends(saved, monkeypatch, encoding):
    monkeypatch.setattr(decoding, "SAMPLE_BYTES", 64)
    for start in range(64, 72):
        text = "a" * start + " não há ação à mão" * 9
        assert texts(saved(text.encode(encoding), f"{start}.txt")) == [text]


def workbook(path, **sheets):
    book = Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return str(path)


def test_a_sheet_reads_as_the_csv_that_it_would_be_saved_as(tmp_path, saved):
    rows = [["Pedidos de 2024"], [], [None, "Texto ", "Rótulo"], [None, " olá ", 1.0], [], [None, 0.1 + 0.2, True]]
    sheet = workbook(tmp_path / "a.xlsx", Pedidos=[*rows, [None, datetime(2024, 3, 1), 2]])
    table = saved("Pedidos de 2024;;\n;;\n;Texto ;Rótulo\n; olá ;1\n;;\n;0.3;TRUE\n;2024-03-01;2\n")
    assert decisions(sheet) == decisions(table) == [("olá", "1"), ("0.3", "TRUE"), ("2024-03-01", "2")]


def test_a_sheet_is_chosen_after_a_hash_and_the_default_is_named(tmp_path, caplog):
    book = workbook(tmp_path / "n#1.xlsx", Vazia=[], Abril=[["texto"], ["a"]], Março=[["texto"], ["b"]])
    assert texts(f"{book}#marco") == ["b"] and not caplog.text
    assert texts(book) == ["a"] and "only the sheet Abril, and not Março" in caplog.text and "#Março" in caplog.text
    with pytest.raises(InputError, match=r"no sheet 'Maio' \(found: Vazia, Abril, Março\)"):
        texts(f"{book}#Maio")


def test_a_cover_sheet_is_never_taken_for_the_data(tmp_path):
    book = workbook(tmp_path / "a.xlsx", Capa=[["Exportado hoje"], ["Uso interno"]], Dados=[["texto", "id"], ["a", 1]])
    with pytest.raises(InputError, match=r"Capa, looks like a cover.*a\.xlsx#Dados"):
        texts(book)
    assert texts(f"{book}#Dados") == ["a"]


def test_a_workbook_that_cannot_be_read_is_refused(tmp_path, saved):
    with pytest.raises(InputError, match="cell A2: holds a formula with no stored result"):
        texts(workbook(tmp_path / "a.xlsx", Folha=[["texto"], ['=UPPER("a")']]))
    with pytest.raises(InputError, match=r"b\.xlsx: not readable as an Excel workbook"):
        texts(saved("texto\na\n", "b.xlsx"))


def test_a_file_whose_name_is_not_utf8_is_read(tmp_path):
    try:
        write_rows(tmp_path / os.fsdecode("lição.jsonl".encode("cp850")), ["a", {"x": 1}])
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only UTF-8 names")
    with pytest.raises(InputError, match=r"li\\x87\\xc6o\.jsonl, line 2"):
        texts(str(tmp_path))


def test_a_code_fence_around_a_table_is_not_a_row(saved):
    assert decisions(saved("```csv\ntext,label\nvai chover,tempo\n```\n")) == [("vai chover", "tempo")]
    assert texts(saved("text\nvai chover\n```\n")) == ["vai chover", "```"]
