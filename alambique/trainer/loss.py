"""Apply the output layer and its loss to a chunk of positions at a time.

Logits are the largest tensor of a small model's step. Each chunk's gradient is taken as soon as its loss is known, so
a batch's full logits are never held, and nothing is computed twice.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from alambique.kernels.compiling import compiled
from alambique.kernels.fast.kernels import can_take
from alambique.kernels.fast.loss import softmax_loss
from alambique.kernels.fast.products import is_plain_linear, linear, product_dtype

CPU_CHUNK_LOGITS = 1 << 21
ACCELERATOR_CHUNK_LOGITS = 1 << 26
MIN_CHUNK_ROWS = 256  # With fewer, reading a large output layer costs more than multiplying by it.
MAX_FP16_CHUNK_ROWS = 1024  # The output layer's gradient is an unscaled sum over a chunk, and must not overflow.


@dataclass(frozen=True)
class Samples:
    """Holds a teacher's distribution at each position, as k tokens drawn from it at the distillation temperature."""

    tokens: Tensor  # [n, k] int64, each weighing 1/k; repeats allowed
    entropy: Tensor  # [n], in nats, of the distribution they were drawn from


Teacher = Callable[[slice], Tensor] | Samples


def head_loss(
    head: nn.Module,
    hidden: Tensor,
    labels: Tensor,
    *,
    ce_weight: float = 1.0,
    kl_weight: float = 0.0,
    temperature: float = 1.0,
    teacher: Teacher | None = None,
    vocabulary: int | None = None,
) -> dict[str, Tensor]:
    """Return losses in fp32, summed over positions, for `hidden` [n, hidden] and `labels` [n].

    "loss" is ce_weight · ce + kl_weight · T² · kl, and differentiable. "ce" and, with a teacher, "kl" are detached.
    kl is KL(teacher ‖ student) at temperature T over the first `vocabulary` columns of both sides. A callable teacher
    gives the raw logits of a slice of the positions.
    """
    terms = _Terms(ce_weight, kl_weight, temperature, vocabulary)
    weights = [weight for weight in head.parameters() if weight.requires_grad and torch.is_grad_enabled()]
    d_weights = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
    d_hidden = torch.empty_like(hidden) if hidden.requires_grad and torch.is_grad_enabled() else None
    layer, leaves = _prepare(head, hidden, weights)
    sums = torch.zeros(2, dtype=torch.float32, device=hidden.device)
    for rows in _chunks(head, hidden):
        with torch.no_grad():
            target = teacher.tokens[rows] if isinstance(teacher, Samples) else teacher(rows) if teacher else None
        chunk = hidden[rows].detach().requires_grad_(d_hidden is not None)
        logits = layer(chunk)
        losses, d_logits = _losses(logits.detach(), labels[rows], target, terms, gradient=logits.requires_grad)
        sums += losses.sum(1)
        if d_logits is None:
            continue
        wanted = leaves if d_hidden is None else [*leaves, chunk]
        gradients = torch.autograd.grad(logits, wanted, d_logits, materialize_grads=True)
        for total, gradient in zip(d_weights, gradients, strict=False):
            total += gradient
        if d_hidden is not None:
            d_hidden[rows] = gradients[-1]

    ce, kl = sums.unbind()
    if isinstance(teacher, Samples):
        kl = kl - teacher.entropy.float().sum()
    loss = ce_weight * ce + kl_weight * temperature**2 * kl
    loss = _KnownGradients.apply(loss, [d_hidden, *d_weights], hidden, *weights)
    return {"loss": loss, "ce": ce} if teacher is None else {"loss": loss, "ce": ce, "kl": kl}


@torch.no_grad()
def token_losses(head: nn.Module, hidden: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy [n], in fp32 nats, of `labels` [n] given `hidden` [n, hidden]."""
    losses = torch.empty(len(hidden), dtype=torch.float32, device=hidden.device)
    layer, _ = _prepare(head, hidden, [])
    for rows in _chunks(head, hidden):
        losses[rows] = _losses(layer(hidden[rows]), labels[rows], None, _Terms(), gradient=False)[0][0]
    return losses


@torch.no_grad()
def sample_targets(logits: Tensor, temperature: float, k: int, offsets: Tensor) -> Samples:
    """Draw k tokens from each row of `logits` [n, v], at the quantiles (i + offset) / k; `offsets` [n] are in [0, 1).

    Unlike the top k, samples leave the gradient unbiased (arXiv 2503.16870), and evenly spaced ones add little noise.
    """
    probabilities = (logits.float() / temperature).softmax(-1)
    cumulative = probabilities.cumsum(-1)
    quantiles = (torch.arange(k, device=logits.device) + offsets.to(cumulative)[:, None]) / k
    # Rounding must not carry a quantile past the last token that has any probability.
    points = quantiles.clamp(max=1 - 2**-23) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, points, right=True).clamp(max=logits.shape[1] - 1)
    # torch.special.entr is not vectorised, and would take as long as all the rest.
    return Samples(tokens, -probabilities.clamp(min=1e-30).log_().mul_(probabilities).sum(-1))


@dataclass(frozen=True)
class _Terms:
    ce_weight: float = 1.0
    kl_weight: float = 0.0
    temperature: float = 1.0
    vocabulary: int | None = None


def _prepare(head: Any, hidden: Tensor, weights: list[Any]) -> tuple[Callable[[Tensor], Tensor], list[Tensor]]:
    """Return the function that gives a chunk's logits, and the tensors that stand for `weights` in its graph."""
    if not (is_plain_linear(head) and can_take(hidden, head.weight)):
        return head, weights
    weight = head.weight.detach().to(product_dtype(hidden)).requires_grad_(bool(weights))  # cast once for all chunks
    return lambda chunk: linear(chunk, weight), [weight] if weights else []


def _losses(
    logits: Tensor, labels: Tensor, target: Tensor | None, terms: _Terms, gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the cross-entropy and KL [2, n], and the loss's gradient for `logits` [n, v] if wanted.

    `target` is a teacher's logits, or its sampled tokens [n, k], in which case the KL lacks the teacher's entropy.
    """
    ce_weight, kl_weight, temperature = terms.ce_weight, terms.kl_weight, terms.temperature
    shared = min(terms.vocabulary or logits.shape[1], logits.shape[1])
    if target is not None and target.is_floating_point() and target[:, : terms.vocabulary].shape[1] != shared:
        raise ValueError(f"the teacher has {target.shape[1]} logits and the student {logits.shape[1]}")
    if can_take(logits):
        return softmax_loss(logits, labels, target, shared, ce_weight, kl_weight, temperature, gradient=gradient)
    if target is None:  # A teacher's weight may change at every step, which would compile the function again.
        return compiled(_plain_losses)(logits, labels, None, shared, ce_weight, 0.0, 1.0, gradient)
    return _plain_losses(logits, labels, target, shared, ce_weight, kl_weight, temperature, gradient)


def _plain_losses(
    logits: Tensor,
    labels: Tensor,
    target: Tensor | None,
    shared: int,
    ce_weight: float,
    kl_weight: float,
    temperature: float,
    gradient: bool,
) -> tuple[Tensor, Tensor | None]:
    log_p = logits.log_softmax(1, dtype=torch.float32)
    # Softmax forgives a logit of -inf, but in a model's output it means divergence.
    ce = logits.amin(1) * 0 - log_p.gather(1, labels[:, None])[:, 0]
    kl, d_kl = torch.zeros_like(ce), None
    if target is not None:
        same = temperature == 1 and shared == logits.shape[1]
        log_q = log_p if same else (logits[:, :shared].float() / temperature).log_softmax(1)
        if target.is_floating_point():
            wanted = (target[:, :shared].float() / temperature).softmax(1)
            kl = (torch.xlogy(wanted, wanted) - wanted * log_q).sum(1)
            d_kl = log_q.exp().sub_(wanted)
        else:
            kl = -log_q.gather(1, target).mean(1)
            d_kl = _subtract(log_q.exp(), target)
    if not gradient:
        return torch.stack([ce, kl]), None
    d_logits = _subtract(log_p.exp_(), labels[:, None]).mul_(ce_weight)
    if d_kl is not None:
        d_logits[:, :shared].add_(d_kl, alpha=kl_weight * temperature)
    return torch.stack([ce, kl]), d_logits.to(logits.dtype)


def _subtract(probabilities: Tensor, tokens: Tensor) -> Tensor:
    """Take 1/k from `probabilities` [n, v] at each of `tokens` [n, k], in place."""
    return probabilities.scatter_add_(1, tokens, probabilities.new_full(tokens.shape, -1 / tokens.shape[1]))


def _chunks(head: nn.Module, hidden: Tensor) -> Iterator[slice]:
    width = getattr(head, "out_features", hidden.shape[1])
    logits = CPU_CHUNK_LOGITS if hidden.is_cpu else ACCELERATOR_CHUNK_LOGITS
    size = max(MIN_CHUNK_ROWS, logits // width)
    if torch.is_autocast_enabled(hidden.device.type) and torch.get_autocast_dtype(hidden.device.type) == torch.float16:
        size = min(size, MAX_FP16_CHUNK_ROWS)
    return (slice(start, min(start + size, len(hidden))) for start in range(0, len(hidden), size))


class _KnownGradients(torch.autograd.Function):
    """Joins a loss to the graph by gradients that are already computed, so that DDP's hooks see them arrive."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *sources: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if gradient is None else gradient * scale for gradient in ctx.saved_tensors)
