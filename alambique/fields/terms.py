"""Describe each row by its words, pairs and pieces of words, weighted by what each tells of the labels."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.special import kl_div

from alambique.fields.targets import Row, taught_heads
from alambique.runtime.plan import Plan
from alambique.runtime.words import text_keys

SMOOTHING = 3  # A feature's labels are counted as if it also had this many average rows.


def _label_matrix(plan: Plan, rows: Sequence[Row]) -> sparse.csr_array:
    """Return [rows, labels], with a 1 for each label that a row teaches."""
    starts = [place.start for place in plan.head_slices]
    pairs = [
        (at, starts[head] + label)
        for at, row in enumerate(rows)
        for head in taught_heads(plan, row.target)
        for label in row.target.labels[head]
    ]
    places = tuple(np.array(pairs, np.int32).reshape(-1, 2).T)
    return sparse.csr_array((np.ones(len(pairs), "f"), places), shape=(len(rows), plan.head_slices[-1].stop))


def telling_weights(present: sparse.csr_array, labels: sparse.csr_array) -> np.ndarray:
    """Return the root of how far the labels of each feature's rows are from those of all rows, as a KL divergence.

    `present` is [features, rows] and `labels` [rows, labels]. Unlike IDF, this lets one telling sentence outweigh the
    rare words of a long text.
    """
    prior, counts, uses = labels.mean(0), (present @ labels).tocoo(), present.sum(1) + SMOOTHING
    (features, columns), unseen = counts.coords, SMOOTHING / uses
    ratios = unseen[features] + counts.data / (uses[features] * prior[columns])
    # Most pairs of feature and label never occur, so the sum starts from that case and corrects the others.
    corrections = prior[columns] * (kl_div(ratios, 1) - kl_div(unseen, 1)[features])
    divergences = prior.sum() * kl_div(unseen, 1) + np.bincount(features, corrections, len(uses))
    return np.sqrt(np.maximum(divergences, 1e-9)).astype("f")


def weighted_terms(plan: Plan, rows: Sequence[Row], most: int) -> tuple[np.ndarray, np.ndarray, sparse.csr_array]:
    """Return the kept features, the weight of each, and their values [rows, features]."""
    found = [text_keys(row.text.text, row.keys) for row in rows]
    owners = np.repeat(np.arange(len(rows)), [len(keys) for keys, _ in found])
    keys, places, uses = np.unique(np.concatenate([each for each, _ in found]), return_inverse=True, return_counts=True)
    kept = uses >= np.where(keys % 2, 2, 1)
    kept &= np.argsort(np.argsort(-uses, kind="stable")) < most
    present = sparse.csr_array((np.ones(len(places), "f"), (places, owners)), shape=(len(keys), len(rows)))
    worth = telling_weights(present, _label_matrix(plan, rows))
    values = (1 + np.log(np.concatenate([counts for _, counts in found]))) * (worth * kept)[places]
    groups = 2 * owners + keys[places] % 2  # Words and pieces of words are each scaled to unit length.
    values /= np.sqrt(np.bincount(groups, values**2))[groups] + 1e-12
    used, renumbered = kept[places], (np.cumsum(kept) - 1).astype(np.int32)
    entries = values[used], (owners[used].astype(np.int32), renumbered[places[used]])
    return keys[kept], worth[kept], sparse.csr_array(entries, shape=(len(rows), int(kept.sum())))
