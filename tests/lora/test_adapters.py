import json
import re
import shutil

import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM

from alambique.models.load import frozen_model
from alambique.models.resolve import resolve
from alambique.pipeline import plan
from tests.commands import alambique, log_of, refused, sets, summary_of
from tests.conftest import SMOLLM2, SMOLLM2_COMMIT
from tests.corpora import documents, write_rows

FIVE_FILES = ["CHECKSUMS", "LICENSE", "README.md", "adapter_config.json", "adapter_model.safetensors"]


def tune(base, data, out, *settings):
    command = "train", "smollm2-135m-lora", "--base", base, "--data", data, "--steps", 30, "--out", out
    return alambique(*command, *sets("data.context=32", "train.valid_steps=5", "optimizer.adamw_lr=0.01", *settings))


@pytest.fixture
def shouting(tmp_path):
    return write_rows(tmp_path / "gritos.jsonl", [text.upper() for text in documents(12)])


def run_snippet(release, monkeypatch):
    """Execute the card's Python, and return the model that it builds."""
    (code,) = re.findall(r"```python\n(.*?)```", (release / "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(release)
    scope = {}
    exec(code, scope)
    return scope["model"]


def assert_our_logits(model, spec):
    ids = torch.arange(20, 40)[None]
    with torch.no_grad():
        torch.testing.assert_close(
            frozen_model(resolve(str(spec)), torch.device("cpu"))(ids).logits, model(ids).logits, atol=2e-3, rtol=1e-4
        )


def test_the_built_in_recipe_from_conversations_to_a_release_that_peft_loads(tmp_path, monkeypatch, smollm2):
    chats = [
        {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "Sim, senhor."}]}
        for text in [*documents(8, sentences=1), *documents(2, sentences=20)]
    ]
    data, release = write_rows(tmp_path / "a.jsonl", chats), tmp_path / "release"
    valid = write_rows(tmp_path / "valid.jsonl", chats[:1])
    settings = sets("optimizer.adamw_lr=0.003", "data.name=Falas <b>", "data.version=2.10")
    done = alambique(
        "train",
        "smollm2-135m-lora",
        "--data",
        data,
        "--valid",
        valid,
        "--steps",
        3,
        *settings,
        "--out",
        tmp_path / "run",
    )
    assert "Raising data.context from 128" in done.err and all(
        0 < line["loss"] < 20 for line in log_of(tmp_path / "run")
    )
    summary = summary_of(tmp_path / "run")
    assert (summary["parameters"], summary["trainable_parameters"]) == (134_515_008, 30 * 8 * (576 * 3 + 192))

    alambique("release", tmp_path / "run", "--version", "0.1.0", "--out", release)
    assert sorted(file.name for file in release.iterdir()) == FIVE_FILES
    config, card = json.loads((release / "adapter_config.json").read_text()), (release / "README.md").read_text()
    assert (config["base_model_name_or_path"], config["revision"]) == (SMOLLM2, SMOLLM2_COMMIT)
    declared = {
        "base_model": SMOLLM2,
        "base_model_relation": "adapter",
        "library_name": "peft",
        "license": "apache-2.0",
    }
    assert declared.items() <= yaml.safe_load(card.split("---")[1]).items()
    facts = SMOLLM2_COMMIT, "Falas &lt;b&gt;", "2.10", summary["fingerprints"]["data"], "What was changed"
    assert all(fact in card for fact in (*facts, f"{summary['valid_loss']:.4f}", f"{summary['base_valid_loss']:.4f}"))
    assert_our_logits(run_snippet(release, monkeypatch), release)


def test_a_local_base_is_pinned_by_its_files(tmp_path, monkeypatch, trained, shouting):
    base = shutil.copytree(trained, tmp_path / "base")
    tune(base, shouting, tmp_path / "run")
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base / "model"), tmp_path / "run/model")
    assert_our_logits(plain, tmp_path / "run")
    alambique("release", tmp_path / "run", "--version", "0.1.0", "--out", tmp_path / "release")
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in (tmp_path / "release").iterdir())
    assert_our_logits(run_snippet(tmp_path / "release", monkeypatch), tmp_path / "release")

    merged = "--format", "transformers", "--format", "gguf", "--format", "gguf-adapter"
    alambique("release", tmp_path / "run", "--version", "0.1.0", *merged, "--out", tmp_path / "merged")
    assert_our_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), tmp_path / "run")
    assert {file.name for file in (tmp_path / "merged").glob("*.gguf")} == {"run-Q8_0.gguf", "run-LoRA.gguf"}

    weights = base / "model" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\0")
    for adapter in ("run", "release"):
        assert "its own base only" in refused("generate", tmp_path / adapter, "A")


def test_an_adapter_that_never_beat_its_base_needs_force(tmp_path, trained, corpus):
    assert "never beat the base" in tune(trained, corpus, tmp_path / "run", "optimizer.adamw_lr=2").err
    command = "release", tmp_path / "run", "--version", "0.1.0", "--out", tmp_path / "release"
    assert "--force" in alambique(*command, expect=1).err and not (tmp_path / "release").exists()
    alambique(*command, "--force")
    assert "did not improve" in (tmp_path / "release/README.md").read_text()


def test_a_misspelt_target_is_refused(tmp_path, tiny_recipe, trained, corpus):
    command = "train", tiny_recipe, "--base", trained, "--data", corpus, "--dry-run"
    assert "no layer vproj" in refused(*command, *sets("lora.targets=q_proj,vproj"))


@pytest.fixture
def tucano_shape(tmp_path, trained):
    """Tucano's config, with no weights behind it."""
    folder = shutil.copytree(trained / "model", tmp_path / "tucano")
    shape = {"hidden_size": 2560, "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 4}
    shape |= {"intermediate_size": 10240, "vocab_size": 32000, "max_position_embeddings": 4096}
    config = {"model_type": "llama", "torch_dtype": "bfloat16", "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config | shape))
    return folder


def test_tucanos_plan_and_a_machine_too_small_for_it(tmp_path, monkeypatch, tucano_shape, corpus):
    command = "train", "tucano-2b4-lora", "--base", tucano_shape, "--data", corpus, "--out", tmp_path / "run"
    planned = alambique(*command, "--dry-run", "--json").json
    assert (planned["parameters"], planned["trainable_parameters"]) == (2_444_618_240, 1_597_440)
    monkeypatch.setattr(plan, "free_memory", lambda _: 3e9)
    assert "of memory" in refused(*command) and not (tmp_path / "run").exists()


def test_tucano_in_int8_is_planned_with_one_copy_only_where_memory_is_short_and_our_kernel_runs(
    monkeypatch, tucano_shape, corpus
):
    command = "train", "tucano-2b4-lora", "--base", tucano_shape, "--data", corpus, "--device", "cpu", "--dry-run"

    monkeypatch.setattr(plan, "process_memory", lambda _: 0)  # Earlier tests have grown this process.

    def planned(our_kernel, free):
        monkeypatch.setattr(plan, "beats_onednn", lambda: our_kernel)
        monkeypatch.setattr(plan, "free_memory", lambda _: free)
        return alambique(*command, *sets("lora.frozen=int8"), "--json").json["memory_bytes"]

    assert 2_444_618_240 < planned(True, 5e9) < 4e9
    assert planned(True, 8e9) == planned(False, 8e9) > 2 * 2_444_618_240


def test_tucanos_lowest_version_is_checked_before_training(tmp_path):
    (tmp_path / "r.toml").write_text(alambique("recipes", "tucano-2b4-lora").out)
    assert "0.1.0" in refused(
        "release", tmp_path / "r.toml", "--version", "0.0.9", "--out", tmp_path / "x", "--dry-run"
    )


def test_text_that_becomes_unk_is_warned_of(tmp_path, trained, shouting):
    base = shutil.copytree(trained / "model", tmp_path / "base")
    tokenizer = json.loads((base / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["<unk>"] = tokenizer["model"]["vocab"].pop("X")
    tokenizer["model"]["vocab"]["<gone>"] = tokenizer["model"]["vocab"].pop("U")
    tokenizer["model"]["unk_token"] = "<unk>"
    (base / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "tokens are <unk>" in tune(base, shouting, tmp_path / "run").err


def test_a_dry_run_refuses_examples_that_cannot_train(tmp_path, tiny_recipe, trained):
    command = "train", tiny_recipe, "--base", trained, "--dry-run", "--data"
    long = [{"prompt": text, "completion": "sim"} for text in documents(5, sentences=9)]
    assert "Raise data.context" in refused(*command, write_rows(tmp_path / "a.jsonl", long))
    chats = [{"messages": [{"role": "assistant", "content": text}]} for text in documents(5)]
    assert "no chat template" in refused(*command, write_rows(tmp_path / "b.jsonl", chats), *sets("lora.rank=2"))
