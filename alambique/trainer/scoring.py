"""Compute each document's loss, for validation and for `eval` alike."""

from collections.abc import Callable

import numpy as np
import torch
from transformers import PreTrainedModel

from alambique.data.tokens.batches import Batch, by_length
from alambique.data.tokens.windows import ScoringSet
from alambique.models.forward import output_layer, target_states
from alambique.trainer.loss import token_losses


@torch.no_grad()
def document_nats(
    model: PreTrainedModel,
    scored: ScoringSet,
    device: torch.device,
    batch_tokens: int,
    share: slice = slice(None),
    stop: Callable[[], bool] = lambda: False,
) -> np.ndarray:
    """Return the summed cross-entropy, [documents] in float64, over this process's `share` of the rows."""
    model.eval()
    nats = np.zeros(len(scored.bytes))
    mine = sorted(range(len(scored.rows)), key=lambda index: len(scored.rows[index][0]))[share]
    for places in by_length([len(scored.rows[index][0]) for index in mine], batch_tokens):
        if stop():
            break
        taken = [mine[place] for place in places]
        batch = Batch([scored.rows[index] for index in taken])
        losses = token_losses(output_layer(model), *target_states(model, batch, device)).cpu().double()
        for index, row in zip(taken, losses.split([Batch([row]).targets for row in batch.rows]), strict=True):
            nats[scored.owners[index]] += float(row.sum())
    return nats
