"""Run int8 layers that share an input, with their LoRA adapters, as one operation.

The input is quantised once, and every product is added into one result. Layer by layer, peft would write that result
four times over, and autograd the input's gradient as often.
"""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from alambique.kernels.fast.products import is_plain_linear, untouched
from alambique.kernels.frozen.exact import fp32_product
from alambique.kernels.frozen.layers import FrozenLinear

ADAPTER = "default"


def fuse_adapters(model: nn.Module) -> None:
    """Let the fast layers fuse the adapters that peft has put on `model`. What it saves is unchanged."""
    layers: list[Any] = [layer for layer in model.modules() if type(layer) is lora.Linear]
    for layer in layers:
        if isinstance(layer.base_layer, FrozenLinear) and layer.base_layer.int8 and layer.base_layer.bias is None:
            layer.__class__ = _Fusable


class _Fusable(lora.Linear):
    @staticmethod
    def together(x: Tensor, layers: Sequence[Any]) -> Tensor | None:
        """Return what `project` returns, or None if some layer has to be called."""
        if not all(map(_is_plain, layers)):
            return None
        layers[0].base_layer.pack_for(x)
        downs, ups = ([getattr(layer, part)[ADAPTER].weight for layer in layers] for part in ("lora_A", "lora_B"))
        with torch.autocast("cpu", enabled=False):
            return _Adapted.apply(x.flatten(0, -2).float(), layers, *downs, *ups).unflatten(0, x.shape[:-1])


def _is_plain(layer: Any) -> bool:
    if type(layer) is not _Fusable or layer.active_adapters != [ADAPTER] or layer.disable_adapters or layer.merged:
        return False
    dropout = layer.lora_dropout[ADAPTER]
    return (
        not layer.lora_variant
        and (type(dropout) is nn.Identity or not dropout.training)
        and untouched(layer)
        and untouched(layer.base_layer)
        and is_plain_linear(layer.lora_A[ADAPTER])
        and is_plain_linear(layer.lora_B[ADAPTER])
    )


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layers: Sequence[Any], *weights: Tensor) -> Tensor:
        down, ups = torch.cat(weights[: len(layers)]), weights[len(layers) :]
        ctx.layers, ctx.ranks, ctx.widths = layers, [up.shape[1] for up in ups], [len(up) for up in ups]
        low, y = fp32_product(x, down), x.new_empty(len(x), sum(ctx.widths))
        rounded = layers[0].base_layer.packed(backward=False).round(x)
        for layer, up, own_low, own_y in zip(layers, ups, low.split(ctx.ranks, 1), y.split(ctx.widths, 1), strict=True):
            own_low.mul_(layer.scaling[ADAPTER])
            layer.base_layer.packed(backward=False).write_product(rounded, own_y, own_low, up.T)
        ctx.save_for_backward(x, down, low, *ups)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, down, low, *ups = ctx.saved_tensors
        parts, layers = d_y.float().contiguous().split(ctx.widths, 1), ctx.layers
        with torch.autocast("cpu", enabled=False):
            d_ups = [(own_low.T @ part).T for part, own_low in zip(parts, low.split(ctx.ranks, 1), strict=True)]
            d_low = torch.cat(
                [(part @ up).mul_(layer.scaling[ADAPTER]) for part, up, layer in zip(parts, ups, layers, strict=True)],
                1,
            )
            d_x = None
            if ctx.needs_input_grad[0]:
                d_x = x.new_empty(x.shape)
                first, *others = (layer.base_layer.packed(backward=True) for layer in layers)
                first.write_product(first.round(parts[0]), d_x, d_low, down)
                for matrix, part in zip(others, parts[1:], strict=True):
                    matrix.add_product(matrix.round(part), d_x)
            return d_x, None, *(d_low.T @ x).split(ctx.ranks), *d_ups
