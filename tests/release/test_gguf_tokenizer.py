"""llama.cpp splits text, and stops, as tokenizer.json and the files around it say."""

import copy

import numpy as np
import pytest
import torch
from gguf import GGUFReader

from alambique.errors import InputError
from alambique.release.gguf import check_exportable, write_model
from tests import llama_cpp as llama
from tests.commands import alambique
from tests.release.gguf_models import (
    ASCII_CAPITALS,
    AWKWARD,
    CORPUS,
    PROSE,
    byte_level,
    edit,
    logit_error,
    save,
    save_family,
    sentencepiece,
    sharp_model,
)


def saved(tmp_path, tokenizer):
    return save(tmp_path / "model", sharp_model("llama", tokenizer), tokenizer)


def export(folder):
    write_model(folder, folder / "tiny.gguf", name="tiny", quant="f16")
    return folder / "tiny.gguf"


def metadata(gguf, key):
    return GGUFReader(gguf).fields[f"tokenizer.{key}"].contents()


@pytest.mark.parametrize("name", ["qwen2", "llama-bpe", "dbrx", "gpt-2", "gpt-4o", "tekken"])
def test_byte_level_ids_match(llama_cpp, tmp_path, caplog, name):
    tokenizer = copy.deepcopy(byte_level(name))
    tokenizer.add_tokens(["<ação>"])
    gguf = export(saved(tmp_path, tokenizer))
    text = (ASCII_CAPITALS if "ÁGUA" in caplog.text else AWKWARD) + "<|endoftext|>uma <ação> " + CORPUS
    assert metadata(gguf, "ggml.pre") == name
    assert metadata(gguf, "ggml.bos_token_id") == metadata(gguf, "ggml.eos_token_id") == 0
    assert llama.tokenize(llama_cpp, gguf, text) == tokenizer.encode(text)


@pytest.mark.parametrize("byte_fallback", [True, False])
@pytest.mark.parametrize("form", ["prepend", "first", "always", "never", "gemma"])
def test_sentencepiece_ids_match(llama_cpp, tmp_path, form, byte_fallback):
    tokenizer = sentencepiece(form, byte_fallback)
    text = CORPUS + (AWKWARD if byte_fallback else "") + ("" if form == "first" else "</s>depois")
    assert llama.tokenize(llama_cpp, export(saved(tmp_path, tokenizer)), text) == tokenizer.encode(text)


@pytest.mark.parametrize("tied", [False, True])
def test_without_byte_fallback_a_strange_character_does_not_abort_llama_cpp(llama_cpp, tmp_path, caplog, tied):
    tokenizer = sentencepiece("prepend", False)
    model = sharp_model("llama", tokenizer, tie_word_embeddings=tied)
    gguf = export(save(tmp_path / "model", model, tokenizer))
    assert "byte fallback" in caplog.text

    found = llama.logits(llama_cpp, gguf, PROSE + "🙂 e")
    own, appended = found[: len(tokenizer)], found[len(tokenizer) :]
    assert appended == pytest.approx(np.full(256, own.mean()), abs=0.01)
    if not tied:  # each of the emoji's four bytes reads as <unk>
        expected = model(torch.tensor([tokenizer.encode(PROSE + "🙂🙂🙂🙂 e")])).logits[0, -1]
        assert own == pytest.approx(expected.detach().numpy(), abs=0.05)


def test_generation_stops_at_every_end_token(llama_cpp, tmp_path):
    tokenizer = byte_level()
    folder = saved(tmp_path, tokenizer)
    first = int(llama.logits(llama_cpp, export(folder), PROSE).argmax())
    stopped = tokenizer.decode([first])
    assert llama.greedy(llama_cpp, export(folder), PROSE, 4).removeprefix(stopped)
    for ends in ([0, first], [0, 5, first]):
        edit(folder / "generation_config.json", eos_token_id=ends)
        assert llama.greedy(llama_cpp, export(folder), PROSE, 4) == stopped
    edit(folder / "generation_config.json", eos_token_id=[0, 5, 6, 7])
    with pytest.raises(InputError, match="three end tokens"):
        check_exportable(folder)


@pytest.mark.parametrize("name", ["delphi3", "my-Phi-3", "modern-bert"])
def test_the_name_does_not_change_how_llama_cpp_splits_text(llama_cpp, tmp_path, name):
    tokenizer, text = copy.deepcopy(byte_level()), "um [MASK] dois"
    tokenizer.add_tokens(["[MASK]"], special_tokens=True)
    write_model(saved(tmp_path, tokenizer), gguf := tmp_path / "tiny.gguf", name=name, quant="f16")
    assert llama.tokenize(llama_cpp, gguf, text) == tokenizer.encode(text)


def test_only_gemmas_image_token_may_lie_past_the_embedding(llama_cpp, tmp_path):
    folder, model, tokenizer = save_family(tmp_path / "gemma", "gemma 3")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    with pytest.raises(InputError, match="has only"):
        check_exportable(folder)
    edit(folder / "tokenizer_config.json", image_token="<image_soft_token>")
    alambique("release", folder, "--version", "1.0.0", "--license", __file__, "--out", tmp_path / "r")
    assert logit_error(llama_cpp, export(folder), model, tokenizer) < 0.01


def test_the_chat_template_comes_from_either_file(tmp_path):
    folder = saved(tmp_path, byte_level())
    edit(folder / "tokenizer_config.json", chat_template="inline")
    assert metadata(export(folder), "chat_template") == "inline"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    edit(folder / "tokenizer_config.json", chat_template=named)
    assert [metadata(export(folder), key) for key in ("chat_template", "chat_template.tool_use")] == ["plain", "tools"]
    (folder / "chat_template.jinja").write_text("olá", encoding="utf-8")
    assert metadata(export(folder), "chat_template") == "olá"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"pre_tokenizer": {"type": "Whitespace"}}, "Whitespace"),
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}}, "add_prefix_space"),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}, "WordLevel"),
        ({"post_processor": {"type": "BertProcessing", "cls": ["a", 3], "sep": ["b", 4]}}, "post_processor"),
        ({"model": None}, "not a valid tokenizer"),
    ],
)
def test_an_unknown_pipeline_is_refused_by_name(tmp_path, changes, named):
    folder = saved(tmp_path, byte_level())
    edit(folder / "tokenizer.json", **changes)
    with pytest.raises(InputError, match=named):
        check_exportable(folder)
