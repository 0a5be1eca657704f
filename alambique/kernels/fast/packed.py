"""Attend within each example of a packed row.

A call for each short example costs more in Python than in the kernel. The kernel pads an example to a multiple of 32
anyway, so examples that round to the same length share a call. Attention is causal, and never sees the padding.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alambique.kernels.fast.kernels import round_up
from alambique.kernels.fast.layers import Heads, attend


@dataclass(frozen=True)
class _Layout:
    groups: list[tuple[int, int, int]]  # Each has its count of examples, and its longest one's start and length.
    sources: np.ndarray  # This is the token for each place of the padded groups, or one past the last for padding.
    places: np.ndarray  # This is the place of each token.


def attend_packed(
    qkv: Tensor, norms: Tensor | None, cos: Tensor, sin: Tensor, heads: Heads, lengths: Sequence[int]
) -> Tensor:
    """Return attention [tokens, queries · size] over examples that lie end to end, each from position 0."""
    layout = _layout(tuple(lengths))
    parts = _Move.apply(qkv, layout, True).split([count * length for count, _, length in layout.groups])
    mixed = [
        attend(part.view(count, length, -1), norms, cos.narrow(0, start, length), sin.narrow(0, start, length), heads)
        for part, (count, start, length) in zip(parts, layout.groups, strict=True)
    ]
    return _Move.apply(torch.cat([part.flatten(0, 1) for part in mixed]), layout, False)


class _Move(torch.autograd.Function):
    """Pads or unpads. Each is the other's gradient, and far faster than the scatter that torch would use."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, layout: _Layout, pads: bool) -> Tensor:
        ctx.layout, ctx.pads = layout, pads
        if not pads:
            return rows.index_select(0, torch.from_numpy(layout.places))
        return torch.cat([rows, rows.new_zeros(1, rows.shape[1])]).index_select(0, torch.from_numpy(layout.sources))

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(d_rows, ctx.layout, not ctx.pads), None, None


@functools.lru_cache(maxsize=1)  # Every layer of a pass asks for the same one.
def _layout(lengths: tuple[int, ...]) -> _Layout:
    by_span, start = defaultdict(list), 0
    for length in lengths:
        by_span[round_up(length)].append((length, start))
        start += length
    groups, sources, places, filled = [], [], np.empty(start, np.int64), 0
    for examples in by_span.values():
        longest, longest_start = max(examples)
        groups.append((len(examples), longest_start, longest))
        for length, start in examples:
            sources += [*range(start, start + length), *[len(places)] * (longest - length)]
            places[start : start + length] = np.arange(filled, filled + length)
            filled += longest
    return _Layout(groups, np.array(sources, np.int64), places)
