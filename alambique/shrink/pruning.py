"""Cut a decoder's layers, neurons, heads and channels by their importance on the user's text.

Importance comes from activations, as in Minitron (arXiv 2407.14679). Slicing alone leaves a poor model, so each block's
output matrix is then refitted to reproduce the parent's residual stream from what is left. That costs about three
forward passes over the calibration text and no gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from alambique.kernels.fast.products import FastLinear
from alambique.models.progress import Progress
from alambique.shrink.refitting import Regression
from alambique.shrink.shapes import Shape

RANKING = 4  # Layers and channels are ranked on one batch in this many, since a mean needs less text than a fit.

Tokens = tuple[Tensor, Tensor]  # These are ids [rows, length], padded on the right, and which of them are real.
Streams = list[Tensor]  # It holds a residual stream [rows, length, hidden] for each batch.


@dataclass(frozen=True)
class Pruned:
    weights: dict[str, Tensor]
    layers: list[int]  # These are the parent's layers that were kept.


@dataclass(frozen=True)
class _Block:
    """Describes attention or a feed-forward network: a norm, some input matrices, and one output matrix."""

    norm: Any
    module: Any
    inputs: tuple[str, ...]
    output: str
    call: Callable[[Tensor], Tensor]
    units: int  # These are its key-value heads or its neurons.
    kept_units: int

    def inner(self, stream: Tensor) -> Tensor:
        """Return what the output matrix is applied to."""
        matrix = getattr(self.module, self.output)
        setattr(self.module, self.output, nn.Identity())
        try:
            return self.call(self.norm(stream))
        finally:
            setattr(self.module, self.output, matrix)

    def after(self, streams: Streams) -> Streams:
        return [stream + self.call(self.norm(stream)) for stream in streams]


@torch.no_grad()
def prune(network: PreTrainedModel, batches: Sequence[Tokens], parent: Shape, shape: Shape) -> Pruned:
    """Return the weights of `network` cut to `shape`. The network itself is spoilt.

    Until the end the student keeps the parent's width, with zeros in the channels that it has lost.
    """
    decoder, real = network.base_model, [mask for _, mask in batches]
    for module in decoder.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = FastLinear
    blocks = [_blocks(decoder, layer, parent, shape) for layer in decoder.layers]
    ours = theirs = [decoder.embed_tokens(ids) for ids, _ in batches]
    layers, channels = _choose_layers_and_channels(blocks, theirs[::RANKING], real[::RANKING], parent, shape)
    is_kept = torch.zeros(parent.hidden, device=channels.device).index_fill(0, channels, 1)
    ours, progress = [stream * is_kept for stream in ours], Progress(parent.layers, "layers cut")
    for index, layer in enumerate(blocks):
        for block in layer:
            before, theirs = theirs, block.after(theirs)
            if index in layers:
                if shape.hidden < parent.hidden:
                    _refit_inputs(block, ours, before, real, channels)
                ours = _cut(block, ours, theirs, real, is_kept)
        progress.advance(1)
    if shape.hidden < parent.hidden:
        decoder.norm.weight *= _gains(_normed(ours, real), _normed(theirs, real))
    decoder.layers = nn.ModuleList(decoder.layers[index] for index in layers)
    weights = {name: tensor for name, tensor in network.state_dict().items() if not shape.tied or "lm_head" not in name}
    return Pruned({name: _narrowed(name, tensor, channels) for name, tensor in weights.items()}, layers)


def _blocks(decoder: Any, layer: Any, parent: Shape, shape: Shape) -> tuple[_Block, _Block]:
    def attend(states: Tensor) -> Tensor:
        rotation = decoder.rotary_emb(states, torch.arange(states.shape[1], device=states.device)[None])
        return layer.self_attn(hidden_states=states, position_embeddings=rotation, attention_mask=None)[0]

    attention = layer.self_attn, ("q_proj", "k_proj", "v_proj"), "o_proj", attend
    feed_forward = layer.mlp, ("gate_proj", "up_proj"), "down_proj", layer.mlp
    return (
        _Block(layer.input_layernorm, *attention, parent.kv_heads, shape.kv_heads),
        _Block(layer.post_attention_layernorm, *feed_forward, parent.ffn, shape.ffn),
    )


def _rms(states: Tensor) -> Tensor:
    return states.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-6)


def _tokens(streams: Streams, real: Sequence[Tensor]) -> Tensor:
    return torch.cat([stream[mask] for stream, mask in zip(streams, real, strict=True)])


def _normed(streams: Streams, real: Sequence[Tensor]) -> Tensor:
    """Return every real token's state [tokens, hidden], divided by its root mean square."""
    return (states := _tokens(streams, real)) / _rms(states)


def _choose_layers_and_channels(
    blocks: Sequence[Sequence[_Block]], streams: Streams, real: Sequence[Tensor], parent: Shape, shape: Shape
) -> tuple[list[int], Tensor]:
    """Keep the layers that change the stream most, and the channels that carry most of it."""
    influence, energy = torch.zeros(parent.layers), streams[0].new_zeros(parent.hidden)
    progress = Progress(parent.layers, "layers measured")
    for index, layer in enumerate(blocks if (shape.layers, shape.hidden) != (parent.layers, parent.hidden) else ()):
        before = _tokens(streams, real)
        for block in layer:
            # A channel counts for what the block reads from it, and for its part in the norm's divisor.
            share = _normed(streams, real).square().mean(0)
            read = share * block.norm.weight.square()
            energy += share / share.sum() + read / read.sum()
            streams = block.after(streams)
        influence[index] = float((_rms(_tokens(streams, real) - before) / _rms(before)).mean())
        progress.advance(1)
    influence[[0, -1]] = torch.inf  # These two translate from and to the embeddings.
    ranked = partial(torch.argsort, descending=True, stable=True)
    return sorted(ranked(influence)[: shape.layers].tolist()), ranked(energy)[: shape.hidden].sort().values


def _gains(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return the factor that gives each of our channels the size that it has in the parent."""
    return (theirs.square().mean(0) / ours.square().mean(0).clamp(min=1e-12)).sqrt() * ours.any(0)


def _refit_inputs(block: _Block, ours: Streams, theirs: Streams, real: Sequence[Tensor], channels: Tensor) -> None:
    """Have the block read the lost channels from the kept ones that predict them."""
    found, wanted = _normed(ours, real), _normed(theirs, real)
    gains = _gains(found, wanted)
    regression = Regression(torch.diag(gains)[:, channels] * block.norm.weight[:, None])
    regression.add(found[:, channels], wanted * block.norm.weight)
    mixing = regression.solve()  # [hidden, kept channels]
    for name in block.inputs:
        weight = getattr(block.module, name).weight
        weight.copy_(torch.zeros_like(weight).index_copy(1, channels, (weight.double() @ mixing).float()))
    block.norm.weight.fill_(1)


def _cut(block: _Block, ours: Streams, theirs: Streams, real: Sequence[Tensor], is_kept: Tensor) -> Streams:
    """Drop the block's least useful units, refit its output to reach `theirs`, and return our streams after it."""
    output, inners = getattr(block.module, block.output), [block.inner(stream) for stream in ours]
    regression, bias = Regression(output.weight * is_kept[:, None]), 0 if output.bias is None else output.bias
    for inner, stream, target, mask in zip(inners, ours, theirs, real, strict=True):
        # A few tokens have states a thousand times the usual size, and would otherwise decide the whole fit.
        scale = 1 / _rms(target[mask])
        regression.add(inner[mask] * scale, (target[mask] - stream[mask] - bias) * is_kept * scale)
    units, weight = regression.solve_with_groups(block.units, block.kept_units)
    columns = _rows_of(units, block.units, output.in_features)
    output.weight = nn.Parameter(weight.float())
    for name in block.inputs:
        matrix = getattr(block.module, name)
        rows = _rows_of(units, block.units, matrix.out_features)
        for key, value in list(matrix.named_parameters()):
            setattr(matrix, key, nn.Parameter(value[rows]))
    return [stream + output(inner[..., columns]) * is_kept for stream, inner in zip(ours, inners, strict=True)]


def _rows_of(units: Tensor, count: int, rows: int) -> Tensor:
    return torch.arange(rows, device=units.device).view(count, -1)[units].flatten()


def _narrowed(name: str, tensor: Tensor, channels: Tensor) -> Tensor:
    """Return a tensor without the lost channels."""
    module, kind = name.split(".")[-2:]
    if module in ("input_layernorm", "post_attention_layernorm", "norm"):
        # The zeros counted in the mean that the norm divides by, and now they no longer do.
        return tensor[channels] * (len(tensor) / len(channels)) ** 0.5
    if module in ("o_proj", "down_proj"):
        return tensor[channels]
    return tensor[:, channels] if kind == "weight" and tensor.ndim == 2 else tensor
