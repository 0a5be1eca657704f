"""Load a causal language model with its large weights as stored, and all else in fp32.

transformers maps the files without copying them, as long as it is asked for the dtype that they hold.
"""

import logging
from collections import Counter
from pathlib import Path
from typing import Literal

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from alambique.kernels.devices import DTYPES, Precision, choose_precision
from alambique.kernels.frozen.int8 import has_onednn_int8
from alambique.kernels.frozen.layers import FROZEN_TYPES, FrozenEmbedding, Int8Weights, Projection
from alambique.models.pretrained import load_pretrained
from alambique.models.tensors import Stored, index_folder

log = logging.getLogger(__name__)

HALF_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def load_frozen(
    folder: Path, mode: Literal["exact", "int8"], device: torch.device, precision: Precision | None
) -> PreTrainedModel:
    """Return the model in `folder`, in eval mode. Gradients reach its inputs and adapters, never its weights.

    `precision` is what exact layers multiply in. In int8 mode the logits stay exact: the head's errors would reach
    them undamped. Without a `precision`, `inference_precision` chooses it.
    """
    if mode == "int8" and not (device.type == "cpu" and has_onednn_int8()):
        log.warning('frozen = "int8" needs an x86 CPU with AVX2, so this %s uses "exact".', device.type)
        mode = "exact"
    on_disk = index_folder(folder)
    precision = precision or inference_precision(device, _stored_dtype(on_disk))
    model = load_pretrained(folder, folder, _stored_dtype(on_disk)).eval().requires_grad_(False)
    layers = _freezable_layers(model)
    _widen_the_rest(model, layers, on_disk)
    for layer in layers:
        layer.__class__ = FROZEN_TYPES[type(layer)]  # in place, so tied weights and hooks stay as they are
        if isinstance(layer, FrozenEmbedding):
            layer.tied = any(other is not layer and other.weight is layer.weight for other in layers)
    projections = [layer for layer in layers if isinstance(layer, Projection)]
    head = model.get_output_embeddings()
    inner = [layer for layer in projections if layer is not head]
    int8 = Int8Weights(inner) if mode == "int8" else None
    for layer in projections:
        layer.multiply_in = DTYPES[precision]
        layer.int8 = None if layer is head else int8
        layer.sparse_gradient = layer is head and mode == "int8"
    return model.to(device)


def inference_precision(device: torch.device, stored: torch.dtype) -> Precision:
    """Return the 16-bit precision that the weights are stored in if an accelerator has it, and otherwise fp32.

    A model made in bf16 may overflow fp16, and one stored in fp32 would have to be cast for every token.
    """
    if device.type == "cpu":
        return "fp32"
    if stored == torch.float16:
        return "fp16"
    return "bf16" if stored == torch.bfloat16 and choose_precision(device) == "bf16" else "fp32"


def _stored_dtype(tensors: dict[str, Stored]) -> torch.dtype:
    """Return the dtype of most elements. config.json names one too, but not always the right one."""
    elements: Counter[str] = Counter()
    for stored in tensors.values():
        elements[stored.dtype] += torch.Size(stored.shape).numel()
    return HALF_DTYPES.get(max(elements, key=elements.__getitem__, default=""), torch.float32)


def _freezable_layers(model: PreTrainedModel) -> list[nn.Module]:
    if any(hasattr(module, "dt_proj") for module in model.modules()):
        return []  # Mamba uses its layers' weights, and their dtype, without calling the layers
    return [module for module in model.modules() if type(module) in FROZEN_TYPES]


def _widen_the_rest(model: PreTrainedModel, layers: list[nn.Module], on_disk: dict[str, Stored]) -> None:
    """Make everything but the weights of `layers` what an fp32 load would have made it."""
    if all(parameter.dtype == torch.float32 for parameter in model.parameters()):
        return
    frozen = set(layers)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.is_floating_point() and not (module in frozen and name == "weight"):
                parameter.data = parameter.data.float()
    # Computed buffers (rotary tables, embedding scales) may have been rounded as the model was built.
    with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
        reference = AutoModelForCausalLM.from_config(model.config, dtype=torch.float32, trust_remote_code=False)
    stored = model.state_dict().keys()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer.dtype in HALF_DTYPES.values():
            buffer.data = buffer.float() if name in stored else reference.get_buffer(name)
    # So were the few tensors, mostly norms, that a 16-bit checkpoint keeps in fp32.
    tensors = model.state_dict(keep_vars=True)
    for name in tensors.keys() & on_disk.keys():
        if on_disk[name].dtype == "F32":
            tensors[name].data = on_disk[name].read()
