"""What an earlier version stored opens whole, and a teacher's answers never become the user's."""

import json
import shutil
from pathlib import Path

import pytest
from gguf import GGUFWriter

from alambique.backends.answerers import open_answerer
from alambique.task.example import read_examples
from alambique.teacher.journal import journal_path, read_entries
from alambique.teacher.provenance import teacher_licence, with_journal_origins
from tests.commands import alambique, refused
from tests.corpora import write_rows
from tests.teacher.outputs import TEXTS, rows_of

STORED = Path(__file__).parents[1] / "stored" / "format-1-job"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "old", ignore=shutil.ignore_patterns("student", "release"))


def test_a_journal_of_format_1_opens_and_nothing_in_it_is_paid_for_again(teacher, stored):
    out = stored / "job" / "labelled.jsonl"
    before, given = rows_of(out), rows_of(stored / "rows.jsonl")
    command = "label", teacher.url, "--data", stored / "rows.jsonl", "--out", out
    assert "another --system" in refused(*command, "--system", "Outro.")
    for _ in range(2):
        assert alambique(*command, "--json").json["examples"]["n"] == 50 and not teacher.requests
    origins = ["given" if row.get("completion") else "teacher" for row in given]
    assert rows_of(out) == [row | {"answer_origin": origin} for row, origin in zip(before, origins, strict=True)]


def test_an_output_of_format_1_gets_its_origins_from_the_journal(stored):
    out = stored / "job" / "labelled.jsonl"
    origins = ["given" if row.get("completion") else "teacher" for row in rows_of(stored / "rows.jsonl")]
    assert [row.origin for row in with_journal_origins(read_examples(str(out)))] == origins
    rows, edited = rows_of(out), origins.index("teacher")
    rows[edited]["completion"], origins[edited] = json.dumps({"quem": "eu", "onde": "aqui"}), "given"
    assert [row.origin for row in with_journal_origins(read_examples(str(write_rows(out, rows))))] == origins


def test_an_output_without_examples_is_all_the_teachers(command):
    alambique(*command)
    write_rows(command[-1], [{"text": row["text"], "completion": row["completion"]} for row in rows_of(command[-1])])
    assert {row.origin for row in with_journal_origins(read_examples(str(command[-1])))} == {"teacher"}


def test_a_teachers_answers_stay_its_own_and_do_not_score_it(teacher, command, tmp_path):
    alambique(*command, "--limit", 30)
    rest, out = write_rows(tmp_path / "rest.jsonl", [{"text": text} for text in TEXTS[30:]]), tmp_path / "all.jsonl"
    result = alambique("label", teacher.url, "--data", command[-1], "--data", rest, "--out", out, "--json").json
    assert result["examples"] is None and [row["answer_origin"] for row in rows_of(out)] == ["teacher"] * 40
    assert next(read_entries(journal_path(out)))["format"] == 2


def test_a_teachers_licence_is_what_its_files_declare(teacher, smollm2):
    assert teacher_licence(open_answerer(str(smollm2), None, "cpu")) == "apache-2.0"
    assert teacher_licence(open_answerer(teacher.url, None, "cpu")) is None


def test_a_gguf_declares_its_licence(llama_cpp, tmp_path):
    writer = GGUFWriter(tmp_path / "teacher.gguf", "llama")
    writer.add_license("llama3.2")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert teacher_licence(open_answerer(str(tmp_path / "teacher.gguf"), None, "cpu")) == "llama3.2"
