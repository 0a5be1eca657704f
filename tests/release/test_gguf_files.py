"""A release's GGUF files: their types, their bytes, and their measured loss."""

import os

import numpy as np
import pytest
import torch
from gguf import GGUFReader
from transformers import AutoModelForCausalLM

from alambique.errors import InputError
from alambique.models.resolve import resolve
from alambique.release.gguf import card_section, choose_quants, write_gguf_files, write_model
from alambique.release.gguf.loss import compare, predict
from tests.release.gguf_models import CORPUS, byte_level, save, sharp_model


def write(model, out, *quants):
    out.mkdir()
    found = resolve(str(model))
    return write_gguf_files(found, found.folder, None, out, "tiny", quants)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_run_gives_every_type_with_its_loss_and_the_same_bytes_again(llama_cpp, trained, tmp_path):
    files = write(trained, tmp_path / "first", "f16", "q8_0", "q4_0", "q4_k_m", "q5_k_m", "iq4_nl")
    f16, q8_0, q4_0, q4_k_m, _, iq4_nl = files
    assert f16.size > q8_0.size > q4_k_m.size > q4_0.size
    assert 0 == f16.loss.kl <= q8_0.loss.kl < q4_0.loss.kl < 0.1
    assert "divides by 256" in q4_k_m.fallback and "Q5_0" in q4_k_m.fallback and not q4_0.fallback
    stored = GGUFReader(tmp_path / "first" / iq4_nl.name)
    assert "IQ4_NL" in {tensor.tensor_type.name for tensor in stored.tensors}
    assert stored.fields["quantize.imatrix.entries_count"].contents() == 14
    assert f"| {q4_0.loss.kl:.4f} |" in "\n".join(card_section(files, "tiny", True))

    assert write(trained, tmp_path / "second", "iq4_nl") == [iq4_nl]
    first, second = contents(tmp_path / "first"), contents(tmp_path / "second")
    assert second.keys() == {iq4_nl.name, "Modelfile"} and first[iq4_nl.name] == second[iq4_nl.name]
    assert not any(tmp_path.name.encode() in content for content in first.values())


def test_a_model_without_a_run_uses_text_that_it_wrote(llama_cpp, tmp_path):
    model = sharp_model("llama", byte_level(), hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1)
    (file,) = write(save(tmp_path / "model", model, byte_level()), tmp_path / "out", "q4_k_m")
    kinds = {tensor.tensor_type.name for tensor in GGUFReader(tmp_path / "out" / file.name).tensors}
    assert "Q4_K" in kinds and not file.fallback
    assert file.loss.kl > 0 and "the model wrote" in file.measured


@torch.no_grad()
def test_the_measured_loss_is_the_kl_divergence_that_transformers_gives(llama_cpp, tmp_path):
    tokenizer, folders = byte_level(), [tmp_path / "full", tmp_path / "changed"]
    model = sharp_model("granite", tokenizer, logits_scaling=2.0, attention_multiplier=0.25)
    save(folders[0], model, tokenizer)
    model.model.layers[1].mlp.down_proj.weight *= 0.7
    save(folders[1], model, tokenizer)
    ids = np.array(tokenizer.encode(CORPUS[:400]))
    rows, predictions, expected = [(ids[:-1], np.where(np.arange(len(ids) - 1) < 10, -100, ids[1:]))], [], []
    for folder in folders:
        write_model(folder, folder / "tiny.gguf", name="tiny", quant="f16")
        predictions.append(predict(folder / "tiny.gguf", rows, logit_scale=2.0))
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor(ids[None, :-1])).logits[0, 10:]
        expected.append(logits.double().log_softmax(1))
    loss = compare(*predictions)
    assert loss.tokens == len(ids) - 11
    assert loss.kl == pytest.approx(float((expected[0].exp() * (expected[0] - expected[1])).sum(1).mean()), rel=0.03)


def test_without_llama_cpp_eight_bits_work_and_four_say_how_to_install_it(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    model = resolve(str(trained))
    assert choose_quants(model, []) == ["q8_0"]
    assert write(trained, tmp_path / "out", "q8_0")[0].loss is None
    with pytest.raises(InputError, match=r"conda-forge llama\.cpp"):
        choose_quants(model, ["q8_0", "q4_k_m"])
