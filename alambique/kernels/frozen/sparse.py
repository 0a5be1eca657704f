"""The gradient through an output layer, from the few tokens that carry it.

Once a model knows its task, nearly every token of the vocabulary has a probability, and so a gradient, close to zero.
"""

import torch
from torch import Tensor

DROPPED_SHARE = 0.002  # of the gradient's absolute sum; a tenth of the error of one int8 product
ROWS_AT_ONCE = 8  # few enough to stay in the cache


def without_faint_columns(gradient: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """`gradient` [n, tokens] and `weight` [tokens, hidden] over fewer tokens, or as they are if most tokens matter."""
    sums = gradient.new_zeros(gradient.shape[1], dtype=torch.float32)
    for rows in gradient.split(ROWS_AT_ONCE):
        sums += rows.abs().sum(0)
    ascending, tokens = sums.sort(stable=True)
    so_far = ascending.cumsum(0)
    dropped = int((so_far < DROPPED_SHARE * so_far[-1]).sum())
    if dropped < len(tokens) // 2 or not so_far[-1].isfinite():
        return gradient, weight
    kept = tokens[dropped:].sort().values
    return gradient.index_select(1, kept), weight.index_select(0, kept)
