"""What `train` says about its rows before the first step."""

import os

import pytest

from alambique.decide.portable import Head, Layout, TooLong
from tests.commands import alambique, refused, sets, summary_of
from tests.corpora import documents, write_rows
from tests.data.conftest import with_template

ROWS = [{"id": n, "system": "Curt", "Pedido": f"{n}+1?", "Saída": n + 1} for n in range(9)]
NAMED = "--column", "question=Pedido", "--column", "answer=Saída"


@pytest.fixture
def train(tiny_recipe, tmp_path):
    return "train", tiny_recipe, *sets("data.context=64"), "--data", write_rows(tmp_path / "a.jsonl", ROWS)


def test_the_columns_and_a_row_are_shown_in_a_dry_run_and_before_the_first_step(train, tmp_path):
    planned = alambique(*train, *NAMED, *sets("tokenizer.chat=true"), "--dry-run", "--json")
    (source,) = planned.json["rows"]
    assert source["columns"] == {"Pedido": "prompt", "Saída": "completion", "system": "system"}
    assert (
        source["unused"] == ["id"] and "user\\n0+1?<|im_end|>\\n<|im_start|>assistant\\n[[1<|im_end|>]]" in planned.err
    )
    said = alambique(*train, *NAMED, "--steps", 1, "--out", tmp_path / "run").err
    assert said.count("unused: id") == 1 and "Curt\\n\\n0+1?\\n\\n[[1<|endoftext|>]]" in said


def test_a_column_that_is_named_in_vain_is_refused(train):
    assert "--column question=Pedido --column answer=" in refused(*train[:-1], _worded(train[-1]), "--dry-run")
    assert "--column options=id: the role options has no use" in refused(
        *train, *NAMED, "--column", "options=id", "--dry-run"
    )


def _worded(path):
    return write_rows(path.with_name("b.jsonl"), [{"Pedido": "um mais um", "Retorno": "dois"}])


def test_a_validation_file_may_have_names_of_its_own(train, tmp_path):
    valid = write_rows(tmp_path / "valid.jsonl", [{"pergunta": "9+1?", "resposta": "10"}])
    said = alambique(*train, *NAMED, "--valid", valid, "--dry-run").err
    assert "validation set valid: prompt=pergunta, completion=resposta" in said


def test_text_that_is_already_rendered_gets_one_warning(tiny_recipe, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [f"<|im_start|>user\n{n}<|im_end|>" for n in range(30)])
    said = alambique("train", tiny_recipe, "--data", data, "--dry-run").err
    assert said.count("holds text with the marker <|im_start|>") == 1 and '{"messages": ' in said


def test_a_folder_with_a_name_that_is_not_utf8_is_trained_on(tiny_recipe, tmp_path):
    try:
        write_rows(tmp_path / "data" / os.fsdecode(b"li\x87\xc6o.jsonl"), documents(20))
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only UTF-8 names")
    alambique("train", tiny_recipe, "--data", tmp_path / "data", "--steps", 1, "--out", tmp_path / "run")
    assert summary_of(tmp_path / "run")["status"] == "finished"


def test_a_huge_state_is_refused_without_being_encoded_whole():
    layout = Layout(with_template(None).backend, Head("joint", 64, 0, 0, 0, 1.0, (1.0, 0.0)))
    with pytest.raises(TooLong, match="takes over 1,048,576 tokens, and the model reads 64"):
        layout.lay_out("chove " * 2_000_000, "", ["a", "b"])
