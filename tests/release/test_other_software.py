"""What a card tells its reader to run gives the model's own answers, in the real llama.cpp and Ollama."""

import copy
import itertools
import json
import shlex
import signal
import subprocess
import sys

import jsonschema
import pytest

from alambique.backends.llama_server import llama_server, post_json
from alambique.release import gguf
from alambique.release.gguf import files
from tests import llama_cpp as llama
from tests.commands import alambique, sets
from tests.corpora import write_rows
from tests.release.gguf_models import byte_level, save, sentencepiece, sharp_model
from tests.release.test_prompting import release, snippets

# Model-written. The optional key comes before a required one.
TEXT = {"type": "string"}
SCHEMA = {
    "type": "object",
    "properties": {"intenção": TEXT, "urgência": TEXT, "endereço": TEXT},
    "required": ["intenção", "endereço"],
    "additionalProperties": False,
}
WANTED = {
    "a fatura veio errada": '{"intenção": "cobrança", "endereço": "capital"}',
    "é para já, socorro": '{"intenção": "manutenção", "urgência": "máxima", "endereço": "sertão"}',
}


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accents")
    rows = [{"prompt": f"{n} {prompt}", "completion": answer} for prompt, answer in WANTED.items() for n in range(90)]
    shape = sets("model.hidden=64", "model.layers=2", "model.ffn=64", "data.context=64", "data.valid_tokens=300")
    data = write_rows(folder / "rows.jsonl", rows)
    alambique("train", "task-student", "--data", data, "--steps", 120, *shape, "--out", folder / "aluno")
    (folder / "aluno" / "schema.json").write_text(json.dumps(SCHEMA))
    return folder / "aluno"


def card_of(folder):
    return (folder / "README.md").read_text("utf-8")


def test_accents_and_optional_keys_survive_every_command(tmp_path, monkeypatch, student, llama_cpp, ollama):
    checks = release(student, out := tmp_path / "r", "--json").json["checks"]
    assert checks[-1] == {"subject": "Modelfile", "runtime": "Ollama", "rows": 4, "same": 4, "problem": None}
    monkeypatch.chdir(out)
    completion, server = map(shlex.split, snippets(out, "sh")[0].splitlines())
    create, run = map(shlex.split, snippets(out, "sh")[1].splitlines())
    assert completion[-2:] == server[-2:] == ["--json-schema-file", "schema.json"]
    ollama.command(*create[1:])
    with llama_server(out / server[2], options=server[3:]) as url:
        for prompt, answer in ((f"7 {prompt}", answer) for prompt, answer in WANTED.items()):
            arguments = [prompt if word == "your prompt" else word for word in completion[1:]]
            said, _ = llama.run_to("total time", llama_cpp / completion[0], *arguments, *llama.QUICK)
            assert said.strip() == f"{prompt}{answer} [end of text]"
            assert ollama.command(*run[1:], prompt).strip() == answer
            messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
            assert "brief" not in post_json(url, "/apply-template", {"messages": messages})["prompt"]
            reply = post_json(url, "/v1/chat/completions", {"messages": messages})
            assert reply["choices"][0]["message"]["content"] == answer
            assert ollama.post("/api/chat", run[2], 40, messages=messages)["message"]["content"] == answer


def test_a_schema_that_spoils_answers_is_not_advised(tmp_path, monkeypatch, student, llama_cpp):
    monkeypatch.setattr(gguf, "in_written_order", lambda schema: schema)
    assert "turns a right answer into a wrong one" in release(student, tmp_path / "r").err
    assert "--json-schema-file" not in card_of(tmp_path / "r")


def test_the_restated_schema_accepts_the_same_values():
    nested = {"$defs": {"one": SCHEMA}, "anyOf": [{"type": "array", "items": SCHEMA}, {"$ref": "#/$defs/one"}]}
    restated = gguf.in_written_order(nested)
    assert restated["anyOf"][0]["items"]["required"] == restated["$defs"]["one"]["required"] == ["intenção"]
    assert gguf.in_written_order(restated) == restated
    before, after = map(jsonschema.Draft202012Validator, (nested, restated))
    objects = [dict.fromkeys(keys, "") for n in range(4) for keys in itertools.combinations(SCHEMA["properties"], n)]
    values = [*objects, *([each] for each in objects)]
    assert list(map(before.is_valid, values)) == list(map(after.is_valid, values))


def with_accented_token():
    tokenizer = copy.deepcopy(byte_level())
    tokenizer.add_tokens(["Era uma vez, em São"])
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "cause"), [(sentencepiece, "splitting text"), (with_accented_token, "not ASCII")]
)
def test_a_model_that_ollama_would_misread_has_no_modelfile(tmp_path, tokenizer, cause):
    model = save(tmp_path / "model", sharp_model("qwen3", tokenizer()), tokenizer())
    assert cause in release(model, out := tmp_path / "r", "--format", "gguf", "--license", __file__).err
    assert not (out / "Modelfile").exists() and "ollama run" not in card_of(out)


def test_the_check_finds_what_ollama_misreads_by_itself(tmp_path, monkeypatch, ollama):
    monkeypatch.setattr(files, "ollama_fault", lambda _: None)
    model = save(tmp_path / "model", sharp_model("qwen3", sentencepiece()), sentencepiece())
    said = release(model, out := tmp_path / "r", "--format", "gguf", "--license", __file__).err
    assert "because in Ollama a prompt of" in said
    assert not (out / "Modelfile").exists() and "ollama run" not in card_of(out)
    alambique("verify", out)


INTERRUPTED_AT_FORK = """
import os, signal
from alambique.cli.main import main
os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
main()
"""


def test_ctrl_c_while_the_check_starts_a_server_ends_the_release(tmp_path, student, llama_cpp):
    command = [
        sys.executable,
        "-c",
        INTERRUPTED_AT_FORK,
        "release",
        student,
        "--version",
        "1.0.0",
        "--out",
        tmp_path / "r",
    ]
    done = subprocess.run(
        command, capture_output=True, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    assert done.returncode == 130 and "Traceback" not in done.stderr and not list(tmp_path.iterdir())
