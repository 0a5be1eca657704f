"""A released model is prompted, and stops, as it was trained to, in transformers and in llama.cpp."""

import json
import re
import shlex
import shutil
from dataclasses import replace

import pytest
import torch
import yaml
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from alambique.backends.llama_server import llama_server, post_json
from alambique.data.rows.documents import Document
from alambique.models.prompting import prompting_of
from alambique.models.resolve import resolve
from alambique.release import gguf, language, staging
from alambique.release.check import expected
from tests import llama_cpp as llama
from tests.commands import alambique, refused, sets
from tests.corpora import documents, write_rows
from tests.environments import link_installed, named_packages, python
from tests.peft_adapters import logits, save_adapter, save_base, with_added_token
from tests.release.gguf_models import byte_level, edit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role + '\\n' + m.content }}<|over|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>{{ 'assistant\\n' }}{% endif %}"
)
ANSWER = '{"ok": true}'
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
CONFIDENCE = {"format": 1, "threshold": 0.875, "share": 0.62, "accuracy": 0.951, "target": 0.95, "n": 1200}
PROMPTS = documents(40, sentences=1)


def release(model, out, *flags, expect=0):
    return alambique("release", model, "--version", "1.0.0", "--out", out, *flags, expect=expect)


def snippets(folder, language):
    return re.findall(rf"```{language}\n(.*?)```", (folder / "README.md").read_text("utf-8"), re.DOTALL)


def run_snippet(folder, monkeypatch):
    monkeypatch.chdir(folder)
    exec(snippets(folder, "python")[0], scope := {})
    return scope


def chat_in_llama_cpp(file, messages):
    with llama_server(file, context=128) as url:
        request = {"messages": messages, "temperature": 0, "max_tokens": 30}
        (choice,) = post_json(url, "/v1/chat/completions", request)["choices"]
    return choice["message"]["content"], choice["finish_reason"]


@pytest.fixture(scope="module")
def chat_base(tmp_path_factory):
    """A base whose template ends a turn with a token that neither it nor llama.cpp knows as an end."""
    folder = tmp_path_factory.mktemp("chat") / "base"
    byte_level().save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE)
    tokenizer.add_tokens(["<|turn|>", "<|over|>"], special_tokens=True)
    return save_base(folder, tokenizer)


def tuned(folder, recipe, base, rows, *settings):
    data = write_rows(folder / "rows.jsonl", rows)
    quick = sets("optimizer.name=adamw", "optimizer.adamw_lr=0.01", "data.context=64", "train.valid_steps=40")
    alambique(
        "train",
        recipe,
        "--base",
        base,
        "--data",
        data,
        "--steps",
        40,
        *quick,
        *sets(*settings),
        "--out",
        folder / "run",
    )
    return folder / "run"


@pytest.fixture(scope="module")
def chat_adapter(tmp_path_factory, tiny_recipe, chat_base):
    rows = [{"messages": [{"role": "user", "content": p}, {"role": "assistant", "content": "Sim."}]} for p in PROMPTS]
    return tuned(tmp_path_factory.mktemp("adapter"), tiny_recipe, chat_base, rows, "lora.targets=all-linear")


@pytest.fixture(scope="module")
def pair_run(tmp_path_factory, tiny_recipe, chat_base):
    rows = [{"prompt": prompt, "completion": ANSWER} for prompt in PROMPTS]
    run = tuned(tmp_path_factory.mktemp("pairs"), tiny_recipe, chat_base, rows)
    (run / "schema.json").write_text(json.dumps(SCHEMA))
    (run / "confidence.json").write_text(json.dumps(CONFIDENCE))
    return run


def test_a_merged_adapter_stops_at_the_end_of_its_turn(tmp_path, monkeypatch, chat_adapter, llama_cpp):
    formats = "--format", "transformers", "--format", "gguf", "--format", "gguf-adapter", "--quant", "f16"
    checks = release(chat_adapter, out := tmp_path / "r", *formats, "--json").json["checks"]
    assert [check["subject"] for check in checks[:3]] == ["model.safetensors", "run-F16.gguf", "run-LoRA.gguf"]
    assert all(check["same"] == check["rows"] > 0 for check in checks)
    messages = [{"role": "user", "content": PROMPTS[0]}]
    assert chat_in_llama_cpp(out / "run-F16.gguf", messages) == ("Sim.", "stop")
    with llama_server(out / "run-F16.gguf", context=128) as url:
        for first in ([], [{"role": "system", "content": "Seja breve."}], [{"role": "developer", "content": "Olá."}]):
            rendered = post_json(url, "/apply-template", {"messages": first + messages})["prompt"]
            assert rendered == f"<|turn|>user\n{PROMPTS[0]}<|over|><|turn|>assistant\n"
    assert ".System" not in (out / "Modelfile").read_text("utf-8")
    scope = run_snippet(out, monkeypatch)
    tokenizer, model = scope["tokenizer"], scope["model"]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**inputs, max_new_tokens=30)[0]).endswith("assistant\nSim.<|over|>")


def test_a_model_that_was_trained_with_system_messages_gets_them(tmp_path, tiny_recipe, chat_base, llama_cpp):
    turns = [(("system", "Breve."), ("user", prompt), ("assistant", "Sim.")) for prompt in PROMPTS]
    rows = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    release(tuned(tmp_path, tiny_recipe, chat_base, rows), out := tmp_path / "r", "--format", "gguf")
    with llama_server(out / "run-Q8_0.gguf", context=128) as url:
        rendered = post_json(url, "/apply-template", {"messages": rows[0]["messages"][:2]})["prompt"]
    assert rendered.startswith("<|turn|>system\nBreve.") and ".System" in (out / "Modelfile").read_text("utf-8")


def test_the_code_for_an_unmerged_adapter_names_its_end_token(tmp_path, monkeypatch, chat_adapter, chat_base):
    shutil.copytree(chat_base, tmp_path / "base")
    release(chat_adapter, tmp_path / "r")
    scope = run_snippet(tmp_path / "r", monkeypatch)
    assert scope["tokenizer"].convert_tokens_to_ids("<|over|>") in scope["model"].generation_config.eos_token_id


@pytest.mark.parametrize("kind", ["transformers", "adapter"])
def test_the_cards_code_runs_with_only_what_the_card_says_to_install(tmp_path, chat_adapter, chat_base, kind):
    shutil.copytree(chat_base, tmp_path / "base")
    release(chat_adapter, out := tmp_path / "r", "--format", kind)
    libraries = link_installed(tmp_path / "lib", *named_packages((out / "README.md").read_text("utf-8")))
    alone = "import importlib.util\nassert not importlib.util.find_spec('gguf')\n"
    assert python(libraries, "-S", "-c", alone + snippets(out, "python")[0], cwd=out) == "Sim.\n"


def test_the_cards_commands_answer_and_stop_in_llama_cpp(tmp_path, monkeypatch, chat_adapter, chat_base, llama_cpp):
    release(chat_adapter, out := tmp_path / "r", "--format", "gguf", "--format", "gguf-adapter")
    gguf.write_model(chat_base, out / "BASE.gguf", name="base", quant="f16")
    monkeypatch.chdir(out)
    merged, unmerged, _ = map(shlex.split, snippets(out, "sh")[0].splitlines())
    for program, *arguments in (merged, unmerged):
        quiet = *llama.QUICK, "--temp", "0", "--no-display-prompt"
        said, _ = llama.run_to("total time", llama_cpp / program, *arguments, *quiet)
        assert said.strip() == "Sim. [end of text]"


def test_a_gguf_adapter_of_the_output_layer_is_checked_on_the_plain_base(tmp_path, llama_cpp):
    base = save_base(tmp_path / "base", tie_word_embeddings=False)
    adapter = save_adapter(tmp_path / "adapter", base, LoraConfig(target_modules=["lm_head", "v_proj"], lora_alpha=64))
    (check,) = release(adapter, tmp_path / "r", "--format", "gguf-adapter", "--json").json["checks"]
    assert check["same"] == check["rows"] == 1


@pytest.mark.parametrize("prompt", ["What does <|over|> mean?", "A menina vendeu limões. " * 40])
def test_rows_that_spell_a_special_token_or_fill_the_context_still_leave_an_answer_to_compare(
    monkeypatch, pair_run, prompt
):
    model = resolve(str(pair_run))
    rows = [Document("", (("user", prompt), ("assistant", ANSWER)), "pair")]
    prompting = replace(prompting_of(model), documents=rows)
    monkeypatch.setattr(expected, "prompting_of", lambda _: prompting)
    monkeypatch.setattr(expected, "MAX_CONTEXT", 64)
    (answer,) = expected.expected_of(model).answers
    assert answer.ids and len(answer.prompt + answer.ids) < 64


def test_a_model_trained_on_pairs_is_never_given_its_bases_template(tmp_path, monkeypatch, pair_run, llama_cpp):
    release(pair_run, out := tmp_path / "r")
    messages = [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": PROMPTS[0]}]
    assert chat_in_llama_cpp(out / "run-Q8_0.gguf", messages) == (ANSWER, "stop")
    assert "bare prompt" in (out / "README.md").read_text("utf-8") and run_snippet(out, monkeypatch)["output"].numel()
    release(shutil.copytree(pair_run / "model", tmp_path / "copy"), tmp_path / "of-copy", "--format", "transformers")
    release(out, tmp_path / "again", "--format", "transformers")
    for folder in (out, tmp_path / "of-copy", tmp_path / "again"):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) == PROMPTS[0]


def test_several_types_with_a_schema_and_a_threshold_give_the_same_bytes_twice(
    tmp_path, monkeypatch, pair_run, llama_cpp
):
    flags = "--format", "gguf", "--quant", "q4_k_m", "--quant", "Q8_0", "--description", "# Lê <b>pedidos</b>"
    printed = release(pair_run, out := tmp_path / "a", *flags).out
    release(pair_run, tmp_path / "b", *flags)
    assert (out / "CHECKSUMS").read_bytes() == (tmp_path / "b" / "CHECKSUMS").read_bytes()
    assert re.search(r"run-Q4_K_M.gguf in llama.cpp .* same answer on \d of \d", printed)
    assert "run-Q4_K_M.gguf" in (out / "Modelfile").read_text("utf-8")
    assert json.loads((out / "schema.json").read_text("utf-8")) == SCHEMA
    card = (out / "README.md").read_text("utf-8")
    assert len(re.findall(r"\| `run-\w+.gguf` \| [\d.]+ \w+ \| [\w ]+ \| \d\.\d{4} \|", card)) == 2
    assert all(fact in card for fact in ("\\# Lê &lt;b&gt;", "of 0.875 or more", "62.0% of 1,200 rows", "95.1%"))
    monkeypatch.chdir(out)
    program, *arguments = shlex.split(snippets(out, "sh")[0].splitlines()[0])
    said, _ = llama.run_to("total time", llama_cpp / program, *arguments, *llama.QUICK, "--no-display-prompt")
    assert isinstance(json.loads(said.replace("[end of text]", ""))["ok"], bool)


def test_a_type_without_a_gguf_is_refused(tmp_path, pair_run):
    flags = "--version", "1.0.0", "--format", "transformers", "--quant", "q8_0", "--out", tmp_path / "r"
    assert "--format gguf" in refused("release", pair_run, *flags)


def spoil_after(monkeypatch, module, name, spoil):
    original = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: (original(*given), spoil(given[-1]))[0])


def drop_merges(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    edit(folder / "tokenizer.json", model=tokenizer["model"] | {"merges": []})


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda folder: edit(folder / "generation_config.json", eos_token_id=0), "does not stop at '<|over|>'"),
        (lambda folder: (folder / "chat_template.jinja").write_text("a" + TEMPLATE), "a chat request gets other"),
        (drop_merges, "a text gets other token ids"),
        (lambda folder: edit(folder / "config.json", rms_norm_eps=1e3), "another greedy answer"),
    ],
)
def test_a_format_that_behaves_otherwise_is_not_released(tmp_path, monkeypatch, chat_adapter, spoil, problem):
    spoil_after(monkeypatch, language, "_write_transformers", spoil)
    assert problem in release(chat_adapter, tmp_path / "r", "--format", "transformers", expect=1).err
    assert not list(tmp_path.iterdir())


def test_a_gguf_that_never_stops_needs_force(tmp_path, monkeypatch, chat_adapter, llama_cpp):
    monkeypatch.setattr(staging, "_generation_config", lambda *_: {"eos_token_id": 0})
    assert "in llama.cpp: it does not stop" in release(chat_adapter, tmp_path / "r", "--format", "gguf", expect=1).err
    release(chat_adapter, tmp_path / "r", "--format", "gguf", "--force")
    assert "run-Q8_0.gguf failed its check in llama.cpp" in (tmp_path / "r" / "README.md").read_text("utf-8")


def test_an_f16_file_without_its_adapter_is_not_released(tmp_path, monkeypatch, chat_adapter, llama_cpp):
    write = gguf.write_gguf_files
    monkeypatch.setattr(gguf, "write_gguf_files", lambda model, source, _, *rest: write(model, source, None, *rest))
    failed = release(chat_adapter, tmp_path / "r", "--format", "gguf", "--quant", "f16", expect=1)
    assert "another greedy answer" in failed.err


def test_an_adapters_own_template_and_end_token_reach_a_merged_release(tmp_path, chat_base):
    adapter = save_adapter(tmp_path / "adapter", chat_base, LoraConfig())
    own = TEMPLATE.replace("<|over|>", "<|turn|>").replace("\\n", ": ")
    (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": own, "eos_token": "<|turn|>"}))
    release(adapter, out := tmp_path / "r", "--format", "transformers")
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert (tokenizer.chat_template, tokenizer.eos_token) == (own, "<|turn|>")
    assert tokenizer.eos_token_id in AutoModelForCausalLM.from_pretrained(out).generation_config.eos_token_id


def test_an_adapter_that_added_a_token_is_released_in_every_format(tmp_path, monkeypatch, llama_cpp):
    base = save_base(tmp_path / "base", tie_word_embeddings=True)
    adapter, wanted = with_added_token(tmp_path / "adapter", base, use_dora=True)
    release(adapter, tmp_path / "merged", "--format", "transformers", "--format", "gguf", "--quant", "f16")
    release(adapter, tmp_path / "alone")
    for folder in ("merged", "alone"):
        scope = run_snippet(tmp_path / folder, monkeypatch)
        assert scope["tokenizer"].eos_token == "<|done|>"
        torch.testing.assert_close(logits(scope["model"]), wanted, atol=2e-4, rtol=0)


def test_the_recipes_licence_labels_the_release(tmp_path, tiny_recipe, corpus):
    alambique("train", tiny_recipe, "--data", corpus, *sets("release.license=mit"), "--out", tmp_path / "run")
    release(tmp_path / "run", out := tmp_path / "r", "--format", "transformers")
    assert yaml.safe_load((out / "README.md").read_text("utf-8").split("---")[1])["license"] == "mit"
    assert "Permission is hereby granted" in (out / "LICENSE").read_text("utf-8")
