"""Give the training loop a field student's loss, and score the network on the dev rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from alambique.fields.batches import Batch, Item, by_length
from alambique.fields.losses import Losses
from alambique.fields.mixing import Outputs
from alambique.fields.network import Network
from alambique.runtime.plan import Plan
from alambique.trainer.objective import Objective

SCORED_WORDS = 2000


class FieldLoss(Objective):
    def __init__(self, network: Network, plan: Plan, device: torch.device, rows_a_step: float) -> None:
        super().__init__()
        self.network, self._plan, self._losses, self._device = network, plan, Losses(plan), device
        self._count = max(1, round(rows_a_step))

    def count(self, batch: Batch) -> int:
        """Return the rows of a usual batch. By its own count, a batch of a few long rows would outweigh the others."""
        return self._count

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        scores, logits = self.network(batch.tensors(self._device))
        wanted, moves, total, slopes = [item.wanted for item in batch.items], self.network.outputs.moves, 0.0, []
        if self._plan.tags:
            total, by_scores, by_moves = self._losses.of_tags(_array(scores), _array(moves), wanted)
            slopes += [(scores, by_scores), (moves, by_moves)]
        if self._plan.heads:
            loss, by_logits = self._losses.of_labels(_array(logits), wanted)
            total, slopes = total + loss, [*slopes, (logits, by_logits)]
        # This sum has the loss's gradient, and is then shifted to the loss's value.
        linear = torch.stack([(value * value.new_tensor(slope)).sum() for value, slope in slopes]).sum()
        return {"loss": linear - linear.detach() + total}


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


@torch.no_grad()
def network_outputs(network: Network, items: Sequence[Item], device: torch.device) -> Outputs:
    network.eval()
    lengths, found = np.array([len(item.features) for item in items]), dict[int, tuple[np.ndarray, np.ndarray]]()
    for rows in by_length(lengths, np.argsort(lengths, kind="stable"), SCORED_WORDS):
        scores, logits = map(_array, network(Batch([items[row] for row in rows]).tensors(device)))
        found |= {row: (scores[at, : lengths[row]], logits[at]) for at, row in enumerate(rows)}
    tags, labels = zip(*(found[row] for row in range(len(items))), strict=True)
    return Outputs(list(tags), np.stack(labels), _array(network.outputs.moves).copy())
