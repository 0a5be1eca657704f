"""Products in 8-bit integers on AVX2 without VNNI, where oneDNN spends half its multiplications on widening sums.

Factors are turned as in int8.py. Here 32 products are summed in 16 bits before they are widened. No sum can overflow,
by Cauchy-Schwarz: the steps are chosen so that the 32 inputs have a length of at most 213 and the 32 weights of at
most 148, rounding adds under 3 to each, and 216 × 151 < 2¹⁵. To make up for that limit, each block of a token's
inputs has a scale of its own.
"""

import ctypes
import mmap

import torch
from torch import Tensor

from alambique.models.fast.kernels import kernels_in_use, pointer, run
from alambique.models.frozen.int8 import BLOCK, ROWS_AT_ONCE

# As in fast/c/int8.c.
TALL, WIDE = 6, 16
INPUT_BYTES = TALL * (BLOCK + 8)


def beats_onednn() -> bool:
    plain_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2" and not torch.cpu.get_capabilities().get("avx_vnni")
    return plain_avx2 and kernels_in_use()


class Avx2Matrix:
    """What `Int8Matrix` is to oneDNN."""

    def __init__(self, weight: Tensor) -> None:
        self.outputs, self.inputs = weight.shape
        self.blocks = -(-self.inputs // BLOCK)
        size = -(-self.outputs // WIDE) * self.blocks * WIDE * BLOCK
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # off the heap, which the copies below would fragment
        self.packed = torch.frombuffer(memory, dtype=torch.uint8).view(-1, self.blocks * BLOCK)
        self.scales = torch.empty(self.outputs, dtype=torch.float32)
        for start in range(0, self.outputs, ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            # A transposed slice is gathered first, then turned in cache.
            part, packed = weight[rows].clone().contiguous().float(), self.packed[rows]
            results = pointer(packed, *packed.shape, dtype=torch.uint8), pointer(self.scales[rows], len(part))
            run("int8_pack", pointer(part, len(part), self.inputs), *results, *part.shape)

    def round(self, x: Tensor) -> Tensor:
        x = x.float() if x.stride(1) == 1 else x.float().contiguous()
        tiles = torch.empty(self._tiles_for(x), dtype=torch.uint8)
        run("int8_round", *_rows(x, self.inputs), pointer(tiles, *tiles.shape, dtype=torch.uint8), *x.shape)
        return tiles

    def add_product(self, rounded: Tensor, total: Tensor) -> None:
        tiles = pointer(rounded, *self._tiles_for(total), dtype=torch.uint8)
        weights = pointer(self.packed, *self.packed.shape, dtype=torch.uint8), pointer(self.scales, self.outputs)
        run("int8_add_product", tiles, *weights, *_rows(total, self.outputs), *total.shape, self.inputs)

    def multiply(self, x: Tensor) -> Tensor:
        total = x.new_zeros(len(x), self.outputs, dtype=torch.float32)
        self.add_product(self.round(x), total)
        return total

    def _tiles_for(self, rows: Tensor) -> tuple[int, int, int]:
        return -(-len(rows) // TALL), self.blocks, INPUT_BYTES


def _rows(matrix: Tensor, width: int) -> tuple[ctypes.c_void_p, int]:
    """The address of some columns of a matrix, and the distance between its rows."""
    return pointer(matrix[0], width), matrix.stride(0)
