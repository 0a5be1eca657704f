"""Compute cross-entropy and KL to a teacher, with their gradient, in one kernel."""

import torch
from torch import Tensor

from alambique.kernels.fast.kernels import DTYPES, array, pointer, round_up, run


def softmax_loss(
    logits: Tensor,
    labels: Tensor,
    teacher: Tensor | None,
    shared: int,
    ce_weight: float,
    kl_weight: float,
    temperature: float,
    *,
    gradient: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return cross-entropy and KL [2, n] of `logits` [n, v], and the gradient of ce_weight · ce + kl_weight · T² · kl.

    `teacher` is logits [n, ≥ shared], or sampled tokens [n, k], in which case the KL lacks the teacher's entropy.
    """
    rows, width = logits.shape
    logits, labels = logits.contiguous(), labels.long().contiguous()
    _check_tokens(labels, width)
    dense = tokens = None
    if teacher is not None and teacher.is_floating_point():
        dense = teacher.contiguous() if teacher.dtype in DTYPES else teacher.float().contiguous()
    elif teacher is not None:
        tokens = teacher.long().contiguous()
        _check_tokens(tokens, shared)
    teacher_width, k = width if dense is None else dense.shape[1], 0 if tokens is None else tokens.shape[1]
    if not 0 < shared <= min(width, teacher_width):
        raise ValueError(f"a KL over {shared} columns, between logits of {width} and {teacher_width}")

    losses = logits.new_empty(2, rows, dtype=torch.float32)
    d_logits = torch.empty_like(logits) if gradient else None
    scratch = losses.new_empty(torch.get_num_threads(), 3, round_up(width))
    run(
        "softmax_loss",
        *(array(logits, rows, width), pointer(labels, rows, dtype=torch.int64)),
        *(array(dense, rows, teacher_width), pointer(tokens, rows, k, dtype=torch.int64)),
        *(pointer(losses, 2, rows), array(d_logits, rows, width), pointer(scratch, *scratch.shape)),
        *(rows, width, teacher_width, k, int(shared), float(ce_weight), float(kl_weight), float(temperature)),
    )
    return losses, d_logits


def _check_tokens(tokens: Tensor, width: int) -> None:
    lowest, highest = map(int, tokens.aminmax())
    if lowest < 0 or highest >= width:
        raise IndexError(f"token {lowest if lowest < 0 else highest} is outside a vocabulary of {width}")
