"""Validate during training, by plain cross-entropy and bits per byte, overall and per source."""

import math
from collections.abc import Mapping

from transformers import PreTrainedModel

from alambique.data.tokens.windows import ScoringSet
from alambique.runs.signals import Pause, Signals
from alambique.runs.state import Figures
from alambique.trainer.distributed import ProcessGroup
from alambique.trainer.scoring import document_nats


def validate(
    model: PreTrainedModel, sets: Mapping[str, ScoringSet], group: ProcessGroup, signals: Signals, batch_tokens: int
) -> Figures:
    mine = slice(group.rank, None, group.size)
    with group.autocast():
        nats = [
            float(document_nats(model, scored, group.device, batch_tokens, mine, lambda: signals.requested).sum())
            for scored in sets.values()
        ]
    *nats, stop = group.sum([*nats, signals.requested])
    if stop:
        raise Pause
    figures = _figures(sum(nats), list(sets.values()))
    if len(sets) > 1:
        figures["sources"] = {name: _figures(total, [sets[name]]) for name, total in zip(sets, nats, strict=True)}
    return figures


def rehearse(
    model: PreTrainedModel, sets: Mapping[str, ScoringSet], group: ProcessGroup, batch_tokens: int, every: int
) -> float:
    """Score every nth row of this process's part, only to be timed, and return the sample's share of the tokens."""
    sampled = total = 0
    for scored in sets.values():
        # The longest rows are the usual ones, so the sample is counted from that end.
        sample = slice((len(scored.rows) - 1) % (every * group.size), None, every * group.size)
        with group.autocast():
            document_nats(model, scored, group.device, batch_tokens, sample)
        lengths = sorted(len(inputs) for inputs, _ in scored.rows)
        sampled, total = sampled + sum(lengths[sample]), total + sum(lengths)
    return min(1.0, group.size * sampled / total)


def _figures(nats: float, sets: list[ScoringSet]) -> Figures:
    targets, size = sum(sum(scored.targets) for scored in sets), sum(sum(scored.bytes) for scored in sets)
    return {"valid_loss": nats / targets, "valid_bpb": nats / (math.log(2) * size)}
