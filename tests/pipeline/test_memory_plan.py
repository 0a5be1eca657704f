"""Hold the plan's estimate for a GPU to the tensors that autograd keeps when the GPU's layers run on a CPU."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, Qwen3Config

from alambique.config.schema import Lora
from alambique.kernels import blocks
from alambique.kernels.devices import DTYPES
from alambique.kernels.frozen.layers import Projection, accelerator_linear
from alambique.lora.adapter import attach_adapter
from alambique.models.frozen import load_frozen
from alambique.pipeline.memory import activation_bytes

SHAPE = {"hidden_size": 48, "intermediate_size": 128, "num_attention_heads": 6, "num_key_value_heads": 2}
CONFIG = Qwen3Config(vocab_size=64, num_hidden_layers=4, head_dim=8, **SHAPE)
LENGTH = 16


def kept_bytes(model, rows, precision):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    autocast = nullcontext() if precision == "fp32" else torch.autocast("cpu", DTYPES[precision])
    with autocast, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        blocks.hidden_states(model.train(), torch.zeros(rows, LENGTH, dtype=int), torch.arange(LENGTH)[None], None)
    return sum(kept.values())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("adapted", [False, True])
def test_the_estimate_covers_what_is_kept_without_much_to_spare(tmp_path, monkeypatch, precision, adapted):
    def on_accelerator(layer, x):
        return accelerator_linear(x, layer.matrix(), layer.bias, layer.multiply_in)

    def fused_norm(*arguments, rms_norm=torch.nn.functional.rms_norm):
        return checkpoint(rms_norm, *arguments, use_reentrant=False)  # CUDA's kernel keeps only its input.

    def fused_dropout(x, p, *_):
        return torch.native_dropout(x, p, True)[0]  # CUDA's kernel keeps a mask of bytes.

    monkeypatch.setattr(torch.nn.functional, "dropout", fused_dropout)
    monkeypatch.setattr(Projection, "forward", on_accelerator)
    monkeypatch.setattr(torch.nn.functional, "rms_norm", fused_norm)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setenv("ALAMBIQUE_KERNELS", "0")
    model = AutoModelForCausalLM.from_config(CONFIG)
    if adapted:
        model.save_pretrained(tmp_path)
        model = load_frozen(tmp_path, "exact", torch.device("cpu"), precision)
        attach_adapter(model, Lora(rank=2, targets=["all-linear"]))
    measured = (kept_bytes(model, 2, precision) - kept_bytes(model, 1, precision)) / LENGTH
    estimated = activation_bytes(CONFIG, torch.device("cuda"), precision, LENGTH, adapted, True, False)
    assert measured <= estimated <= 1.4 * measured
