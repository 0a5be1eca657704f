"""Drop the tokens that cost least to lose, and never one that a remaining merge needs."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

import numpy as np

from alambique.data.rows.documents import Document
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.vocab.table import Table

# Without a target size, the tokens of this many first (and so commonest) merges stay, for words that the data lacks.
GENERAL_TOKENS = 8192


def usage(documents: Iterable[Document], vocabulary: Vocabulary, decode_cost: float) -> np.ndarray:
    """Return each id's occurrences in `documents`, [vocabulary], with generated ones weighted by `decode_cost`."""
    texts: dict[float, list[str]] = defaultdict(list)
    for document in documents:
        for role, text in document.turns or [("assistant", document.text)]:
            texts[decode_cost if role == "assistant" else 1].append(text)
    used = np.zeros(vocabulary.size)
    for price, batch in texts.items():
        ids = np.fromiter((token for ids in vocabulary.encode_all(batch) for token in ids), np.int64)
        used += price * np.bincount(ids, minlength=len(used))
    return used


def prune(table: Table, used: np.ndarray, protected: Collection[str], size: int | None) -> Table:
    """Return the table pruned to `size` tokens or, without a size, to the `used` tokens and the general ones.

    Unused tokens go first, starting with the rarest in the original's corpus. A text that keeps all its tokens is
    tokenised as before, because every merge that fired in it led to one of them.
    """
    cost = dict(zip(table.tokens, used.tolist(), strict=False))
    parts: defaultdict[str, list[str]] = defaultdict(list)
    rank: dict[str, int] = {}
    for index, pair in enumerate(table.merges):
        parts["".join(pair)] += pair
        rank.setdefault("".join(pair), index)
    needed = Counter(part for pieces in parts.values() for part in pieces)

    def entry(token: str) -> tuple[float, int, str]:
        return cost[token], -rank.get(token, len(table.merges)), token

    queue = [entry(token) for token in table.tokens if not needed[token] and token not in protected]
    heapq.heapify(queue)
    dropped: set[str] = set()
    while queue and table.size - len(dropped) > (size or 0):
        loss, order, token = heapq.heappop(queue)
        if size is None and (loss or (token in rank and -order < GENERAL_TOKENS)):
            break
        dropped.add(token)
        for part in parts[token][:2]:
            cost[part] += loss
        for part in parts[token]:
            needed[part] -= 1
            if not needed[part] and part not in protected:
                heapq.heappush(queue, entry(part))
    return table.without(dropped)
