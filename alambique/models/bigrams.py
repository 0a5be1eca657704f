"""Start a fresh model as a bigram model of its corpus.

A tiny model spends its first half a million tokens on which token follows which. Counting millions of pairs takes a
fraction of a second, and fitting the embedding and the output layer to the counts costs as much as forty short steps.
The layers' outputs start at zero, so the whole model starts as that fit, and its steps go to longer context.
A model with the channels to spare also gets the heads of copying.py, since names and terms recur within a text.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from alambique.data.tokens.batches import Row
from alambique.data.tokens.shards import IGNORE
from alambique.kernels.devices import Precision
from alambique.models.copying import NOTES, build_copying_heads, can_copy

COUNTED_TOKENS = 1 << 23
MAX_TOKENS = 4096  # Only the commonest tokens are fitted, since the work grows with the square of their number.
SMOOTHING = 0.5  # This is added to every count, and to what chance would give, before their ratio is taken.
BIAS_SHARE = 0.1  # A constant channel, with this share of an embedding's squares, carries the unigrams.
FIT_STEPS, FIT_ROWS = 24, 256
EMBEDDING_RATE, HEAD_RATE = 0.4, 0.07
EMBEDDING_RMS = 0.3
COPYING_HIDDEN = 128  # A narrower model needs all of its channels for the bigrams.
# A random code names each token to the copying heads. It is faint in the embedding, lest a token predict itself.
CODE_WIDTH, CODE_IN_EMBEDDING, CODE_IN_HEAD = 32, 0.5, 0.15


def start_from_bigrams(model: Any, rows: Sequence[Row], precision: Precision, seed: int) -> None:
    """Set the weights of a fresh, untied `model` so that it predicts each token of `rows` from the one before."""
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    if not rows:
        return  # The first step reports a source that has nothing to train on.
    kept, counts = count_pairs(rows, len(head))
    generator = torch.Generator().manual_seed(seed)
    hidden = head.shape[1]
    copies = can_copy(model.config) and hidden >= COPYING_HIDDEN
    inputs, outputs = _factorise(counts, hidden - (NOTES + CODE_WIDTH if copies else 0), generator)
    in_bf16 = precision == "bf16" and head.is_cpu
    _fit(inputs, outputs, counts.bfloat16() if in_bf16 else counts)
    # The other tokens start with random embeddings, and are predicted like the rarest ones.
    all_inputs = torch.randn(len(head), inputs.shape[1], generator=generator)
    all_inputs[:, -1] = inputs[:, -1].mean()
    all_outputs = outputs[-max(1, len(outputs) // 16) :].mean(0).repeat(len(head), 1)
    all_inputs[kept], all_outputs[kept] = inputs, outputs
    inputs, outputs = _normed(all_inputs), all_outputs
    if copies:
        inputs, outputs = _with_codes(inputs, outputs, generator)
    with torch.no_grad():
        embedding.copy_(inputs * EMBEDDING_RMS)
        head.copy_(outputs)
        for layer in model.base_model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
    if copies:
        build_copying_heads(model.base_model, EMBEDDING_RMS, CODE_WIDTH)


def _with_codes(inputs: Tensor, outputs: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Widen normed embeddings and their output layer into the channels that `build_copying_heads` expects."""
    tokens, width = inputs.shape
    codes, notes = _normed(torch.randn(tokens, CODE_WIDTH, generator=generator)), torch.zeros(tokens, NOTES)
    # The fitted channels grow to keep each embedding normed, and the output layer makes up for it.
    growth = (1 + (NOTES + CODE_WIDTH * (1 - CODE_IN_EMBEDDING**2)) / width) ** 0.5

    def laid_out(fitted: Tensor, code_scale: float) -> Tensor:
        return torch.cat([fitted[:, -1:], notes, codes * code_scale, fitted[:, :-1]], 1)

    return laid_out(inputs * growth, CODE_IN_EMBEDDING), laid_out(outputs / growth, CODE_IN_HEAD)


def count_pairs(rows: Sequence[Row], vocabulary: int) -> tuple[Tensor, Tensor]:
    """Return the commonest tokens [n] in descending order, and how often [n, n] the second of a pair follows the first.

    Pairs in a prompt count too, although they are not learned: its tokens need embeddings as much as an answer's.
    """
    firsts = np.concatenate([inputs for inputs, _ in rows])
    seconds = np.concatenate([np.append(inputs[1:], labels[-1]) for inputs, labels in rows])
    firsts, seconds = firsts[seconds != IGNORE], seconds[seconds != IGNORE]
    frequency = np.bincount(firsts, minlength=vocabulary) + np.bincount(seconds, minlength=vocabulary)
    kept = np.argsort(-frequency, kind="stable")[:MAX_TOKENS]
    ranks = np.full(vocabulary, len(kept))
    ranks[kept] = np.arange(len(kept))
    side = len(kept) + 1  # The last row and column collect the other tokens.
    counts = np.bincount(ranks[firsts] * side + ranks[seconds], minlength=side * side).reshape(side, side)
    return torch.from_numpy(kept), torch.from_numpy(counts[:-1, :-1].astype(np.float32))


def _factorise(counts: Tensor, width: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return a first guess at the embeddings and the output layer, [n, width] each, from a randomised SVD.

    What is factorised is the pairs' pointwise mutual information (Levy and Goldberg, 2014).
    """
    frequency = counts.sum(0) + 1
    chance = torch.outer(counts.sum(1), frequency / frequency.sum()).add_(SMOOTHING)
    information = (counts + SMOOTHING).div_(chance).log_()
    rank = min(width - 1, len(counts))
    basis = torch.linalg.qr(information @ torch.randn(len(counts), rank, generator=generator)).Q
    basis = torch.linalg.qr(information @ (information.T @ basis)).Q
    left, values, right = torch.linalg.svd(basis.T @ information, full_matrices=False)
    lefts, rights = basis @ left * values.sqrt(), right.T * values.sqrt()

    # The final norm gives every embedding the same length, so the output layer takes over their typical one.
    length, bias = (width * (1 - BIAS_SHARE)) ** 0.5, (width * BIAS_SHARE) ** 0.5
    typical = lefts.norm(dim=1) @ frequency / frequency.sum()
    inputs, outputs = 0.1 * torch.randn(len(counts), width, generator=generator), torch.zeros(len(counts), width)
    inputs[:, :rank] += functional.normalize(lefts + 1e-3 * inputs[:, :rank], dim=1) * length
    inputs[:, -1] = bias
    outputs[:, :rank] = rights * typical / length
    outputs[:, -1] = (frequency.log() - frequency.log().mean()) / bias
    return inputs, outputs


def _fit(inputs: Tensor, outputs: Tensor, counts: Tensor) -> None:
    """Lower the cross-entropy of all of `counts` with a few steps of Adam, multiplying in its dtype.

    The fit is stopped early, which smooths the counts of rare tokens.
    """
    groups = [{"params": [inputs], "lr": EMBEDDING_RATE}, {"params": [outputs], "lr": HEAD_RATE}]
    optimizer = torch.optim.Adam(groups, betas=(0.7, 0.95), fused=True)
    totals = counts.sum(1, keepdim=True)
    for step in range(FIT_STEPS):
        leaf = inputs.detach().requires_grad_()
        states = _normed(leaf)
        head, d_states = outputs.to(counts.dtype), []
        outputs.grad = torch.zeros_like(outputs)
        parts = (whole.split(FIT_ROWS) for whole in (states.detach().to(counts.dtype), totals, counts))
        for state, total, count in zip(*parts, strict=True):
            d_logits = (state @ head.T).softmax(1).mul_(total).sub_(count)
            d_states.append(d_logits @ head)
            outputs.grad += d_logits.T @ state
        (inputs.grad,) = torch.autograd.grad(states, leaf, torch.cat(d_states).float())
        for group, rate in zip(optimizer.param_groups, (EMBEDDING_RATE, HEAD_RATE), strict=True):
            group["lr"] = rate * (1 - step / FIT_STEPS)
        optimizer.step()


def _normed(rows: Tensor) -> Tensor:
    return functional.rms_norm(rows, rows.shape[1:], eps=1e-6)
