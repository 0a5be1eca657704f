"""The output layer and its loss, a chunk of positions at a time.

Logits are the largest tensor of a small model's step. Each chunk's gradient is taken as soon as its loss is known, so
a batch's full logits are never held, and nothing is computed twice.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

CPU_CHUNK_LOGITS = 1 << 21
ACCELERATOR_CHUNK_LOGITS = 1 << 26
MIN_CHUNK_ROWS = 256  # with fewer, reading a large output layer costs more than multiplying by it


@dataclass(frozen=True)
class Samples:
    """A teacher's distribution at each position, as k tokens drawn from it at the distillation temperature."""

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
    """Losses in fp32, summed over positions, for `hidden` [n, hidden] and `labels` [n].

    "loss" is ce_weight · ce + kl_weight · T² · kl, and differentiable. "ce" and, with a teacher, "kl" are detached.
    kl is KL(teacher ‖ student) at temperature T over the first `vocabulary` columns of both sides. A callable teacher
    gives the raw logits of a slice of the positions.
    """
    sources = [tensor for tensor in (hidden, *head.parameters()) if tensor.requires_grad and torch.is_grad_enabled()]
    totals = {id(source): torch.zeros_like(source, dtype=torch.float32) for source in sources}
    weights = [source for source in sources if source is not hidden]
    ce, kl = torch.zeros(2, device=hidden.device).unbind()
    for rows in _chunks(head, hidden):
        chunk = hidden[rows].detach().requires_grad_(id(hidden) in totals)
        logits = head(chunk).float()
        chunk_ce = nn.functional.cross_entropy(logits, labels[rows], reduction="sum") + (logits * 0).sum()
        loss = ce_weight * chunk_ce
        ce = ce + chunk_ce.detach()
        if teacher is not None:
            student = (logits[:, :vocabulary] / temperature).log_softmax(-1)
            if isinstance(teacher, Samples):
                chunk_kl = -student.gather(1, teacher.tokens[rows]).mean(1).sum() - teacher.entropy[rows].float().sum()
            else:
                with torch.no_grad():
                    target = (teacher(rows)[:, :vocabulary].float() / temperature).softmax(-1)
                chunk_kl = nn.functional.kl_div(student, target, reduction="sum")
            loss = loss + kl_weight * temperature**2 * chunk_kl
            kl = kl + chunk_kl.detach()
        if sources:
            gradients = list(torch.autograd.grad(loss, [chunk, *weights] if chunk.requires_grad else weights))
            if chunk.requires_grad:
                totals[id(hidden)][rows] = gradients.pop(0)
            for weight, gradient in zip(weights, gradients, strict=True):
                totals[id(weight)] += gradient
    loss = ce_weight * ce + kl_weight * temperature**2 * kl
    losses = {"loss": _KnownGradients.apply(loss, list(totals.values()), *sources), "ce": ce}
    return losses if teacher is None else losses | {"kl": kl}


@torch.no_grad()
def token_losses(head: nn.Module, hidden: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy [n], in fp32 nats, of `labels` [n] given `hidden` [n, hidden]."""
    losses = torch.empty(len(hidden), device=hidden.device)
    for rows in _chunks(head, hidden):
        losses[rows] = nn.functional.cross_entropy(head(hidden[rows]).float(), labels[rows], reduction="none")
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
    return Samples(tokens, torch.special.entr(probabilities).sum(-1))


def _chunks(head: nn.Module, hidden: Tensor) -> Iterator[slice]:
    width = getattr(head, "out_features", hidden.shape[1])
    logits = CPU_CHUNK_LOGITS if hidden.is_cpu else ACCELERATOR_CHUNK_LOGITS
    size = max(MIN_CHUNK_ROWS, logits // width)
    return (slice(start, min(start + size, len(hidden))) for start in range(0, len(hidden), size))


class _KnownGradients(torch.autograd.Function):
    """Joins a loss to the graph by gradients that are already computed, so that DDP's hooks see them arrive."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * scale for gradient in ctx.saved_tensors)
