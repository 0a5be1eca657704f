"""After `ollama create`, the real Ollama gives a release's greedy answers."""

import itertools
import shutil

import pytest

from alambique import api
from alambique.data.tokens.chat import AnswerEncoder
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.release.gguf.ollama import modelfile
from tests.commands import alambique, sets
from tests.corpora import SUBJECTS, THINGS, write_rows

pytestmark = pytest.mark.outside

# Model-written. Its text would end a Modelfile's quotes, or act as a Go template, if it were not escaped.
AWKWARD_TEMPLATE = (
    "{% if messages[0].role != 'system' %}{{ 'Be \"\"\" {{ .Brief }} \\\\ é\\r\\n' }}{% endif %}"
    "{% for m in messages %}{{ '[' + m.role + ']\\t' + m.content + '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '[assistant]\\t<wait>' }}{% endif %}"
)


def create(ollama, run, out, quant="f16"):
    alambique("release", run, "--version", "1.0.0", "--format", "gguf", "--quant", quant, "--out", out)
    ollama.command("create", run.name, "-f", "Modelfile", folder=out)
    return run.name


def messages(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def test_a_base_model_continues_a_text(ollama, trained, tmp_path):
    name = create(ollama, trained, tmp_path / "release")
    prompts = [f"{subject} vendeu" for subject in SUBJECTS[:3]]
    expected = api.load(trained).generate(prompts, max_tokens=6, temperature=0)
    assert [ollama.post("/api/generate", name, 6, prompt=prompt)["response"] for prompt in prompts] == expected
    assert "temperature" not in ollama.command("show", name, "--parameters")


def test_a_chat_model_gets_its_template_and_stops(ollama, tuned, answers, tmp_path):
    name, encoder = create(ollama, tuned, tmp_path / "release"), AnswerEncoder(Vocabulary.load(tuned / "model"))
    for first, second in itertools.pairwise(answers):
        turns = ("user", first), ("assistant", answers[first]), ("user", second)
        reply = ollama.post("/api/chat", name, 30, messages=messages(*turns))
        assert (reply["message"]["content"], reply["done_reason"]) == (answers[second], "stop")
        assert reply["prompt_eval_count"] == len(encoder.prompt(turns))


def test_any_template_renders_in_ollama_as_in_transformers(ollama, tuned, tmp_path):
    from transformers import PreTrainedTokenizerFast

    from alambique.release.gguf import write_model

    folder = shutil.copytree(tuned / "model", tmp_path / "model")
    write_model(folder, folder / "tiny.gguf", name="tiny", quant="f16")
    (folder / "chat_template.jinja").write_text(AWKWARD_TEMPLATE, encoding="utf-8")
    (folder / "Modelfile").write_text(modelfile(folder, "tiny.gguf", None, greedy=False), encoding="utf-8")
    ollama.command("create", "awkward", "-f", "Modelfile", folder=folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    for turns in ([("user", "{{ a }}")], [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c")]):
        reply = ollama.post("/api/chat", "awkward", 30, messages=messages(*turns), _debug_render_only=True)
        expected = tokenizer.apply_chat_template(messages(*turns), tokenize=False, add_generation_prompt=True)
        assert reply["_debug_info"]["rendered_template"] == expected


def test_a_four_bit_student_answers_each_prompt_alone_and_greedily(ollama, tiny_recipe, tmp_path):
    wanted = {f"{subject}:": f'{{"quer": "{thing}"}}' for subject, thing in zip(SUBJECTS[:4], THINGS, strict=False)}
    rows = [{"prompt": f"{n} {prompt}", "completion": answer} for prompt, answer in wanted.items() for n in range(40)]
    data, run = write_rows(tmp_path / "pairs.jsonl", rows), tmp_path / "student"
    settings = sets("train.quantize=q4_0", "train.batch=16", "train.valid_steps=1000")
    alambique("train", tiny_recipe, "--data", data, "--steps", 100, *settings, "--out", run)
    name = create(ollama, run, tmp_path / "release", "q4_0")
    for prompt, answer in wanted.items():
        turns = ("system", "Be brief."), ("user", "earlier"), ("assistant", "{}"), ("user", f"7 {prompt}")
        assert ollama.post("/api/chat", name, 30, messages=messages(*turns))["message"]["content"] == answer
    assert ollama.command("run", name, f"7 {prompt}").strip() == answer
    assert ["temperature", "0"] in map(str.split, ollama.command("show", name, "--parameters").splitlines())
