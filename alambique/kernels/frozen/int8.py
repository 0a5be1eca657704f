"""Multiply in 8-bit integers through oneDNN, with a scale for each token and for each output.

A few channels of a transformer's activations and gradients are far larger than the rest, and would take the whole
8-bit range. So both factors are first rotated by the same block Hadamard matrix, which leaves their product unchanged
and spreads each outlier over a block (Ashkboos et al., QuaRot, arXiv 2404.00456). Nothing is calibrated: a token's
result depends on that token alone.
"""

import math
import mmap
from functools import cache

import torch
from torch import Tensor

from alambique.kernels.fast.products import has_onednn
from alambique.kernels.frozen.exact import fp32_product

BLOCK = 64
# Without VNNI, the CPU adds two u8 × s8 products in an int16 that saturates: 2 × 255 × 64 just fits.
# Every CPU gets the same range, so that what is tested on one holds on the others.
WEIGHT_RANGE = 64
INPUT_RANGE = 127
INPUT_ZERO = 128  # inputs are unsigned: oneDNN's kernels for signed ones are far slower
PACKED_FOR_ROWS = 128
ROWS_AT_ONCE = 256  # quantising a whole weight would need several fp32 copies of it


def has_onednn_int8() -> bool:
    return has_onednn() and all(hasattr(torch.ops.onednn, name) for name in ("qlinear_prepack", "qlinear_pointwise"))


class Int8Matrix:
    """Holds a weight [out, in], quantised and packed for one direction of the matmul, in a byte an element."""

    def __init__(self, weight: Tensor) -> None:
        # Kept off the heap, where each would leave a hole beside its packed copy: a gigabyte in a 2B model.
        rounded = torch.frombuffer(mmap.mmap(-1, weight.numel()), dtype=torch.int8).view(weight.shape)
        self.scales = torch.empty(len(weight), dtype=torch.float32)
        self.zeros = torch.zeros(len(weight), dtype=torch.int64)
        for start in range(0, len(weight), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            rotated = _rotate(weight[rows].clone())  # a transposed slice is gathered first, then rotated in cache
            scales = _row_scales(rotated, WEIGHT_RANGE)
            rounded[rows] = rotated.div_(scales).round_()
            self.scales[rows] = scales[:, 0]
        self.packed = torch.ops.onednn.qlinear_prepack(rounded, [PACKED_FOR_ROWS, weight.shape[1]])

    def round(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return x [n, in], quantised for `add_product` of any matrix with as many inputs."""
        rotated = _rotate(x)
        scales = _row_scales(rotated, INPUT_RANGE)
        # The cast truncates, so half a step is added first.
        return rotated.div_(scales).add_(INPUT_ZERO + 0.5).to(torch.uint8), scales

    def add_product(self, rounded: tuple[Tensor, Tensor], total: Tensor) -> None:
        """Add x times the weight's transpose to `total` [n, out], which may be some columns of a wider matrix."""
        total.addcmul_(self._unscaled(rounded[0]), rounded[1])

    def write_product(self, rounded: tuple[Tensor, Tensor], total: Tensor, low: Tensor, up: Tensor) -> None:
        """Write the product to `total`, plus an adapter's `low` [n, rank] times `up` [rank, out]."""
        self.add_product(rounded, torch.mm(low, up, out=total))

    def multiply(self, x: Tensor) -> Tensor:
        """Return x [n, in] times the weight's transpose, as fp32 [n, out]."""
        integers, scales = self.round(x)
        return self._unscaled(integers).mul_(scales)

    def _unscaled(self, integers: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, INPUT_ZERO, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )


def _row_scales(rows: Tensor, limit: int) -> Tensor:
    """Return the scales [n, 1]. A NaN passes through them, so that the trainer still sees a divergence."""
    largest = torch.maximum(rows.amax(1, keepdim=True), rows.amin(1, keepdim=True).neg_())
    return largest.div_(limit).clamp_(min=torch.finfo(torch.float32).tiny)


def _rotate(rows: Tensor) -> Tensor:
    block = math.gcd(rows.shape[1], BLOCK)
    return fp32_product(rows.contiguous().float().view(-1, block), hadamard(block)).view(rows.shape)


@cache
def hadamard(size: int) -> Tensor:
    """Return Sylvester's matrix, scaled to be orthogonal."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs, dtype=torch.float32) / math.sqrt(size)
