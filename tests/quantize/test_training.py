"""`train.quantize` trains on the very weights that the GGUF holds."""

import copy
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from gguf import GGUFReader, dequantize
from transformers import AutoModelForCausalLM

from alambique.data.tokens.batches import Batch
from alambique.kernels.fast import speed_up
from alambique.models.resolve import resolve
from alambique.quantize.layerwise import round_layers
from alambique.quantize.training import find_matrices, train_scales, train_weights
from alambique.release.gguf import choose_quants, write_gguf_files, write_model
from alambique.release.gguf.architecture import read_architecture
from alambique.release.gguf.layout import find_slots
from alambique.release.weights import list_tensors
from alambique.trainer.objective import CrossEntropy
from tests.commands import alambique, log_of, refused, sets, summary_of, weights_of
from tests.release.gguf_models import CORPUS, byte_level, edit, save, save_family, sharp_model

CPU = torch.device("cpu")


def rows(count):
    ids = np.array(byte_level().encode(CORPUS[-6000:])) % 500
    return [(ids[40 * n : 40 * n + 30 + n], ids[40 * n + 1 : 40 * n + 31 + n]) for n in range(count)]


def assert_gguf_holds(folder, quant, weights, gguf):
    write_model(folder, gguf, name="tiny", quant=quant)
    held = {tensor.name: dequantize(tensor.data, tensor.tensor_type) for tensor in GGUFReader(gguf).tensors}
    for name, slots in find_slots(folder, read_architecture(folder), list_tensors(folder)).items():
        for slot in slots:
            assert held[slot.name].tobytes() == slot.arrange(weights[name].detach().numpy()).tobytes(), name


@pytest.mark.parametrize("quant", ["q4_0", "q8_0"])
@pytest.mark.parametrize(("kind", "tied"), [("qwen3", True), ("llama", False), ("granite", True)])
def test_loss_and_gradients_are_those_of_a_plain_model_with_the_weights_in_the_gguf(tmp_path, kind, tied, quant):
    model = sharp_model(kind, byte_level(), tie_word_embeddings=tied, intermediate_size=100 if tied else 96)
    plain, batch = copy.deepcopy(model), Batch(rows(3))
    save(tmp_path, model, byte_level())
    speed_up(model)
    model.activation_checkpointing_enable({"use_reentrant": False})
    objective = CrossEntropy(model, CPU).train()
    train_weights(find_matrices(model, quant)).follow(objective)
    (loss := objective(batch, 0.0)["loss"]).backward()

    seen = {name: model.get_submodule(name.removesuffix(".weight")).weight for name in model.state_dict()}
    assert_gguf_holds(tmp_path, quant, seen, tmp_path / "tiny.gguf")
    plain.load_state_dict(seen)
    inputs, labels = map(torch.from_numpy, batch.padded())
    expected = torch.nn.functional.cross_entropy(plain(inputs).logits.transpose(1, 2), labels, reduction="sum")
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-4 * theirs.grad.norm()


@pytest.mark.parametrize("family", ["gemma 3", "phi-3", "granite 4", "lfm2"])
def test_any_family_is_rounded_better_than_nearest_and_stored_as_it_was_trained(tmp_path, family):
    _, full, tokenizer = save_family(tmp_path / "full", family)
    nearest, model, batch = copy.deepcopy(full), copy.deepcopy(full), Batch(rows(10))
    train_weights(find_matrices(nearest, "q4_0")).finish()
    matrices = find_matrices(model, "q4_0")
    names = {each.modules[0]: each.name for each in matrices if each.kind == "q4_0"}
    chosen = {names[module]: blocks for module, blocks in round_layers(model, names, batch.rows, nullcontext)}
    rounding, objective = train_scales(matrices, chosen), CrossEntropy(model, CPU)
    rounding.follow(objective)
    objective(batch, 0.0)["loss"].backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)
    torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-4).step()
    rounding.refresh()
    inputs = torch.from_numpy(batch.padded()[0][:, :30])
    trained = model(inputs).logits

    rounding.finish()
    assert model(inputs).logits.equal(trained)
    assert_gguf_holds(save(tmp_path / "ours", model, tokenizer), "q4_0", model.state_dict(), tmp_path / "tiny.gguf")
    assert (trained - full(inputs).logits).norm() < 0.95 * (nearest(inputs).logits - full(inputs).logits).norm()


def test_a_fresh_model_learns_in_four_bits_and_is_released_in_them(corpus, tiny_recipe, tmp_path):
    run = tmp_path / "run"
    settings = sets("train.quantize=q4_0", "data.pack=true", "train.micro_batch=2")
    alambique("train", tiny_recipe, "--data", corpus, "--steps", 40, *settings, "--out", run)
    assert summary_of(run)["valid_loss"] < log_of(run)[0]["loss"] / 2
    saved = AutoModelForCausalLM.from_pretrained(run / "model").state_dict()
    assert_gguf_holds(run / "model", "q4_0", saved, tmp_path / "tiny.gguf")
    assert choose_quants(resolve(str(run)), []) == ["q4_0"]


def repair(base, corpus, out, *more, expect=0):
    settings = sets("data.context=64", "data.valid_tokens=1000", "train.precision=fp32", "train.device=cpu")
    command = "train", "repair-q4", "--base", base, "--data", corpus, "--steps", 30, *settings, "--out", out
    return alambique(*command, *more, expect=expect)


@pytest.fixture(scope="module")
def repaired(trained, corpus, tmp_path_factory):
    repair(trained, corpus, run := tmp_path_factory.mktemp("repair") / "run")
    return run


def test_a_repaired_model_is_nearer_to_its_base_than_llama_quantize_gets(llama_cpp, trained, repaired, tmp_path):
    models = [resolve(str(run)) for run in (repaired, trained)]
    ours, theirs = (write_gguf_files(model, model.folder, None, tmp_path, "tiny", ["q4_0"])[0] for model in models)
    assert "unquantised base" in ours.measured and theirs.made == "importance matrix"
    assert 0 < ours.loss.kl < 0.7 * theirs.loss.kl and ours.size <= theirs.size


def test_a_paused_repair_ends_with_the_same_weights(trained, corpus, repaired, tmp_path):
    run = tmp_path / "run"
    repair(trained, corpus, run, "--pause-after", 1e-9, expect=75)
    codes = run / "checkpoint" / "rounding.safetensors"
    codes.rename(tmp_path / "kept")
    assert "rounding.safetensors cannot be read" in repair(trained, corpus, run, expect=2).err
    codes.write_bytes((tmp_path / "kept").read_bytes()[:-64] + bytes(64))
    assert "rounding.safetensors is damaged" in repair(trained, corpus, run, expect=2).err
    (tmp_path / "kept").replace(codes)
    repair(trained, corpus, run)
    assert weights_of(run) == weights_of(repaired)


def test_train_says_at_its_start_that_a_base_cannot_be_exported(corpus, tiny_recipe, tmp_path):
    base = save(tmp_path / "base", sharp_model("olmo2", byte_level()), byte_level())
    command = "train", tiny_recipe, "--base", base, "--data", corpus, "--dry-run"
    assert "will not export to GGUF" in alambique(*command).err
    assert "olmo2" in refused(*command, *sets("train.quantize=q8_0"))
    assert "not an adapter" in refused(*command, *sets("train.quantize=q8_0", "lora.rank=2"))


def test_train_says_at_its_start_that_a_borrowed_tokenizer_cannot_be_exported(trained, corpus, tiny_recipe, tmp_path):
    lender = shutil.copytree(trained / "inputs" / "tokenizer", tmp_path / "lender")
    command = "train", tiny_recipe, "--tokenizer", lender, "--data", corpus, "--dry-run"
    assert "GGUF" not in alambique(*command).err
    edit(lender / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert "Lowercase" in alambique(*command).err
