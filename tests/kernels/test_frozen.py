import logging

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from alambique.errors import InputError
from alambique.kernels.frozen.exact import has_onednn
from alambique.models.frozen import load_frozen

CPU = torch.device("cpu")
IDS = torch.randint(3, 200, (2, 17), generator=torch.Generator().manual_seed(0))
MODES = ["exact", pytest.param("int8", marks=pytest.mark.skipif(not has_onednn(), reason="needs x86 with AVX2"))]
SHAPE = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 200}
GATED = {**SHAPE, "intermediate_size": 160, "num_key_value_heads": 2, "head_dim": 24}
ARCHITECTURES = {
    "llama": GATED,
    "qwen2": {**GATED, "tie_word_embeddings": True},  # biases
    "gemma2": GATED,  # scaled embeddings, capped logits
    "mixtral": {**GATED, "num_local_experts": 2},  # weights that are fused as they load
    "gpt2": SHAPE,  # Conv1D
    "gpt_neox": {**SHAPE, "intermediate_size": 160},
    "mamba": SHAPE,
}


def save_model(folder, architecture="llama", dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, bos_token_id=1, eos_token_id=2, **ARCHITECTURES[architecture])
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def in_fp32(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def adapt(model, targets="all-linear"):
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=targets))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.01)
    return model


def loss_and_gradient(model, ids=IDS, autocast=False):
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = model(input_ids=ids, labels=ids).loss
    gradients = torch.autograd.grad(loss, [parameter for parameter in model.parameters() if parameter.requires_grad])
    return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])


def error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_are_those_of_transformers_in_fp32(tmp_path, architecture):
    save_model(tmp_path, architecture)
    model = load_frozen(tmp_path, "exact", CPU, "fp32")
    assert not model.training and not any(parameter.requires_grad for parameter in model.parameters())
    assert model.num_parameters() == in_fp32(tmp_path).num_parameters()
    assert error(model(IDS).logits, in_fp32(tmp_path)(IDS).logits) < 1e-5


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_exact_gradients_are_those_of_peft(tmp_path, architecture, dtype):
    save_model(tmp_path, architecture, dtype)
    model = load_frozen(tmp_path, "exact", CPU, "fp32")
    assert {parameter.dtype for parameter in model.parameters() if parameter.ndim == 2} == {dtype}
    _, gradient = loss_and_gradient(adapt(model))
    assert gradient.dtype == torch.float32
    assert error(gradient, loss_and_gradient(adapt(in_fp32(tmp_path)))[1]) < 1e-5


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("autocast", [False, True])
def test_low_precision_gradients_are_near_those_of_peft(tmp_path, architecture, mode, autocast):
    save_model(tmp_path, architecture, torch.float32)
    _, gradient = loss_and_gradient(adapt(load_frozen(tmp_path, mode, CPU, "bf16")), autocast=autocast)
    assert 1e-4 < error(gradient, loss_and_gradient(adapt(in_fp32(tmp_path)))[1]) < 0.05


def test_a_saved_adapter_loads_unrounded_and_generates_as_on_peft(llama, tmp_path):
    theirs = adapt(in_fp32(llama))
    theirs.save_pretrained(tmp_path)
    ours = PeftModel.from_pretrained(load_frozen(llama, "exact", CPU, "fp32"), tmp_path)
    assert error(ours(IDS).logits, theirs(IDS).logits) < 1e-5
    options = {"input_ids": IDS, "max_new_tokens": 8, "do_sample": False}
    assert torch.equal(ours.generate(**options), theirs.generate(**options))


@pytest.mark.parametrize("mode", MODES)
def test_results_do_not_depend_on_earlier_calls(llama, mode):
    fresh, used = (adapt(load_frozen(llama, mode, CPU, "fp32")) for _ in range(2))
    with torch.inference_mode():
        used.generate(input_ids=IDS[:1, :3], max_new_tokens=2)
    loss_and_gradient(used, IDS[:1, :9])
    assert torch.equal(loss_and_gradient(fresh)[1], loss_and_gradient(used)[1])


@pytest.mark.parametrize("rows", [0, 1, 9])
def test_the_head_takes_chunks_whose_logits_can_be_changed_in_place(llama, rows):
    hidden = torch.randn(rows, 96, requires_grad=True)
    logits = load_frozen(llama, "exact", CPU, "fp32").get_output_embeddings()(hidden)
    torch.testing.assert_close(logits, in_fp32(llama).lm_head(hidden))
    logits.mul_(2).sum().backward()


def test_fp32_norms_in_a_bf16_checkpoint_are_not_rounded(tmp_path):
    path = save_model(tmp_path, dtype=torch.float32) / "model.safetensors"
    save_file({name: t.bfloat16() if t.ndim == 2 else t.clone() for name, t in load_file(path).items()}, path)
    model = load_frozen(tmp_path, "exact", CPU, "fp32")
    assert model.lm_head.weight.dtype == torch.bfloat16  # though config.json says float32
    assert error(model(IDS).logits, in_fp32(tmp_path)(IDS).logits) < 1e-5


def test_int8_falls_back_to_exact_with_a_warning(llama, monkeypatch, caplog):
    monkeypatch.setattr("alambique.models.frozen.has_onednn_int8", lambda: False)
    with caplog.at_level(logging.WARNING):
        model = load_frozen(llama, "int8", CPU, "fp32")
    assert "AVX2" in caplog.text
    assert error(model(IDS).logits, in_fp32(llama)(IDS).logits) < 1e-5


def test_broken_checkpoints_are_refused(tmp_path):
    path = save_model(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for broken in ({**tensors, "lm_head.weight": torch.zeros(3, 3)}, {"model.norm.weight": torch.ones(96)}):
        save_file(broken, path)
        with pytest.raises(InputError, match=r"first: lm_head\.weight"):
            load_frozen(tmp_path, "exact", CPU, "fp32")
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match="not a whole safetensors file"):
        load_frozen(tmp_path, "exact", CPU, "fp32")
    path.unlink()
    with pytest.raises(InputError, match=r"model\.safetensors is missing"):
        load_frozen(tmp_path, "exact", CPU, "fp32")
