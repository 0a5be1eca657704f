"""Label rows by their neighbours, in the space of a decision model that has learned a few of them.

A model that labels rows one at a time only repeats what it knows, and a student of those labels gains nothing. Rows
that lie close together mostly share a label, so letting them vote corrects many of its errors. This is known as label
propagation.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from alambique.decide.portable import Decider, TooLong
from alambique.models.progress import Progress

NEIGHBOURS, ROUNDS = 8, 20
NEIGHBOURS_SHARE = 0.9  # The rest of a row's vote is its likeness to each label's known rows.
LABEL_SCALE, NEIGHBOUR_SCALE = 20.0, 10.0  # These turn cosines into weights.
GROUP_ROWS = 30_000  # Neighbours are sought within groups of this size, so that the time grows linearly.
CHUNK_ROWS = 512
UNKNOWN = -1


def spread_labels(
    decider: Decider, labelled: Sequence[tuple[str, str]], texts: Sequence[str]
) -> list[tuple[str, float] | None]:
    """Return each text's label with its share of the vote, or None if the text is too long for the model.

    `labelled` holds pairs of text and label.
    """
    vectors, fits = _state_vectors(decider, [*(text for text, _ in labelled), *texts])
    known = [labelled[index][1] for index in fits if index < len(labelled)]
    numbers = {label: number for number, label in enumerate(dict.fromkeys(known))}
    labels, own = list(numbers), torch.tensor([numbers[label] for label in known])
    found: list[tuple[str, float] | None] = [None] * len(texts)
    centres = torch.zeros(len(labels), vectors.shape[1]).index_add_(0, own, vectors[: len(known)])
    every = 1 + len(known) // GROUP_ROWS
    for start in range(len(known), len(vectors), GROUP_ROWS):
        group, places = vectors[start : start + GROUP_ROWS], fits[start : start + GROUP_ROWS]
        seeds = torch.cat([own[::every], torch.full([len(group)], UNKNOWN)])
        votes = propagate(torch.cat([vectors[: len(known) : every], group]), seeds, centres)
        shares, choices = votes[-len(group) :].max(1)
        for place, choice, share in zip(places, choices.tolist(), shares.tolist(), strict=True):
            found[place - len(labelled)] = labels[choice], share
    return found


def propagate(vectors: Tensor, seeds: Tensor, centres: Tensor) -> Tensor:
    """Return the votes [rows, labels] for unit `vectors` [rows, hidden].

    `seeds` holds each row's label, or UNKNOWN, and `centres` [labels, hidden] the sum of each label's known rows.
    """
    known = seeds != UNKNOWN
    first = (LABEL_SCALE * vectors @ torch.nn.functional.normalize(centres).T).softmax(1)
    first[known] = torch.nn.functional.one_hot(seeds[known], len(centres)).float()
    return spread_votes(vectors, first, known, NEIGHBOURS_SHARE)


def spread_votes(vectors: Tensor, first: Tensor, known: Tensor, share: float) -> Tensor:
    """Return the votes [rows, labels] once each row that is not `known` has taken this `share` from its neighbours."""
    neighbours, weights = _nearest(vectors)
    # Each link counts at both of its ends.
    totals = weights.sum(1).index_add(0, neighbours.flatten(), weights.flatten())[:, None]
    votes = first
    for _ in range(ROUNDS):
        heard = torch.zeros_like(votes)
        for neighbour, weight in zip(neighbours.T, weights.T[..., None], strict=True):
            heard.addcmul_(weight, votes[neighbour]).index_add_(0, neighbour, weight * votes)
        votes = torch.where(known[:, None], first, first.lerp(heard / totals, share))
    return votes


def _nearest(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's nearest others [rows, neighbours], and a weight for each."""
    found = []
    for start in range(0, len(vectors), CHUNK_ROWS):
        cosines = vectors[start : start + CHUNK_ROWS] @ vectors.T
        cosines.diagonal(start).fill_(-1)
        found.append(cosines.topk(min(NEIGHBOURS, len(vectors) - 1)))
    weights = (NEIGHBOUR_SCALE * (torch.cat([each.values for each in found]) - 1)).exp()
    return torch.cat([each.indices for each in found]), weights


def _state_vectors(decider: Decider, texts: Sequence[str]) -> tuple[Tensor, list[int]]:
    """Return the unit vectors of the texts that fit the model, and those texts' indices."""
    layout, progress, vectors, fits = decider.layout, Progress(len(texts), "rows"), [], []
    for start in range(0, len(texts), CHUNK_ROWS):
        passes = []
        for index, text in enumerate(chunk := texts[start : start + CHUNK_ROWS], start):
            try:
                passes.append(layout.lay_out(text, layout.head.question, layout.head.options[:1])[0])
                fits.append(index)
            except TooLong:
                continue
        if passes:
            # With joint attention, a pass has the option's span after the state's.
            vectors.append(decider.encode(passes)[:: len(passes[0].spans)])
        progress.advance(len(chunk))
    return torch.from_numpy(np.concatenate(vectors)), fits
