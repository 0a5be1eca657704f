"""Estimate what an adapted vocabulary saves, before any training."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from alambique.data.rows.documents import Document
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.vocab.sample import Sample, examples
from alambique.vocab.table import Table

Tokens = dict[str, float]  # It holds the mean tokens in a row's prompt and in its completion.


def count_tokens(documents: Sequence[Document], vocabulary: Vocabulary) -> Tokens:
    """Return the mean tokens a row. The chat template counts as prompt, and the end token as completion."""
    read, generated = np.mean(
        [(len(ids) - sum(learn), sum(learn)) for ids, learn in examples(documents, vocabulary)], 0
    )
    return {"prompt": float(read), "completion": float(generated)}


def predict(before: Tokens, after: Tokens, decode_cost: float, step_share: float) -> dict[str, Any]:
    """Return the token counts and the share of the cost that is saved.

    `step_share` is the relative cost of a generated token with the smaller output layer. A prompt passes through that
    layer only once, so the cost of its tokens is unchanged.
    """

    def saving(share: float) -> float:
        cost = after["prompt"] + share * decode_cost * after["completion"]
        return 1 - cost / (before["prompt"] + decode_cost * before["completion"])

    return {
        "tokens": {field: {"before": before[field], "after": after[field]} for field in before},
        "token_saving": saving(1),
        "predicted_saving": saving(step_share),
    }


def new_tokens(table: Table, base: Table, first_new: int, sample: Sample) -> list[dict[str, Any]]:
    """Return each new token with its uses in the sample and the share of the cost that it saves, best first."""
    ids, starts = sample.encode(table)
    old_starts = sample.encode(base)[1]
    saved = np.diff(np.searchsorted(old_starts, [*starts, len(sample.text)])) - 1
    worth = np.bincount(ids, saved * sample.price[starts], table.size) / max(sample.price[old_starts].sum(), 1)
    uses = np.bincount(ids, minlength=table.size)
    return [
        {
            "text": table.backend.decode([index]),
            "kind": "merge" if index < len(table.tokens) else "macro",
            "uses": int(uses[index]),
            "saving": float(worth[index]),
        }
        for index in sorted(range(first_new, table.size), key=lambda index: -worth[index])
    ]
