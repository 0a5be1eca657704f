"""Products with a weight that stays in its stored dtype.

In fp32 on a CPU, a 16-bit weight is widened a tile at a time, so the wide copy lives in cache and never in memory.
"""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

TILE_ELEMENTS = 5 << 19  # 10 MB in fp32: within the L3 cache, yet enough work to pay for a call
FEW_ROWS = 4  # up to here (generation) reading the weight is all the cost, and a tile should stay in L2
FEW_ROWS_TILE_ELEMENTS = 1 << 18


@cache
def has_onednn() -> bool:
    """Whether oneDNN has its x86 vector kernels here. Its fallbacks are thousands of times slower."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def multiply(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """x [n, in] times the transpose of weight [out, in], multiplied in `dtype`. Returns fp32 [n, out].

    The weight may be a transposed view, which is how the backward pass calls this.
    """
    x = x.to(dtype)
    if x.device.type != "cpu" or dtype != torch.float32:
        return (x @ weight.to(dtype).T).float()
    if weight.dtype == dtype:
        return fp32_product(x, weight)
    if weight.is_contiguous():
        return torch.cat([fp32_product(x, tile) for tile in _tiles(weight, len(x))], dim=1)
    total = x.new_zeros(len(x), len(weight))
    start = 0
    for tile in _tiles(weight.T, len(x)):
        total += fp32_product(x[:, start : start + len(tile)], tile.T)
        start += len(tile)
    return total


def fp32_product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T on a CPU. Torch would call MKL, which on AMD runs at as little as a third of oneDNN's speed."""
    if len(x) <= FEW_ROWS or not has_onednn():
        return x @ weight.T
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def _tiles(weight: Tensor, n: int) -> Iterator[Tensor]:
    """Runs of rows in fp32. Each overwrites the one before."""
    elements = FEW_ROWS_TILE_ELEMENTS if n <= FEW_ROWS else TILE_ELEMENTS
    rows = min(len(weight), max(64, elements // weight.shape[1] // 64 * 64))
    buffer = torch.empty(rows, weight.shape[1], dtype=torch.float32)
    for tile in weight.split(rows):
        yield buffer[: len(tile)].copy_(tile)
