"""Minimise the cross-entropy over a row's options and, to distil, the same KL term as for tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from alambique.config.schema import Distill
from alambique.decide.batches import DecisionBatch
from alambique.decide.encoder import span_vectors
from alambique.decide.fields import Row, Shares
from alambique.decide.model import lay_out
from alambique.decide.portable import Decider, Layout
from alambique.kernels.devices import to_device
from alambique.logits.objective import kl_weight_at
from alambique.trainer.loss import head_loss
from alambique.trainer.objective import Objective

ABSENT = -1e4  # This logit pads a row with few options. -inf would be taken for divergence.


class DecisionLoss(Objective):
    """Scores a row's options. With `distill` and no `teacher`, the rows' stored probabilities are the targets."""

    def __init__(
        self, encoder: PreTrainedModel, layout: Layout, distill: Distill | None = None, teacher: Decider | None = None
    ) -> None:
        super().__init__()
        self.encoder, self._layout, self._distill, self._teacher = encoder, layout, distill, teacher
        self.terms = ("loss", "ce", "kl") if distill else ("loss",)

    def count(self, batch: DecisionBatch) -> int:
        return len(batch)

    def forward(self, batch: DecisionBatch, progress: float) -> dict[str, Tensor]:
        if not batch:  # a process without a row has to take part in the step all the same
            nothing = 0 * self.logits([Row("", "", ("a", "b"), {}, {})]).sum()
            return dict.fromkeys(self.terms, nothing)
        rows, settings = batch.rows, self._distill
        taught = self._taught(rows) if settings else None  # first, so that the teacher's activations are gone
        logits = self.logits(rows)
        wanted = to_device(_padded([_offered(row.wanted, row) for row in rows], 0.0), logits.device)
        ce = nn.functional.cross_entropy(logits, wanted, reduction="sum")
        if settings is None or taught is None:
            return {"loss": ce}
        distilled = head_loss(
            nn.Identity(),
            logits,
            wanted.argmax(1),
            ce_weight=0.0,  # its labels are hard, and ours may be votes
            kl_weight=kl_weight_at(settings, progress),
            temperature=settings.temperature,
            teacher=to_device(taught, logits.device).__getitem__,
        )
        return {"loss": settings.ce_weight * ce + distilled["loss"], "ce": ce, "kl": distilled["kl"]}

    def logits(self, rows: Sequence[Row]) -> Tensor:
        """Return the logits [rows, most options] in fp32. A pass that several rows share is computed once."""
        passes, pairs = self._layout.gather([lay_out(self._layout, row) for row in rows])
        vectors = span_vectors(self.encoder, passes)
        both = to_device(torch.from_numpy(np.concatenate(pairs).T.copy()), vectors.device)
        states, options = (vectors.index_select(0, spans) for spans in both)
        scores = (self._layout.head.scale * (states * options).sum(1)).split([len(each) for each in pairs])
        return nn.utils.rnn.pad_sequence(list(scores), batch_first=True, padding_value=ABSENT)

    def _taught(self, rows: Sequence[Row]) -> Tensor:
        if teacher := self._teacher:
            cosines = teacher.cosines([lay_out(teacher.layout, row) for row in rows])
            return _padded([teacher.layout.head.scale * each for each in cosines], ABSENT)
        return _padded([_offered(row.stored or row.answer, row) for row in rows], 0.0).log().clamp(min=ABSENT)


def _offered(shares: Shares, row: Row) -> np.ndarray:
    found = np.array([shares.get(option, 0.0) for option in row.options])
    return found / found.sum()


def _padded(rows: Sequence[np.ndarray], padding: float) -> Tensor:
    tensors = [torch.from_numpy(row).float() for row in rows]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=padding)
