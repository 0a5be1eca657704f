"""Multiply in 8-bit integers with our own kernel, which rotates and quantises in one pass and adds an adapter's term.

Factors are rotated as in int8.py. Without VNNI, 32 products are summed in 16 bits before they are widened. No sum can
overflow, by Cauchy-Schwarz: the steps are chosen so that the 32 inputs have a length of at most 213 and the 32 weights
of at most 148, rounding adds under 3 to each, and 216 × 151 < 2¹⁵. To make up for that limit, each block of a token's
inputs has a scale of its own. With AVX-512 VNNI the same integers are summed in 32 bits.
"""

import ctypes
import mmap
import os
from functools import cache

import torch
from torch import Tensor

from alambique.kernels.fast import int16
from alambique.kernels.fast.kernels import empty, kernels_in_use, pointer, round_up, run
from alambique.kernels.frozen.exact import fp32_product
from alambique.kernels.frozen.int8 import BLOCK, ROWS_AT_ONCE, hadamard
from alambique.muon.hardware import cpu_has, vector_width

# These are as in fast/c/int8.c.
TALL, WIDEST = 6, 32
INPUT_BYTES = TALL * (BLOCK + 8)


def beats_onednn() -> bool:
    """Say whether our kernel uses this CPU's widest 8-bit instructions. oneDNN also has AMX and 256-bit VNNI."""
    may_use_vnni = cpu_has("avx_vnni") and os.environ.get("ONEDNN_MAX_CPU_ISA") != "AVX2"
    plain_avx2 = vector_width() == "AVX2" and not may_use_vnni
    vnni_without_amx = vector_width() == "AVX512" and cpu_has("avx512_vnni") and not cpu_has("amx_int8")
    return (plain_avx2 or vnni_without_amx) and kernels_in_use()


class KernelMatrix:
    """Holds a frozen weight [out, in], packed for our int8 kernel. It has the methods of `Int8Matrix`."""

    def __init__(self, weight: Tensor) -> None:
        self.outputs, self.inputs = weight.shape
        self.blocks = -(-self.inputs // BLOCK)
        padded = -(-self.outputs // WIDEST) * WIDEST
        size = padded * self.blocks * BLOCK
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # off the heap, which the copies below would fragment
        self.packed = torch.frombuffer(memory, dtype=torch.uint8).view(-1, self.blocks * BLOCK)
        self.scales = torch.zeros(padded, dtype=torch.float32)
        widened = empty(ROWS_AT_ONCE, self.inputs)
        for start in range(0, self.outputs, ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            # A transposed slice is gathered first, then rotated in cache.
            stored, packed = weight[rows] if weight.is_contiguous() else weight[rows].clone(), self.packed[rows]
            part = widened[: len(stored)].copy_(stored)
            results = pointer(packed, *packed.shape, dtype=torch.uint8), pointer(self.scales[rows], len(packed))
            run("int8_pack", pointer(part, len(part), self.inputs), *results, *part.shape)

    def round(self, x: Tensor) -> Tensor:
        x = x.float() if x.stride(1) == 1 else x.float().contiguous()
        tiles = torch.empty(self._tiles_for(x), dtype=torch.uint8)
        run("int8_round", *_rows(x, self.inputs), pointer(tiles, *tiles.shape, dtype=torch.uint8), *x.shape)
        return tiles

    def add_product(self, rounded: Tensor, total: Tensor) -> None:
        self._product(rounded, total, total.new_empty(len(total), 0), total.new_empty(0, self.outputs), add=True)

    def write_product(self, rounded: Tensor, total: Tensor, low: Tensor, up: Tensor) -> None:
        self._product(rounded, total, low.contiguous(), up, add=False)

    def multiply(self, x: Tensor) -> Tensor:
        total = empty(len(x), self.outputs)
        self.write_product(self.round(x), total, total.new_empty(len(x), 0), total.new_empty(0, self.outputs))
        return total

    def _product(self, rounded: Tensor, total: Tensor, low: Tensor, up: Tensor, add: bool) -> None:
        rank, padded = len(up), len(self.scales)
        up = torch.nn.functional.pad(up, (0, padded - self.outputs)).contiguous()
        run(
            "int8_product",
            pointer(rounded, *self._tiles_for(total), dtype=torch.uint8),
            pointer(self.packed, *self.packed.shape, dtype=torch.uint8),
            pointer(self.scales, padded),
            pointer(low, len(total), rank),
            pointer(up, rank, padded),
            *_rows(total, self.outputs),
            *total.shape,
            self.inputs,
            rank,
            add,
        )

    def _tiles_for(self, rows: Tensor) -> tuple[int, int, int]:
        return -(-len(rows) // TALL), self.blocks, INPUT_BYTES


class TransposedMatrix:
    """Multiplies by the transpose of a `KernelMatrix`, from the same bytes. It has the methods of `Int8Matrix`.

    The sums then run across the rotation and the scales, so the inputs take 16 bits, and the product twice the time.
    """

    def __init__(self, matrix: KernelMatrix) -> None:
        self.matrix = matrix

    def round(self, x: Tensor) -> Tensor:
        scales = self.matrix.scales
        padded = x if x.shape[1] == len(scales) else torch.nn.functional.pad(x, (0, len(scales) - x.shape[1]))
        return int16.pack_rows(padded * scales)

    def add_product(self, rounded: Tensor, total: Tensor) -> None:
        total += self._product(rounded, len(total))

    def write_product(self, rounded: Tensor, total: Tensor, low: Tensor, up: Tensor) -> None:
        self.add_product(rounded, torch.mm(low, up, out=total))

    def multiply(self, x: Tensor) -> Tensor:
        return self._product(self.round(x), len(x)).contiguous()

    def _product(self, rounded: Tensor, rows: int) -> Tensor:
        packed = self.matrix.packed
        depth, columns = packed.shape
        bands = torch.empty(columns // 32, round_up(rows), 32, dtype=torch.float32)
        factors = int16.at_strips(rounded, rows, depth), pointer(packed, depth, columns, dtype=torch.uint8)
        run("int16_by_int8", *factors, pointer(bands, *bands.shape), rows, columns, depth)
        rotated = bands[:, :rows].transpose(0, 1).reshape(-1, BLOCK)
        return fp32_product(rotated, _unrotation()).view(rows, columns)[:, : self.matrix.inputs]


@cache
def _unrotation() -> Tensor:
    """Return the matrix [BLOCK, BLOCK] that undoes int8_pack's rotation, and the order in which it stores a block."""
    with torch.inference_mode(False):  # It outlives this call.
        order = torch.arange(BLOCK).view(2, 4, 2, 4).transpose(1, 2).flatten()
        return hadamard(BLOCK)[:, order].sign()


def _rows(matrix: Tensor, width: int) -> tuple[ctypes.c_void_p, int]:
    """Return the address of some columns of a matrix, and the distance between its rows."""
    return pointer(matrix[0], width), matrix.stride(0)
