"""Merged weights and --lora files compute what peft computes."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from alambique.errors import InputError
from alambique.release import weights
from alambique.release.gguf import write_adapter, write_model
from tests import llama_cpp as llama
from tests.release.gguf_models import byte_level, edit, greedy, logit_error, save, sentencepiece, sharp_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PATTERNS = {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"1\.self_attn\.q_proj": 3}}


def adapt(tmp_path, model, tokenizer, **settings):
    """Save `model` and a random adapter on it; return the two folders and peft's adapted model."""
    base = save(tmp_path / "base", model, tokenizer)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]} | settings)
    adapted = get_peft_model(model.float(), config).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path / "adapter")
    return base, tmp_path / "adapter", adapted


@pytest.mark.parametrize(
    ("kind", "byte_fallback", "settings"),
    [
        ("llama", True, {}),
        ("llama", True, {"target_modules": "all-linear", **PATTERNS}),
        ("llama", False, {"target_modules": ["k_proj", "lm_head"]}),
        ("qwen2", True, {"target_modules": "all-linear"}),
        ("qwen3", True, {"target_modules": "all-linear"}),
    ],
)
def test_llama_cpp_matches_peft_merged_and_with_lora(llama_cpp, tmp_path, kind, byte_fallback, settings):
    tokenizer = sentencepiece("prepend", byte_fallback)
    base, adapter, adapted = adapt(tmp_path, sharp_model(kind, tokenizer), tokenizer, **settings)
    plain, merged, q8_0, lora = (tmp_path / f"{name}.gguf" for name in ("plain", "merged", "q8_0", "lora"))
    write_model(base, plain, name="tiny", quant="f16")
    write_model(base, merged, name="tiny", quant="f16", adapter=adapter)
    write_model(base, q8_0, name="tiny", quant="q8_0", adapter=adapter)
    write_adapter(base, adapter, lora, name="tiny")

    assert logit_error(llama_cpp, plain, adapted, tokenizer) > 0.2
    assert logit_error(llama_cpp, merged, adapted, tokenizer) < 0.01
    assert logit_error(llama_cpp, plain, adapted, tokenizer, lora=lora) < 0.01
    assert logit_error(llama_cpp, q8_0, adapted, tokenizer) < 0.1
    assert tmp_path.name.encode() not in lora.read_bytes()
    if not byte_fallback:  # random bytes have no agreed spelling as text
        expected = greedy(adapted, tokenizer, "O alambique", 12)
        assert llama.greedy(llama_cpp, merged, "O alambique", 12) == expected
        assert llama.greedy(llama_cpp, plain, "O alambique", 12, lora) == expected


@pytest.mark.parametrize("shard_bytes", [weights.SHARD_BYTES, 50_000])
@pytest.mark.parametrize(
    ("dtype", "tied", "settings"),
    [
        (torch.bfloat16, True, {"target_modules": "all-linear", **PATTERNS}),
        (torch.float32, False, {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["model.norm"]}),
    ],
)
def test_a_merged_folder_holds_what_peft_merges(tmp_path, monkeypatch, shard_bytes, dtype, tied, settings):
    monkeypatch.setattr(weights, "SHARD_BYTES", shard_bytes)
    model = sharp_model("llama", byte_level(), tie_word_embeddings=tied).to(dtype)
    base, adapter, adapted = adapt(tmp_path, model, byte_level(), **settings)
    edit(base / "config.json", _name_or_path=str(base))
    out = tmp_path / "out"
    out.mkdir()
    weights.write_merged(base, adapter, out)

    expected = adapted.merge_and_unload().to(dtype).state_dict()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(out).state_dict(), expected)
    assert (out / "model.safetensors.index.json").exists() == (shard_bytes == 50_000)
    assert str(tmp_path) not in (out / "config.json").read_text()


@pytest.mark.parametrize(
    "changes", [{"use_dora": True}, {"lora_bias": True}, {"init_lora_weights": "pissa"}, {"peft_type": "IA3"}]
)
def test_an_adapter_that_is_not_plain_lora_is_refused_by_name(tmp_path, changes):
    base, adapter, _ = adapt(tmp_path, sharp_model("llama", byte_level()), byte_level())
    edit(adapter / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=next(iter(changes))):
        weights.merged_tensors(base, adapter)


@pytest.mark.parametrize("other", [{"num_hidden_layers": 1}, {"num_key_value_heads": 4}])
def test_an_adapter_for_another_shape_is_refused(tmp_path, other):
    _, adapter, _ = adapt(tmp_path, sharp_model("llama", byte_level()), byte_level())
    base = save(tmp_path / "other", sharp_model("llama", byte_level(), **other), byte_level())
    with pytest.raises(InputError, match="its own base"):
        weights.merged_tensors(base, adapter)


@pytest.mark.parametrize(
    ("tied", "settings", "named"),
    [
        (True, {"target_modules": ["lm_head"]}, "ties the embedding"),
        (False, {"target_modules": ["embed_tokens"]}, "embed_tokens"),
        (False, {"modules_to_save": ["lm_head"]}, "lm_head"),
    ],
)
def test_what_a_lora_file_cannot_hold_is_refused(tmp_path, tied, settings, named):
    model = sharp_model("llama", byte_level(), tie_word_embeddings=tied)
    base, adapter, _ = adapt(tmp_path, model, byte_level(), **settings)
    with pytest.raises(InputError, match=named):
        write_adapter(base, adapter, tmp_path / "lora.gguf", name="tiny")
