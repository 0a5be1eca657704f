"""Wrap the kernels of a decoder layer as differentiable functions. Tensors are fp32 or bf16; arithmetic is fp32."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from alambique.kernels.fast.kernels import Array, array, empty, pointer, round_up, run

GROUP = 32  # as in c/layers.c: rows that share one partial sum of a norm weight's gradient


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int  # divides `queries`
    size: int  # even
    scale: float
    eps: float = 0.0  # of the query and key norms


def add_and_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return x + update [..., width], and its RMSNorm in `dtype`."""
    return _AddAndNorm.apply(x.contiguous(), _contiguous(update), weight, float(eps), dtype)


def swiglu(*parts: Tensor) -> Tensor:
    """Return silu(gate) · up [..., width], from the two, or from one tensor that has them side by side."""
    return _SwiGLU.apply(*(part.contiguous() for part in parts))


def attend(qkv: Tensor, norms: Tensor | None, cos: Tensor, sin: Tensor, heads: Heads) -> Tensor:
    """Return causal attention [batch, length, queries · size] of `qkv` [batch, length, (queries + 2 · keys) · size].

    Queries and keys are first normed by `norms` [2, size], if any, and rotated by `cos` and `sin` [length, size].
    """
    if heads.queries % heads.keys or heads.size % 2:
        raise ValueError(f"attention needs whole groups of query heads and an even size, not {heads}")
    return _Attention.apply(qkv.contiguous(), norms, cos.float().contiguous(), sin.float().contiguous(), heads)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _floats(*shape: int, zeroed: bool = False) -> Tensor:
    return (torch.zeros if zeroed else torch.empty)(shape, dtype=torch.float32, device="cpu")


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        shape, width = x.shape, x.shape[-1]
        total = x if update is None else torch.empty_like(x)
        out = empty(*shape, dtype=dtype)
        inputs = array(x, *shape), array(update, *shape), array(weight, width)
        run("norm_forward", *inputs, array(total, *shape), array(out, *shape), x.numel() // width, width, eps)
        ctx.save_for_backward(total, weight)
        ctx.eps, ctx.update_dtype = eps, None if update is None else update.dtype
        return total, out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor, d_out: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        shape, width, rows = total.shape, len(weight), total.numel() // len(weight)
        d_total, d_out, d_x = d_total.contiguous(), d_out.contiguous(), torch.empty_like(total)
        d_update = None if ctx.update_dtype in (None, d_x.dtype) else torch.empty_like(d_x, dtype=ctx.update_dtype)
        d_weight = _floats(-(-rows // GROUP), width, zeroed=True)
        gradients = (array(tensor, *shape) for tensor in (d_total, d_out, d_x, d_update))
        saved = array(total, *shape), array(weight, width)
        run("norm_backward", *saved, *gradients, array(d_weight, *d_weight.shape), rows, width, ctx.eps)
        return d_x, d_x if ctx.update_dtype == d_x.dtype else d_update, d_weight.sum(0), None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        rows, width = parts[0].shape[:-1], parts[0].shape[-1] * len(parts) // 2
        out = empty(*rows, width, dtype=parts[0].dtype)
        run("swiglu_forward", *_gates_and_ups(*parts), array(out, *rows, width), rows.numel(), width)
        ctx.save_for_backward(*parts)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
        parts, d_out = ctx.saved_tensors, d_out.contiguous()
        d_parts = tuple(empty(*part.shape, dtype=part.dtype) for part in parts)
        tensors = *_gates_and_ups(*parts), array(d_out, *d_out.shape), *_gates_and_ups(*d_parts)
        run("swiglu_backward", *tensors, d_out.shape[:-1].numel(), d_out.shape[-1])
        return d_parts


def _gates_and_ups(first: Tensor, second: Tensor | None = None) -> tuple[Array, Array]:
    return array(first, *first.shape), array(second, *first.shape)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, norms: Tensor | None, cos: Tensor, sin: Tensor, heads: Heads) -> Tensor:
        batch, length, _ = qkv.shape
        span, padded = round_up(length), round_up(heads.size)
        split = _floats(batch, heads.queries + 2 * heads.keys, span, padded, zeroed=padded > heads.size)
        split[:, :, length:] = 0
        out = qkv.new_empty(batch, length, heads.queries * heads.size)
        log_sums = _floats(batch, heads.queries, span)
        ctx.heads, ctx.sizes = heads, (batch, length, heads.queries, heads.keys, heads.size, span, padded)
        at_split = pointer(split, *split.shape)
        run("rotate_forward", *_rotation(qkv, norms, cos, sin, heads), at_split, *ctx.sizes, float(heads.eps))
        results = array(out, *out.shape), pointer(log_sums, *log_sums.shape)
        run("attention_forward", at_split, *results, *ctx.sizes, float(heads.scale))
        ctx.save_for_backward(qkv, norms, cos, sin, split, out, log_sums)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        qkv, norms, cos, sin, split, out, log_sums = ctx.saved_tensors
        batch, length, queries, _, size, span, padded = ctx.sizes
        d_out, d_qkv = d_out.contiguous(), torch.empty_like(qkv)
        d_split = _floats(batch, queries, 3, span, padded)
        d_norms = _floats(-(-batch * length // GROUP), 2, size, zeroed=True)
        at_d_split = pointer(d_split, *d_split.shape)
        saved = pointer(split, *split.shape), array(out, *out.shape), pointer(log_sums, *log_sums.shape)
        run("attention_backward", *saved, array(d_out, *out.shape), at_d_split, *ctx.sizes, float(ctx.heads.scale))
        rotation = _rotation(qkv, norms, cos, sin, ctx.heads)
        results = array(d_qkv, *qkv.shape), array(d_norms, *d_norms.shape)
        run("rotate_backward", *rotation, at_d_split, *results, *ctx.sizes, float(ctx.heads.eps))
        return d_qkv, None if norms is None else d_norms.sum(0), None, None, None


def _rotation(qkv: Tensor, norms: Tensor | None, cos: Tensor, sin: Tensor, heads: Heads) -> tuple[Any, ...]:
    batch, length, _ = qkv.shape
    return (
        array(qkv, batch, length, (heads.queries + 2 * heads.keys) * heads.size),
        array(norms, 2, heads.size),
        pointer(cos, length, heads.size),
        pointer(sin, length, heads.size),
    )
