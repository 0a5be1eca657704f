"""Multiply by a weight that stays in its stored dtype.

In fp32 on a CPU, a 16-bit weight is widened a tile at a time, so the wide copy lives in cache and never in memory.
Under `int16_products` the same holds for its integers.
"""

import threading
from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from alambique.kernels.fast import int16
from alambique.kernels.fast.kernels import DTYPES, can_take, pointer, run
from alambique.kernels.fast.products import has_onednn

TILE_ELEMENTS = 5 << 18  # 5 MB in fp32: within the L3 cache, yet enough work to pay for a call
TRANSPOSED_TILE = (256, 2560)  # read down its columns: on AVX2, larger ones miss the cache and lose a third
FEW_ROWS = 4  # up to here (generation) reading the weight is all the cost, and a tile should stay in L2
FEW_ROWS_TILE_ELEMENTS = 1 << 18

_scratch = threading.local()  # one buffer for every layer: a new one each time fragments the heap


def multiply(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return x [n, in] times the transpose of weight [out, in], multiplied in `dtype`, as fp32 [n, out].

    The weight may be a transposed view, which is how the backward pass calls this.
    """
    x = x.to(dtype)
    if dtype != torch.float32:
        return (x @ weight.to(dtype).T).float()
    if len(x) > FEW_ROWS and weight.dtype in DTYPES and int16.takes(weight):
        return int16.by_weight(x, weight)
    if weight.dtype == dtype:
        return fp32_product(x, weight)
    if weight.is_contiguous():
        if len(x) <= FEW_ROWS and weight.dtype == torch.bfloat16 and x.shape[1] % 32 == 0 and can_take(x, weight):
            return _few_rows(x.contiguous(), weight)
        elements = FEW_ROWS_TILE_ELEMENTS if len(x) <= FEW_ROWS else TILE_ELEMENTS
        rows = max(64, elements // weight.shape[1] // 64 * 64)
        return torch.cat([fp32_product(x, tile) for tile in _tiles(weight, rows)], dim=1)
    # Transposing a tile would cost more than its product, so tiles keep the stored order and their products are summed.
    rows, columns = TRANSPOSED_TILE
    pieces = [piece.contiguous() for piece in x.split(rows, dim=1)]
    totals = []
    for band in weight.T.split(columns, dim=1):
        products = (fp32_product(piece, tile.T) for piece, tile in zip(pieces, _tiles(band, rows), strict=True))
        totals.append(reduce(Tensor.add_, products))
    return torch.cat(totals, dim=1)


def _few_rows(x: Tensor, weight: Tensor) -> Tensor:
    (rows, width), y = x.shape, x.new_empty(len(x), len(weight))
    factors = pointer(x, rows, width), pointer(weight, len(weight), width, dtype=torch.bfloat16)
    run("few_rows", *factors, pointer(y, *y.shape), rows, len(weight), width)
    return y


def fp32_product(x: Tensor, weight: Tensor) -> Tensor:
    """Return x @ weight.T on a CPU. Torch would call MKL, which on AMD can run at a third of oneDNN's speed."""
    if len(x) <= FEW_ROWS or not has_onednn():
        return x @ weight.T
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def _tiles(weight: Tensor, rows: int) -> Iterator[Tensor]:
    """Yield runs of rows in fp32. Each overwrites the one before."""
    for tile in weight.split(rows):
        if len(getattr(_scratch, "buffer", ())) < tile.numel():
            with torch.inference_mode(False):  # it outlives this call
                _scratch.buffer = torch.empty(tile.numel(), dtype=torch.float32)
        yield _scratch.buffer[: tile.numel()].view(tile.shape).copy_(tile)
