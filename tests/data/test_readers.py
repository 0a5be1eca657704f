import csv
import gzip
import io
import json
import shutil
import unicodedata
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alambique.config.filters import parse_filter
from alambique.data.files.finding import find_files
from alambique.data.rows import readers
from alambique.data.rows.prose import LINE_CHARS, cut_documents
from alambique.data.rows.readers import Reading, read_file
from alambique.errors import InputError
from tests.commands import alambique
from tests.corpora import documents, write_rows

TEXTS = ['“É” disse João; "não", ação.\nOutra linha', "Coração, pão e maçã", "Três limões; um açude"]
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def read(path, dropped=None, **reading):
    counts = Counter() if dropped is None else dropped
    return [document for file in find_files(str(path)) for document in read_file(file, Reading(**reading), counts)]


def table(separator=",", header=("id", "text"), above=""):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([header, *([1, row][-len(header) :] for row in TEXTS)])
    return above + text.getvalue()


def parquet():
    sink = io.BytesIO()
    pq.write_table(pa.table({"Conteúdo": TEXTS}), sink)
    return sink.getvalue()


SAVED = {
    "plain.jsonl": JSONL.encode(),
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-bare.jsonl": JSONL.encode("utf-16-be"),
    "windows.JSONL": JSONL.replace("\n", "\r\n\r\n").encode("cp1252"),
    "nfd.jsonl": unicodedata.normalize("NFD", JSONL).encode(),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode("cp1252")),
    "content.jsonl": JSONL.replace('"text"', '"content"').encode(),
    "lines.json": JSONL.encode(),
    "list.json": json.dumps([{"Texto": text} for text in TEXTS], indent=2).encode(),
    "list.jsonl": json.dumps(TEXTS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]}).encode(),
    "plain.csv": table().encode(),
    "excel.csv": table(";", ("Nº", "Texto "), "Relatório, 2024;\r\n;\r\n").encode("cp1252") + b";\r\n",
    "hint.csv": table(";", above="sep=;\n").encode("utf-8-sig"),
    "one-column.csv": table(";", ("texto",)).encode(),
    "unicode.tsv": table("\t").encode("utf-16"),
    "table.parquet": parquet(),
    "table.parquet.gz": gzip.compress(parquet()),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_documents(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert [document.text for document in read(tmp_path / name)] == TEXTS


BAD = {
    "field.jsonl": (
        b'{"text": "a"}\n\n{"id": 1, "frase": "b"}',
        "line 3: no .text. field .found: id, frase.*data.field=frase",
    ),
    "half.jsonl": (b'{"completion": "a"}', '"completion" needs "prompt"'),
    "half.csv": (b"id,Pergunta\n1,a\n", '"pergunta" needs "resposta"'),
    "torn.jsonl": (b'{"text": "a"}\n{"text": "b', "line 2: not valid JSON"),
    "number.jsonl": (b'{"text": 3}', "line 1: .text. holds 3"),
    "surrogate.jsonl": (b'{"text": "\\ud83d"}', "surrogate"),
    "deep.jsonl": (b'{"text": ' + b"[" * 100_000, "nested"),
    "role.jsonl": (b'{"messages": [{"role": "narrator", "content": "a"}]}', "unknown role"),
    "mixed.txt": ("ação\n".encode() + "ação\n".encode("cp1252"), "line 2: bytes that are not utf-8"),
    "mac.txt": ("O coração não é de pão\n".encode("mac_roman"), "encoding"),
    "dos.txt": ("O coração não é de pão\n".encode("cp850"), "encoding"),
    "binary.txt": (bytes(range(256)), "binary"),
    "cut.txt.gz": (gzip.compress(b"a b c " * 1000)[:-12], "cut short"),
    "header.csv": (b"id;frase\n1;a\n", "found: id, frase"),
    "comma.csv": (b"id,text\n1,a\n2,b, c\n", "line 3: 3 cells"),
    "quote.csv": (b'id,text\n1,"a\n2,b\n', "line 2: a quote"),
    "fake.parquet": (b"not a table", "Parquet"),
    "report.pdf": (b"%PDF", "unknown kind"),
}


@pytest.mark.parametrize("name", BAD)
def test_an_unreadable_file_is_named_with_its_cause(tmp_path, name):
    (tmp_path / name).write_bytes(BAD[name][0])
    with pytest.raises(InputError, match=f"{name}.*({BAD[name][1]})"):
        read(tmp_path / name)


def test_unquoted_tsv_keeps_its_dialogue(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Olá", disse.\n2\tfim\n')
    assert [document.text for document in read(tmp_path / "a.tsv")] == ['"Olá", disse.', "fim"]


def test_spellings_of_a_conversation_agree(tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": "a\n\nb"}, {"role": "assistant", "content": "c"}]},
        {"conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]},
        {"instruction": "a", "input": "b", "output": "c", "text": "ignored"},
        {"prompt": "a\n\nb", "completion": "c"},
        {"Pergunta": "a\n\nb", "Resposta": "c"},
    ]
    found = read(write_rows(tmp_path / "a.jsonl", rows))
    assert [document.kind for document in found] == ["chat", "chat", "instruction", "pair", "instruction"]
    assert {document.turns for document in found} == {(("user", "a\n\nb"), ("assistant", "c"))}
    assert read(write_rows(tmp_path / "b.jsonl", [document.to_row() for document in found])) == found


def test_what_is_left_out_is_counted(tmp_path):
    rows = [{"text": text, "nota": score} for text, score in [("longo", 3), ("x", 4), ("ruim", 1), (None, 5)]]
    dropped = Counter()
    found = read(write_rows(tmp_path / "a.jsonl", rows), dropped, where=parse_filter("nota >= 3"), min_chars=2)
    assert ([document.text for document in found], dropped) == (["longo"], {"short": 1, "filtered": 1, "empty": 1})


def test_a_folder_is_read_recursively_and_names_what_it_skips(tmp_path, caplog):
    for name in ("b/c.txt", "a.md", "foto.png", "README.md", ".git/x.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert [document.text for document in read(tmp_path)] == ["a.md", "b/c.txt"]
    assert "README.md, foto.png" in caplog.text
    assert [document.text for document in read(tmp_path / "*" / "*.txt")] == ["b/c.txt"]


def test_our_own_outputs_inside_a_corpus_are_not_data(tmp_path, trained):
    corpus = tmp_path / "Tese [2024]"
    write_rows(corpus / "a.jsonl", ["a"])
    shutil.copytree(trained, corpus / "runs" / "run")
    alambique("release", trained, "--version", "1.0.0", "--out", corpus / "release")
    for spec in (corpus, corpus / "*", corpus / "**" / "*.jsonl"):
        assert [file.name for file in find_files(str(spec))] == ["a.jsonl"]


def test_a_long_text_is_cut_at_paragraph_ends_however_it_was_saved(tmp_path):
    paragraphs = documents(100)
    (tmp_path / "a.txt").write_text("\n\n".join(paragraphs))
    (tmp_path / "b.txt").write_bytes(("\r\n" + " \r\n \r\n\r\n".join(paragraphs) + "\r\n").encode("utf-16"))
    found = [document.text for document in read(tmp_path / "a.txt")]
    assert len(found) > 5 and "\n\n".join(found) == "\n\n".join(paragraphs)
    assert read(tmp_path / "a.txt") == read(tmp_path / "b.txt")


@given(
    st.lists(st.tuples(st.sampled_from(["\n", "\n\n", "a", "bé ", "fim.\n", " "]), st.integers(1, 5000)), max_size=12)
)
def test_cutting_loses_no_character_and_bounds_the_documents(runs):
    text = "".join(piece * count for piece, count in runs)
    cut = list(cut_documents(text.splitlines(keepends=True)))
    assert "".join("".join(cut).split()) == "".join(text.split())
    assert all(len(document) <= LINE_CHARS + 1000 for document in cut)


@pytest.mark.parametrize("piece_bytes", [7, 64, 257, 1000])
def test_pieces_of_a_large_file_hold_each_line_once_and_know_their_line_numbers(tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr(readers, "SPLIT_BYTES", 0)
    monkeypatch.setattr(readers, "PIECE_BYTES", piece_bytes)
    texts = documents(30, sentences=2)
    assert [document.text for document in read(write_rows(tmp_path / "a.jsonl", texts))] == texts
    with pytest.raises(InputError, match="line 24:"):
        read(write_rows(tmp_path / "b.jsonl", [*texts[:23], {"x": 1}, *texts[23:]]))
    pq.write_table(pa.table({"text": texts}), tmp_path / "c.parquet", row_group_size=4)
    assert [document.text for document in read(tmp_path / "c.parquet")] == texts
