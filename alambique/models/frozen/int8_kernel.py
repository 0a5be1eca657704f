"""Products in 8-bit integers by our own kernel, which turns and rounds in one pass and adds an adapter's term.

Factors are turned as in int8.py. Without VNNI, 32 products are summed in 16 bits before they are widened. No sum can
overflow, by Cauchy-Schwarz: the steps are chosen so that the 32 inputs have a length of at most 213 and the 32 weights
of at most 148, rounding adds under 3 to each, and 216 × 151 < 2¹⁵. To make up for that limit, each block of a token's
inputs has a scale of its own. With AVX-512 VNNI the same integers are summed in 32 bits.
"""

import ctypes
import mmap

import torch
from torch import Tensor

from alambique.models.fast.kernels import kernels_in_use, pointer, run
from alambique.models.frozen.int8 import BLOCK, ROWS_AT_ONCE

# As in fast/c/int8.c.
TALL, WIDEST = 6, 32
INPUT_BYTES = TALL * (BLOCK + 8)


def beats_onednn() -> bool:
    width, has = torch.backends.cpu.get_cpu_capability(), torch.cpu.get_capabilities().get
    plain_avx2 = width == "AVX2" and not has("avx_vnni")
    vnni_without_amx = width == "AVX512" and bool(has("avx512_vnni")) and not has("amx_int8")
    return (plain_avx2 or vnni_without_amx) and kernels_in_use()


class KernelMatrix:
    """What `Int8Matrix` is to oneDNN."""

    def __init__(self, weight: Tensor) -> None:
        self.outputs, self.inputs = weight.shape
        self.blocks = -(-self.inputs // BLOCK)
        padded = -(-self.outputs // WIDEST) * WIDEST
        size = padded * self.blocks * BLOCK
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # off the heap, which the copies below would fragment
        self.packed = torch.frombuffer(memory, dtype=torch.uint8).view(-1, self.blocks * BLOCK)
        self.scales = torch.zeros(padded, dtype=torch.float32)
        for start in range(0, self.outputs, ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            # A transposed slice is gathered first, then turned in cache.
            part, packed = weight[rows].clone().contiguous().float(), self.packed[rows]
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
        total = x.new_empty(len(x), self.outputs, dtype=torch.float32)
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


def _rows(matrix: Tensor, width: int) -> tuple[ctypes.c_void_p, int]:
    """The address of some columns of a matrix, and the distance between its rows."""
    return pointer(matrix[0], width), matrix.stride(0)
