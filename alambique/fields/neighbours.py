"""Let a teacher's labels for unanswered rows be corrected by their neighbours, in the encoder's space.

A student that learns its own guesses gains little. Rows that lie close together mostly share a label, so their votes
tell it something new.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from alambique.decide.propagation import GROUP_ROWS, spread_votes
from alambique.fields.batches import Item

NEIGHBOURS_SHARE = 0.7
SHARPENING = 3  # Votes are far flatter than the labels that they stand for, so they are raised to this power.


def with_neighbours_votes(items: Sequence[Item], unanswered: Sequence[bool]) -> list[Item]:
    """Return the items, with the labels of the `unanswered` ones replaced by votes."""
    voted, groups = list(items), 1 + len(items) // GROUP_ROWS
    for start in range(groups if any(unanswered) else 0):
        places = range(start, len(items), groups)
        sentences = torch.from_numpy(np.stack([frozen.sentence for at in places if (frozen := items[at].frozen)]))
        first = torch.from_numpy(np.stack([items[at].wanted.labels for at in places])).float()
        known = ~torch.tensor([unanswered[at] for at in places])
        votes = spread_votes(functional.normalize(sentences - sentences.mean(0)), first, known, NEIGHBOURS_SHARE)
        for at, labels in zip(places, functional.normalize(votes**SHARPENING, 1).half().numpy(), strict=True):
            if unanswered[at]:
                voted[at] = replace(items[at], wanted=replace(items[at].wanted, labels=labels))
    return voted
