"""A GGUF computes in llama.cpp what its folder computes in transformers."""

import json
import subprocess
import sys

import pytest
import torch
from gguf import GGUFReader
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from alambique.errors import InputError
from alambique.release.gguf import check_exportable, write_model
from tests import llama_cpp as llama
from tests.release.gguf_models import AWKWARD, CORPUS, PROSE, byte_level, edit, greedy, logit_error, save, sharp_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "qwen3 tied, wide heads": ("qwen3", {"tie_word_embeddings": True, "head_dim": 32}),
    "qwen3 yarn": ("qwen3", {"rope_parameters": YARN | {"rope_theta": 1e6}}),
    "qwen2 padded": ("qwen2", {"vocab_size": 768, "rms_norm_eps": 0.01}),
    "qwen2 yarn with its own gain": ("qwen2", {"rope_parameters": YARN | {"attention_factor": 0.8}}),
    "llama biased, wide heads": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}}),
    "llama llama3": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
    "llama yarn mscale": ("llama", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
}


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "model", sharp_model("qwen3", byte_level()), byte_level())


def export(folder, quant="f16"):
    out = folder.with_name(f"{folder.name}-{quant}.gguf")
    write_model(folder, out, name="tiny", quant=quant)
    return out


@pytest.mark.parametrize(("kind", "settings"), VARIANTS.values(), ids=VARIANTS)
def test_logits_match_transformers(llama_cpp, tmp_path, kind, settings):
    model = sharp_model(kind, byte_level(), **settings)
    gguf = export(save(tmp_path / "model", model, byte_level()))
    assert logit_error(llama_cpp, gguf, model, byte_level()) < 0.01


def test_a_trained_model_keeps_its_greedy_text_and_its_perplexity(llama_cpp, tmp_path):
    tokenizer = byte_level()
    model = sharp_model("qwen3", tokenizer, tie_word_embeddings=True, initializer_range=0.02)
    ids = torch.tensor(tokenizer.encode(CORPUS))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(80):
        rows = ids.unfold(0, 64, 1)[torch.randint(4000, (8,))]
        model(rows, labels=rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = save(tmp_path / "model", model, tokenizer)
    f16, q8_0 = export(folder), export(folder, "q8_0")

    expected = greedy(model, tokenizer, "O alambique de", 40)
    assert len(set(expected.split())) > 10
    assert llama.greedy(llama_cpp, f16, "O alambique de", 40) == expected
    exact, quantised = (llama.perplexity(llama_cpp, file, CORPUS, context=64, chunks=60) for file in (f16, q8_0))
    assert exact < len(tokenizer) / 10
    assert quantised == pytest.approx(exact, rel=0.01)


def test_smollm2_keeps_its_ids_its_greedy_text_and_its_perplexity(llama_cpp, smollm2, tmp_path):
    f16, q8_0 = tmp_path / "f16.gguf", tmp_path / "q8_0.gguf"
    write_model(smollm2, f16, name="smol", quant="f16")
    write_model(smollm2, q8_0, name="smol", quant="q8_0")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(smollm2)  # AutoTokenizer would drop the Digits step
    model = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    chat = [{"role": "user", "content": "O que é um alambique?"}]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

    assert llama.tokenize(llama_cpp, f16, prompt + AWKWARD) == tokenizer.encode(prompt + AWKWARD)
    assert llama.greedy(llama_cpp, f16, prompt, 16) == greedy(model, tokenizer, prompt, 16)
    exact, quantised = (llama.perplexity(llama_cpp, file, CORPUS[20 * len(PROSE) :]) for file in (f16, q8_0))
    assert quantised == pytest.approx(exact, rel=0.01)


def test_rows_that_do_not_divide_by_32_stay_f16(llama_cpp, tmp_path):
    model = sharp_model("qwen3", byte_level(), intermediate_size=100)
    gguf = export(save(tmp_path / "model", model, byte_level()), "q8_0")
    kinds = {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(gguf).tensors}
    assert [kinds[f"blk.0.ffn_{part}.weight"] for part in ("up", "down", "norm")] == ["Q8_0", "F16", "F32"]
    assert logit_error(llama_cpp, gguf, model, byte_level()) < 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_bytes_do_not_depend_on_place_shards_dtype_or_config_spelling(tmp_path, dtype):
    model = sharp_model("llama", byte_level(), rope_parameters=YARN | {"rope_theta": 500.0}).to(dtype)
    old = save(tmp_path / "old", model, byte_level(), max_shard_size="50kB")
    new = save(tmp_path / "new", model.float(), byte_level())
    config = json.loads((old / "config.json").read_bytes())
    scaling = config.pop("rope_parameters")
    scaling["type"] = scaling.pop("rope_type")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling, "_name_or_path": str(old)}
    (old / "config.json").write_text(json.dumps(config))

    written = export(old, "q8_0").read_bytes()
    assert written == export(new, "q8_0").read_bytes()
    assert tmp_path.name.encode() not in written


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"attention_bias": True}, "attention_bias"),
        ({"model_type": "qwen2", "head_dim": 32}, "head_dim"),
        ({"use_sliding_window": True, "sliding_window": 8, "layer_types": ["sliding_attention"] * 2}, "sliding"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": LLAMA3}, "llama3"),
        ({"rope_parameters": YARN | {"beta_fast": 8}}, "beta_fast"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"vocab_size": 300}, "300 rows"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_by_name(folder, changes, named):
    edit(folder / "config.json", **changes)
    with pytest.raises(InputError, match=named):
        check_exportable(folder)


@pytest.mark.parametrize("changes", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"intermediate_size": 32}])
def test_weights_that_disagree_with_the_config_are_refused(folder, changes):
    edit(folder / "config.json", **changes)
    with pytest.raises(InputError, match=r"model\.layers"):
        export(folder)


def test_a_cut_weights_file_is_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(InputError, match=r"model\.safetensors"):
        export(folder)


@pytest.mark.parametrize(("value", "named"), [(float("nan"), "NaN"), (-1e5, "F16")])
def test_a_weight_that_cannot_be_stored_leaves_no_file(tmp_path, value, named):
    model = sharp_model("qwen3", byte_level())
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = value
    with pytest.raises(InputError, match=named):
        export(save(tmp_path / "model", model, byte_level()))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_checking_needs_neither_weights_nor_torch(folder):
    (folder / "model.safetensors").unlink()
    script = (
        "import sys, pathlib; from alambique.release.gguf import check_exportable;"
        "check_exportable(pathlib.Path(sys.argv[1])); assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, folder], check=True)
