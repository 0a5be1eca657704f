"""Round a decoder to Q4_0 a layer at a time, from what a sample of rows sends into each matrix.

The sample runs through the full model and the rounded one side by side, so that each layer can also make up for
some of the error of those before it. Only one layer's statistics are held at a time.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from alambique.data.tokens.batches import Batch, Row, by_length
from alambique.kernels.fast import int16
from alambique.kernels.fast.kernels import can_take
from alambique.kernels.fast.products import is_plain_linear, linear, weight_gradient
from alambique.quantize.blocks import Blocks
from alambique.quantize.gptq import round_matrix

BATCH_TOKENS = 2048

Autocast = Callable[[], AbstractContextManager[Any]]
Sharing = tuple[nn.Module, ...]  # These matrices read the same input.


@dataclass
class _Sample:
    """Holds one batch on its way through the layers."""

    full: Tensor  # [rows, length, hidden], in the full model
    rounded: Tensor  # This is the same, in the rounded model.
    real: Tensor  # This lists the flat positions that are not padding.
    arguments: dict[nn.Module, tuple[tuple[Any, ...], dict[str, Any]]]  # Each layer takes these beside its input.

    def through(self, layer: nn.Module, states: Tensor, autocast: Autocast) -> Tensor:
        positional, named = self.arguments[layer]
        with autocast():
            return layer(states, *positional, **named)


@torch.no_grad()
def round_layers(
    model: PreTrainedModel, matrices: Collection[nn.Module], rows: Sequence[Row], autocast: Autocast
) -> Iterator[tuple[nn.Module, Blocks]]:
    """Round those of `matrices` that are in the decoder's layers, in place, and yield each with its blocks."""
    lengths = [len(inputs) for inputs, _ in rows]
    samples = [_embed(model.eval(), [rows[index] for index in group]) for group in by_length(lengths, BATCH_TOKENS)]
    for layer in model.base_model.layers:
        mine = [module for module in layer.modules() if module in matrices]
        hessians: dict[Sharing, Tensor] = {}
        drifts: dict[Sharing, Tensor] = {}
        for sample in samples:
            with _recording(mine) as full:
                sample.full = sample.through(layer, sample.full, autocast)
            with _recording(mine) as rounded:
                sample.through(layer, sample.rounded, autocast)
            for sharing in {tuple(other for other in mine if rounded[other] is rounded[each]): 0 for each in mine}:
                f, x = (seen[sharing[0]].flatten(0, -2).index_select(0, sample.real) for seen in (full, rounded))
                # The Hessian is inverted, so bf16 is too coarse for it. The drift is only a small correction.
                exact, gram = x.float(), partial(_gram, in_int16=int16.takes(sharing[0].get_parameter("weight")))
                _add(hessians, sharing, gram(exact, exact))
                _add(drifts, sharing, gram(f - x, x) if x.dtype == torch.bfloat16 else gram(f - exact, exact))
        for sharing, hessian in hessians.items():
            weights: list[Tensor] = [module.get_parameter("weight") for module in sharing]
            joined = round_matrix(torch.cat(weights).cpu(), hessian.cpu(), drifts[sharing].cpu())
            parts = zip(*(each.split([len(weight) for weight in weights]) for each in joined), strict=True)
            for module, weight, blocks in zip(sharing, weights, map(Blocks._make, parts), strict=True):
                weight.copy_(blocks.weights())
                yield module, blocks
        for sample in samples:
            sample.rounded = sample.through(layer, sample.rounded, autocast)


def _gram(a: Tensor, b: Tensor, in_int16: bool) -> Tensor:
    """Return `a` [tokens, width] transposed, times `b`, which is the same matmul as a weight's gradient."""
    if in_int16 and a.dtype == torch.float32:
        return int16.multiply(a.T, b)
    return weight_gradient(a, b) if can_take(a) else a.T @ b


def _add(sums: dict[Sharing, Tensor], key: Sharing, term: Tensor) -> None:
    sums[key] = sums[key].add_(term) if key in sums else term.float()


def _embed(model: PreTrainedModel, rows: Sequence[Row]) -> _Sample:
    """Run the model with its layers skipped, to get their first input and the masks and positions of each."""
    inputs, arguments = torch.from_numpy(Batch(rows).padded()[0]), {}
    real = torch.arange(inputs.shape[1]) < torch.tensor([len(row) for row, _ in rows])[:, None]
    first: list[Tensor] = []

    def skip(layer: nn.Module, states: Tensor, *positional: Any, **named: Any) -> Tensor:
        arguments[layer] = positional, named
        first.append(states)
        return states

    with ExitStack() as stack:
        for layer in model.base_model.layers:
            layer.forward = partial(skip, layer)
            stack.callback(delattr, layer, "forward")
        model.base_model(input_ids=inputs.to(model.device), use_cache=False)
    return _Sample(first[0], first[0], real.flatten().nonzero()[:, 0].to(model.device), arguments)


@contextmanager
def _recording(modules: Sequence[nn.Module]) -> Iterator[dict[nn.Module, Tensor]]:
    """Keep each module's input. A hook would do that too, but would leave the module without the fast matmuls."""
    inputs: dict[nn.Module, Tensor] = {}

    def record(module: nn.Module, is_plain: bool, x: Tensor) -> Tensor:
        inputs[module] = x
        return linear(x, module.get_parameter("weight")) if is_plain and x.is_cpu else type(module).forward(module, x)

    with ExitStack() as stack:
        for module in modules:
            module.forward = partial(record, module, is_plain_linear(module))
            stack.callback(delattr, module, "forward")
        yield inputs
