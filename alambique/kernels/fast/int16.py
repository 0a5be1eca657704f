"""Multiply fp32 matrices in 16-bit integers, for x86 CPUs that have no bf16. c/strips.h says how, and how exactly."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from alambique.kernels.fast.kernels import array, empty, kernels_in_use, pointer, round_up, run
from alambique.muon.hardware import cpu_has, vector_width

DEPTH = 256  # This is as in c/strips.h.
FACTORS_WORDS = 7 * 1024 + 32  # This is the size of `factors` in c/strassen.h.
STRASSEN_ROWS, STRASSEN_COLUMNS = 256, 128  # In a smaller product, adding the quarters costs more than it saves.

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
    """Say whether the fp32 products of a linear layer with `weight` [..., out, in] are to be taken in integers."""
    return _wanted.get() and weight.is_cpu and weight.shape[-2] % 32 == weight.shape[-1] % 32 == 0


def multiply(a: Tensor, b: Tensor, symmetric: bool = False) -> Tensor:
    """Return `a` [..., m, k] times `b` [..., k, n]. n, and the sides that lie along memory, must be multiples of 32.

    A result that is known to be `symmetric` takes half the work.
    """
    *stack, rows, depth = a.shape
    count, columns, threads = math.prod(stack), b.shape[-1], torch.get_num_threads()
    a_by_rows, b_by_rows = a.stride(-1) == 1 and depth > 1, b.stride(-1) != 1
    a, b = (a if a_by_rows else a.mT).contiguous(), (b.mT if b_by_rows else b).contiguous()
    if columns % 32 or a.shape[-1] % 32 or b.shape[-1] % 32 or (symmetric and rows != columns):
        raise ValueError(f"an int16 product needs multiples of 32, not [{rows}, {depth}] by [{depth}, {columns}]")
    teams = threads if count % threads == 0 or count > 3 * threads else 1  # Each team takes whole matrices.
    runs, result = teams * (round_up(rows) + columns), empty(*stack, rows, columns)
    scratch, b_shape = _strips(runs, depth), (columns, depth) if b_by_rows else (depth, columns)
    tensors = pointer(a, *a.shape), pointer(b, *stack, *b_shape), pointer(result, *result.shape)
    strassen = vector_width() == "AVX2" and rows >= STRASSEN_ROWS and columns >= STRASSEN_COLUMNS and depth >= DEPTH
    factors_shape = teams, depth // DEPTH, columns // 32, FACTORS_WORDS
    factors = empty(*factors_shape, dtype=torch.int32) if strassen else None
    buffers = at_strips(scratch, runs, depth), pointer(factors, *factors_shape, dtype=torch.int32)
    run("int16_multiply", *tensors, *buffers, teams, count, rows, columns, depth, a_by_rows, b_by_rows, symmetric)
    return result


def by_weight(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x` [n, in] times the transpose of an fp32 or bf16 `weight` [out, in], of which no copy is made."""
    by_rows, (runs, depth) = weight.stride(1) == 1, weight.shape
    if x.shape[1] != depth or runs % 32:
        raise ValueError(f"an int16 product cannot take {tuple(x.shape)} by the transpose of {tuple(weight.shape)}")
    stored = (weight if by_rows else weight.T).contiguous()
    strips, result = pack_rows(x, as_columns=True), empty(len(x), runs)
    factors = at_strips(strips, len(x), depth), array(stored, *stored.shape), by_rows
    run("int16_by_weight", *factors, pointer(result, len(x), runs), len(x), runs, depth)
    return result


def pack_rows(matrix: Tensor, as_columns: bool = False) -> Tensor:
    if matrix.shape[1] % 32:
        raise ValueError(f"an int16 product needs rows that are multiples of 32, not {tuple(matrix.shape)}")
    matrix, strips = matrix.contiguous(), _strips(*matrix.shape)
    run("int16_rows", pointer(matrix, *matrix.shape), at_strips(strips, *matrix.shape), *matrix.shape, as_columns)
    return strips


def at_strips(strips: Tensor, runs: int, depth: int) -> ctypes.c_void_p:
    return pointer(strips, *_shape(runs, depth), dtype=torch.int32)


def _strips(runs: int, depth: int) -> Tensor:
    return empty(*_shape(runs, depth), dtype=torch.int32)


def _shape(runs: int, depth: int) -> tuple[int, int, int]:
    return round_up(runs), -(-depth // DEPTH), 1 + DEPTH // 2
