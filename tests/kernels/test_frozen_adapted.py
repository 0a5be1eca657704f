import pytest
import torch
from peft import get_peft_model_state_dict
from transformers import AutoConfig, AutoModelForCausalLM

from alambique.config.schema import Lora
from alambique.kernels.fast import kernels_in_use, speed_up
from alambique.kernels.frozen import adapted
from alambique.kernels.frozen.exact import has_onednn
from alambique.kernels.frozen.int8_kernel import TransposedMatrix
from alambique.kernels.frozen.layers import keep_one_copy
from alambique.lora.adapter import attach_adapter
from alambique.models.frozen import load_frozen

pytestmark = pytest.mark.skipif(not (has_onednn() and kernels_in_use()), reason="needs x86 with AVX2, and a compiler")

IDS = torch.randint(3, 200, (2, 17), generator=torch.Generator().manual_seed(0))
SHAPE = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture
def fused(monkeypatch):
    """The number of layers in each fused call."""
    calls, apply = [], adapted._Adapted.apply
    monkeypatch.setattr(adapted._Adapted, "apply", lambda *given: calls.append(len(given[1])) or apply(*given))
    return calls


def ours_and_pefts(folder, architecture="llama", targets=("all-linear",), dropout=0.0):
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, num_hidden_layers=2, vocab_size=200, **SHAPE)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    ours = load_frozen(folder, "int8", torch.device("cpu"), "fp32")
    speed_up(ours)
    models = []
    for model in (ours, AutoModelForCausalLM.from_pretrained(folder)):
        torch.manual_seed(1)
        models.append(attach_adapter(model, Lora(rank=4, alpha=12.0, dropout=dropout, targets=list(targets))).train())
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(std=0.03)
    return models


def gradients(model, autocast=False):
    torch.manual_seed(2)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = model(input_ids=IDS, labels=IDS, use_cache=False).loss
    return torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


def assert_near(ours, theirs):
    assert max((a - b).norm() / b.norm() for a, b in zip(ours, theirs, strict=True)) < 0.08


@pytest.mark.parametrize(("own_kernel", "one_copy"), [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("autocast", [False, True])
def test_every_fused_gradient_is_near_that_of_peft(tmp_path, monkeypatch, fused, own_kernel, one_copy, autocast):
    monkeypatch.setattr("alambique.kernels.frozen.layers.beats_onednn", lambda: own_kernel)
    ours, theirs = ours_and_pefts(tmp_path)
    if one_copy:
        keep_one_copy(ours)
    assert_near(gradients(ours, autocast), gradients(theirs))
    assert fused == [3, 1, 2, 1] * 2
    backward = ours.get_base_model().model.layers[0].mlp.up_proj.base_layer.packed(backward=True)
    assert isinstance(backward, TransposedMatrix) == (own_kernel and one_copy)
    assert get_peft_model_state_dict(ours).keys() == get_peft_model_state_dict(theirs).keys()


@pytest.mark.parametrize(
    ("settings", "calls"),
    [
        ({"dropout": 0.3}, []),
        ({"architecture": "qwen2"}, [1, 2, 1]),  # biases on q, k and v
        ({"targets": ["q_proj", "v_proj", "down_proj"]}, [1]),
    ],
)
def test_layers_that_do_more_or_less_are_called(tmp_path, fused, settings, calls):
    ours, theirs = ours_and_pefts(tmp_path, **settings)
    assert_near(gradients(ours), gradients(theirs))
    assert fused == calls * 2


def test_a_disabled_adapter_adds_nothing(tmp_path):
    ours, theirs = ours_and_pefts(tmp_path)
    with ours.disable_adapter(), theirs.disable_adapter():
        assert_near(*([model(input_ids=IDS, use_cache=False).logits] for model in (ours, theirs)))
