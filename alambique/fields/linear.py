"""Fit the linear part of a field student in seconds: an SVM on terms for labels, and a CRF on word features for spans.

Neither needs torch or a download.
"""

import ctypes
import math
import sys
import tempfile
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import sparse

from alambique.fields.more_rows import Swaps
from alambique.fields.targets import Row, taught_heads
from alambique.fields.terms import weighted_terms
from alambique.runtime.plan import Plan
from alambique.runtime.words import context_keys

MOST_WEIGHTS = 1_500_000  # Each table keeps its largest weights, at three bytes each.
MOST_DENSE = 30_000_000  # liblinear holds a weight for every feature and label.
FEWEST_WORDS, MOST_WORDS = 50_000, 1_500_000  # A word takes about a kilobyte while its features are counted.
FEATURES_COST = 20  # Making the features takes as long as fitting this many labels.
# One core of 2020 gets through this many features × labels, or words × tags, in a second.
SVM_RATE, CRF_RATE = 25e6, 0.5e6
CRF_PASSES = 10
LONG_WORDS = 100
NEVER = -3.0  # This is the margin of a label that no training row has.


@dataclass(frozen=True)
class Table:
    """Holds sparse weights, by the hash of their feature."""

    keys: np.ndarray  # [features], sorted
    weights: sparse.csr_array  # [features, outputs]
    worth: np.ndarray | None = None  # [features], which scales each before the text is brought to unit length


@dataclass(frozen=True)
class Linear:
    labels: Table | None
    bias: np.ndarray  # [labels]
    tags: Table | None
    moves: np.ndarray  # [tags, tags]

    @property
    def parameters(self) -> int:
        return sum(table.weights.nnz for table in (self.labels, self.tags) if table)


def fit_linear(plan: Plan, rows: Sequence[Row], seconds: float, most_weights: int = MOST_WEIGHTS) -> Linear:
    """Fit on as many of the rows as about `seconds` allow. That is estimated, not timed, so that a fit repeats."""
    with ThreadPoolExecutor(1) as thread:  # liblinear lets go of the interpreter, and CRFsuite does not.
        labelling = thread.submit(_fit_labels, plan, rows, seconds, most_weights) if plan.heads else None
        tags, moves = _fit_tags(plan, rows, seconds, most_weights) if plan.tags else (None, np.zeros((1, 1), "f"))
        labels, bias = labelling.result() if labelling else (None, np.zeros(0, "f"))
    return Linear(labels, bias, tags, moves)


def _affordable(rows: Sequence[Row], words: float) -> Sequence[Row]:
    share = max(words, FEWEST_WORDS) / sum(len(row.text.words) for row in rows)
    count = math.ceil(share * len(rows))
    return rows if count >= len(rows) else [rows[at] for at in np.linspace(0, len(rows) - 1, count, dtype=int)]


def _fit_labels(plan: Plan, rows: Sequence[Row], seconds: float, most: int) -> tuple[Table, np.ndarray]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.svm import LinearSVC

    widest = max(len(head.values) for head in plan.heads)
    rows = _affordable(rows, min(seconds * SVM_RATE / (15 * (widest + FEATURES_COST)), MOST_WORDS))
    keys, worth, features = weighted_terms(plan, rows, MOST_DENSE // widest)
    columns, bias, heads = [], [], [set(taught_heads(plan, row.target)) for row in rows]

    # Long texts are much alike, so a margin as soft as short ones need would give the rare labels away.
    are_long = np.mean([len(row.keys) for row in rows]) > LONG_WORDS
    cost = 1.0 if are_long else _cost(plan, len(rows))

    def fit(matrix: sparse.csr_array, wanted: np.ndarray, count: int, balanced: bool) -> tuple[np.ndarray, np.ndarray]:
        weights, offsets, seen = np.zeros((count, len(keys)), "f"), np.full(count, NEVER, "f"), np.unique(wanted)
        if len(seen) < 2:
            offsets[seen] = -NEVER
            return weights, offsets
        model = LinearSVC(C=cost, dual=True, tol=0.05, max_iter=30, random_state=0)
        model.set_params(class_weight="balanced" if balanced else None).fit(matrix, wanted)
        signs = np.array([[-1], [1]]) if len(seen) == 2 else np.ones((1, 1))
        weights[seen], offsets[seen] = signs * model.coef_, signs[:, 0] * model.intercept_
        return weights, offsets

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        for index, head in enumerate(plan.heads):
            if head.several:
                marks = [[value in row.target.labels[index] for row in rows] for value in range(len(head.values))]
                fitted = [fit(features, np.array(each, int), 2, balanced=False) for each in marks]
                weights, offsets = (np.stack([each[part][1] for each in fitted]) for part in (0, 1))
            else:
                taught = [at for at in range(len(rows)) if index in heads[at]]
                wanted = np.array([rows[at].target.labels[index][-1] for at in taught], int)
                weights, offsets = fit(features[taught], wanted, len(head.values), bool(are_long))
            columns.append(_largest(sparse.csr_array(weights.T), most))
            bias.append(offsets)
    return Table(keys, _largest(sparse.hstack(columns, "csr"), most), worth), np.concatenate(bias)


def _cost(plan: Plan, rows: int) -> float:
    """Return the SVM's C for short texts. With many rows a label, a classifier gains by ignoring more as noise."""
    is_classifier = len(plan.heads) == 1 and not plan.tags
    return float(np.clip(6 * (len(plan.heads[0].values) / rows) ** 0.5, 0.1, 0.5)) if is_classifier else 0.5


def _fit_tags(plan: Plan, rows: Sequence[Row], seconds: float, most: int) -> tuple[Table, np.ndarray]:
    import pycrfsuite

    words = seconds * CRF_RATE / max(plan.tag_count, 20)
    rows = _affordable(rows, words)
    if (swaps := Swaps(plan, rows)).values_repeat:
        rows = _affordable([*rows, *swaps.rows(len(rows), seed=0)], words)
    trainer = pycrfsuite.Trainer("pa", {"max_iterations": CRF_PASSES, "feature.possible_transitions": True}, False)
    for row in rows:
        trainer.append(context_keys(row.keys).astype(bytes).tolist(), list(map(str, row.target.tags)))
    with tempfile.TemporaryDirectory() as folder:
        ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).srand(1)  # CRFsuite shuffles with C's rand().
        trainer.train(file := str(Path(folder, "crf")))
        with pycrfsuite.Tagger().open(file) as tagger:
            found = tagger.info()
    moves = np.zeros((plan.tag_count, plan.tag_count), "f")
    for (before, after), weight in found.transitions.items():
        moves[int(before), int(after)] = weight
    # Every word has the last feature, so it keeps a tag that no row has from being given.
    constant = str(context_keys(rows[0].keys)[0, -1])
    weights = {(constant, str(tag)): NEVER for tag in range(plan.tag_count) if str(tag) not in found.labels}
    weights = {(constant, "0"): 1e-3} | weights | found.state_features
    pairs = np.array([(int(key), int(tag)) for key, tag in weights])
    keys, places = np.unique(pairs[:, 0], return_inverse=True)
    entries = np.array(list(weights.values()), "f"), (places, pairs[:, 1])
    table = _largest(sparse.csr_array(entries, shape=(len(keys), plan.tag_count)), most)
    used = np.diff(table.indptr) > 0
    return Table(keys[used], table[used]), moves


def _largest(weights: sparse.csr_array, most: int) -> sparse.csr_array:
    sizes = np.abs(weights.data)
    floor = np.partition(sizes, -most)[-most] if len(sizes) > most else 0
    weights.data[sizes < max(floor, 1e-4)] = 0
    weights.eliminate_zeros()
    return weights
