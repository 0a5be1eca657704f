"""Multiply fp32 matrices in 16-bit integers, for x86 CPUs that have no bf16. c/int16.c says how, and how exactly."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from alambique.kernels.fast.kernels import kernels_in_use, pointer, round_up, run
from alambique.muon.hardware import cpu_has, vector_width

DEPTH = 256  # This is as in c/int16.c.

_wanted = ContextVar("int16_products", default=False)


@contextmanager
def int16_products(wanted: bool = True) -> Iterator[None]:
    """Let the fast layers take fp32 products in 16-bit integers, on a CPU where that is faster."""
    token = _wanted.set(wanted and beats_fp32())
    try:
        yield
    finally:
        _wanted.reset(token)


def beats_fp32() -> bool:
    """Say whether the kernel is faster here. With AVX-512 but no VNNI, it would need as many instructions as fp32."""
    return (vector_width() == "AVX2" or (vector_width() == "AVX512" and cpu_has("avx512_vnni"))) and kernels_in_use()


def takes(weight: Tensor) -> bool:
    """Say whether the products of a linear layer with `weight` [out, in] are to be taken in integers."""
    return _wanted.get() and weight.dtype == torch.float32 and weight.shape[0] % 32 == weight.shape[1] % 32 == 0


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """Return `a` [m, k] times `b` [k, n]. n, and the sides that lie along memory, must be multiples of 32."""
    (rows, depth), columns = a.shape, b.shape[1]
    by_rows = a.stride(1) == 1 and depth > 1
    left = pack_rows(a) if by_rows else _pack_columns(a.T)
    right = _pack_columns(b) if b.stride(1) == 1 else pack_rows(b.T, as_columns=True)
    if columns % 32:
        raise ValueError(f"an int16 product needs a multiple of 32 columns, not {columns}")
    result = a.new_empty(rows, columns)
    factors = at_strips(left, rows, depth), by_rows, at_strips(right, columns, depth)
    run("int16_product", *factors, pointer(result, rows, columns), rows, columns, depth)
    return result


def pack_rows(matrix: Tensor, as_columns: bool = False) -> Tensor:
    return _pack("int16_rows", matrix, len(matrix), matrix.shape[1], as_columns)


def at_strips(strips: Tensor, runs: int, depth: int) -> ctypes.c_void_p:
    return pointer(strips, *_shape(runs, depth), dtype=torch.int32)


def _pack_columns(matrix: Tensor) -> Tensor:
    return _pack("int16_columns", matrix, matrix.shape[1], len(matrix))


def _pack(kernel: str, matrix: Tensor, runs: int, depth: int, *options: bool) -> Tensor:
    if matrix.shape[1] % 32:
        raise ValueError(f"an int16 product needs rows that are multiples of 32, not {tuple(matrix.shape)}")
    matrix, strips = matrix.contiguous(), matrix.new_empty(_shape(runs, depth), dtype=torch.int32)
    run(kernel, pointer(matrix, *matrix.shape), at_strips(strips, runs, depth), *matrix.shape, *options)
    return strips


def _shape(runs: int, depth: int) -> tuple[int, int, int]:
    return round_up(runs), -(-depth // DEPTH), 1 + DEPTH // 2
