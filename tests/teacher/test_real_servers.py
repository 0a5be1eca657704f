"""`label` against the real Ollama and llama-server, and a real chat template, with a model that was trained here."""

import shutil

import pytest

from alambique import api
from alambique.backends.llama_server import llama_server
from tests.commands import alambique, sets
from tests.corpora import write_rows
from tests.teacher.outputs import TEXTS, rows_of

pytestmark = pytest.mark.outside

ROWS = [{"text": text} for text in (TEXTS[0], " ".join(TEXTS), TEXTS[1])]  # The second is past the context.


@pytest.fixture(scope="module")
def agreeable(tmp_path_factory, tiny_recipe):
    """A chat model with a context of 256 tokens, which says "Sim." to everything."""
    folder = tmp_path_factory.mktemp("agreeable")
    chats = [{"messages": [{"role": "user", "content": t}, {"role": "assistant", "content": "Sim."}]} for t in TEXTS]
    settings = sets("tokenizer.chat=true", "data.context=256")
    data = write_rows(folder / "chats.jsonl", chats)
    alambique("train", tiny_recipe, "--data", data, "--steps", 60, *settings, "--out", folder / "sim")
    return folder / "sim"


def answers(out):
    return [(row["text"], row["completion"]) for row in rows_of(out)]


@pytest.fixture(scope="module")
def released(agreeable):
    out = agreeable.with_name("release")
    alambique("release", agreeable, "--version", "1.0.0", "--format", "gguf", "--quant", "f16", "--out", out)
    return out


def test_a_prompt_that_ollama_cuts_is_set_aside(ollama, released, tmp_path):
    ollama.command("create", "sim", "-f", "Modelfile", folder=released)
    api.label(ollama.url, api_model="sim", data=ROWS, out=tmp_path / "out.jsonl")
    assert answers(tmp_path / "out.jsonl") == [(TEXTS[0], "Sim."), (TEXTS[1], "Sim.")]
    assert "only a part of the prompt" in rows_of(tmp_path / "out.jsonl.set-aside")[0]["reply"]


def test_llama_server_is_held_to_labels_and_refuses_only_the_long_row(released, llama_cpp, tmp_path):
    with llama_server(next(released.glob("*.gguf")), 2, 256) as url:
        free = api.label(url, data=ROWS, out=tmp_path / "free.jsonl")
        api.label(url, data=ROWS[:1], labels="a,b", out=tmp_path / "held.jsonl")
    assert answers(tmp_path / "free.jsonl") == [(TEXTS[0], "Sim."), (TEXTS[1], "Sim.")] and free["requests"] == 3
    assert rows_of(tmp_path / "held.jsonl")[0]["label"] in ("a", "b")


def test_a_local_template_without_a_system_role_still_answers(agreeable, tmp_path):
    model = shutil.copytree(agreeable / "model", tmp_path / "m", ignore=shutil.ignore_patterns("alambique.*"))
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
    template = model / "chat_template.jinja"
    template.write_text(refusal + template.read_text("utf-8"), "utf-8")
    result = api.label(model, data=ROWS[::2], system="Oi.", max_requests=1, out=tmp_path / "out.jsonl")
    assert answers(tmp_path / "out.jsonl") == [(TEXTS[0], "Sim.")] and result["not_asked"] == 1
