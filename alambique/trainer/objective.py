"""Define what the training loop needs from an objective, and the plain cross-entropy objective."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from alambique.data.tokens.batches import Batch
from alambique.models.forward import output_layer, target_states
from alambique.trainer.loss import head_loss


class Rows(Protocol):
    """Describes the part of a batch that the training loop uses."""

    @property
    def tokens(self) -> int: ...
    def __len__(self) -> int: ...
    def __getitem__(self, part: slice) -> "Rows": ...


class Objective(nn.Module):
    """Owns the whole forward pass, head included, so that DDP and autocast wrap all of it.

    `forward` returns a sum over the batch's targets for each of `terms`; the loop divides by the global `count`.
    """

    terms: tuple[str, ...] = ("loss",)

    def count(self, batch: Any) -> int:
        raise NotImplementedError


class CrossEntropy(Objective):
    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        super().__init__()
        self.model, self.device = model, device

    def count(self, batch: Batch) -> int:
        return batch.targets

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        return head_loss(output_layer(self.model), *target_states(self.model, batch, self.device))
