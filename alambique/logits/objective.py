"""Minimise ce_weight · CE + kl_weight · T² · KL(teacher ‖ student), over the positions that have a label."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from alambique.config.schema import Distill
from alambique.data.tokens.batches import Batch
from alambique.models.forward import output_layer, target_states
from alambique.trainer.loss import Samples, head_loss
from alambique.trainer.objective import CrossEntropy


class Teacher(Protocol):
    def targets(self, batch: Batch) -> Callable[[slice], Tensor] | Samples: ...


class LiveTeacher:
    """Runs the teacher on each batch. It is no Module, so that it stays out of DDP and of `train()`."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._model, self._device = model, device

    def targets(self, batch: Batch) -> Callable[[slice], Tensor]:
        """Return a function that computes the teacher's logits for a chunk of the batch's targets."""
        with torch.no_grad():
            states, _ = target_states(self._model, batch, self._device)
        head = output_layer(self._model)
        return torch.no_grad()(lambda chunk: head(states[chunk]))


def kl_weight_at(settings: Distill, progress: float) -> float:
    final = settings.kl_weight if settings.final_kl_weight is None else settings.final_kl_weight
    return settings.kl_weight + (final - settings.kl_weight) * progress


class Distillation(CrossEntropy):
    terms = ("loss", "ce", "kl")

    def __init__(
        self, model: PreTrainedModel, device: torch.device, teacher: Teacher, settings: Distill, vocab_size: int
    ) -> None:
        super().__init__(model, device)
        self._teacher, self._settings, self._vocab_size = teacher, settings, vocab_size

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        settings = self._settings
        teacher = self._teacher.targets(batch)  # first, so that its activations are gone before the student's come
        return head_loss(
            output_layer(self.model),
            *target_states(self.model, batch, self.device),
            ce_weight=settings.ce_weight,
            kl_weight=kl_weight_at(settings, progress),
            temperature=settings.temperature,
            teacher=teacher,
            vocabulary=self._vocab_size,
        )
