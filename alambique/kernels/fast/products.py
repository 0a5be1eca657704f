"""Run linear layers on a CPU: those that share an input become one matmul, and fp32 avoids MKL.

torch gives fp32 matmuls to MKL, which on AMD's AVX-512 CPUs can run at under half of oneDNN's speed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from alambique.kernels.fast import int16
from alambique.kernels.fast.kernels import pointer, run
from alambique.muon.hardware import vector_width


def is_wide_x86() -> bool:
    return vector_width() in ("AVX2", "AVX512")


def has_onednn() -> bool:
    """Say whether torch has oneDNN's matmul, with x86 vector kernels. Its fallbacks are thousands of times slower."""
    return is_wide_x86() and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def untouched(module: nn.Module) -> bool:
    """Say whether calling `module` runs its class's forward and nothing else."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return not any(hooks) and "forward" not in vars(module)


def is_plain_linear(module: nn.Module) -> bool:
    """Say whether `module` is only its weight. Subclasses and wrappers (frozen layers, LoRA) must be called."""
    return type(module) is nn.Linear and module.bias is None and untouched(module)


def product_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


def project(x: Tensor, *layers: Any) -> Tensor:
    """Return the outputs of `layers` for `x` [..., in], side by side."""
    return _join(outputs_of(x, *layers), dim=-1)


def outputs_of(x: Tensor, *layers: Any) -> list[Tensor]:
    """Return the output of each of `layers`, or one tensor with all of them where one operation gives that."""
    if all(map(is_plain_linear, layers)):
        return [linear(x, *(layer.weight for layer in layers))]
    if hasattr(layers[0], "together") and (joined := layers[0].together(x, layers)) is not None:  # frozen/adapted.py
        return [joined]
    return [layer(x) for layer in layers]


def linear(x: Tensor, *weights: Tensor) -> Tensor:
    """Return `x` [..., in] times each of `weights` [out, in], side by side, in autocast's dtype if it is on."""
    return _Linear.apply(x.to(product_dtype(x)), *weights)


def _join(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts), dim)


def _times(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.float32 and has_onednn():
        return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return a @ b


def stacked_product(a: Tensor, b: Tensor, symmetric: bool) -> Tensor:
    """Return the products of two stacks of matrices, for Muon."""
    in_int16 = a.dtype == torch.float32 and int16.takes(a) and int16.takes(b)
    return int16.multiply(a, b, symmetric) if in_int16 else a @ b


def transposed_product(a: Tensor, b: Tensor) -> Tensor:
    """Return fp32 `a` [rows, m] transposed, times `b` [rows, n]."""
    in_int16 = len(a) > 0 and int16.takes(a.new_empty(a.shape[1], b.shape[1]))
    return int16.multiply(a.T, b, symmetric=a is b) if in_int16 else a.T @ b


def weight_gradient(d_out: Tensor, x: Tensor) -> Tensor:
    """Return `d_out` [rows, out] transposed, times `x` [rows, in]."""
    (rows, width), out = x.shape, d_out.shape[1]
    whole_tiles = out % 32 == 0 and width % 32 == 0 and out // 32 >= torch.get_num_threads()
    if not (x.dtype == torch.float32 and whole_tiles and is_wide_x86()):
        return d_out.T @ x
    d_weight = x.new_empty(out, width)
    tensors = pointer(d_out, rows, out), pointer(x, rows, width), pointer(d_weight, out, width)
    run("weight_gradient", *tensors, rows, out, width)
    return d_weight


class FastLinear(nn.Linear):
    """A linear layer that takes these products when it is called by itself, outside a fast decoder layer."""

    def forward(self, x: Tensor) -> Tensor:
        product = linear(x, self.weight)
        return product if self.bias is None else product + self.bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        weight = _join([part.to(x.dtype) for part in weights]).contiguous()
        ctx.sizes = [len(part) for part in weights]
        ctx.in_int16 = x.dtype == torch.float32 and int16.takes(weight) and x.numel() > 0
        times = int16.multiply if ctx.in_int16 else _times
        # Frozen weights are joined again on the way back: keeping the copy could double a LoRA run's memory.
        ctx.save_for_backward(*((x, weight) if any(ctx.needs_input_grad[1:]) else (None, *weights)))
        return times(x.flatten(0, -2).contiguous(), weight.T).unflatten(0, x.shape[:-1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        d_rows = d_out.flatten(0, -2).contiguous()
        d_x = None
        with torch.autocast("cpu", enabled=False):
            if ctx.needs_input_grad[0]:
                weight = _join([part.to(d_out.dtype) for part in weights]).contiguous()
                d_x = (int16.multiply if ctx.in_int16 else _times)(d_rows, weight).unflatten(0, d_out.shape[:-1])
            if x is None:
                return d_x, *(None for _ in weights)
            rows = x.flatten(0, -2).contiguous()
            d_weight = int16.multiply(d_rows.T, rows) if ctx.in_int16 else weight_gradient(d_rows, rows)
            return d_x, *d_weight.split(ctx.sizes)
