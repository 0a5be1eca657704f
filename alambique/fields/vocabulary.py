"""Cut an encoder's vocabulary to what a task's language needs. A multilingual one is most of the model's weight."""

import json
import math
from collections import Counter
from collections.abc import Sequence

from tokenizers import Tokenizer

SAMPLED_CHARS = 2_000_000


def cut_tokenizer(tokenizer: Tokenizer, texts: Sequence[str], size: int) -> str:
    """Return tokenizer.json with at most `size` tokens: those of the texts, and then those that look like them.

    The texts are split into the same tokens as before. A BPE tokenizer stays whole, since its merges need every piece.
    """
    stored = json.loads(tokenizer.to_str()) | {"truncation": None, "padding": None}
    model, vocabulary = stored["model"], tokenizer.get_vocab()
    if len(vocabulary) <= size or model["type"] not in ("WordPiece", "Unigram"):
        return json.dumps(stored, ensure_ascii=False)
    sample = texts[:: 1 + sum(map(len, texts)) // SAMPLED_CHARS]
    uses = Counter(token for encoding in tokenizer.encode_batch_fast(sample) for token in encoding.ids)
    spelt = {index: _letters(token, model["type"]) for token, index in vocabulary.items()}
    triples = Counter(spelt[index][at : at + 3] for index in uses for at in range(len(spelt[index])))
    letters = {letter for index in uses for letter in spelt[index]}
    special = {token["id"] for token in stored["added_tokens"]}

    def rank(index: int) -> tuple[int, float]:
        token = spelt[index]
        if index in special or index in uses:
            return int(index not in special) + (index not in special and len(token) > 2), -uses[index]
        if len(token.strip()) == 1 and (token.strip() in letters or (token < "\u0250" and token.strip() < "\u0250")):
            return 1, 0
        if not letters.issuperset(token):
            return 4, index
        likeness = [math.log(0.2 + triples[token[at : at + 3]]) for at in range(max(len(token) - 2, 1))]
        return 3, math.log(100 + index) - min(likeness) / 2 - sum(likeness) / len(likeness) / 2

    kept = sorted(sorted(spelt, key=rank)[:size])
    renumbered = {old: new for new, old in enumerate(kept)}
    if model["type"] == "Unigram":
        model |= {"vocab": [model["vocab"][old] for old in kept if old < len(model["vocab"])]}
        model["unk_id"] = renumbered[model["unk_id"]]
    else:
        model["vocab"] = {token: renumbered[old] for token, old in model["vocab"].items() if old in renumbered}
    for token in stored["added_tokens"]:
        token["id"] = renumbered[token["id"]]
    framing = stored["post_processor"] or {}
    for token in framing.get("special_tokens", {}).values():
        token["ids"] = [renumbered[old] for old in token["ids"]]
    for role in {"cls", "sep"} & framing.keys():
        framing[role][1] = renumbered[framing[role][1]]
    return json.dumps(stored, ensure_ascii=False)


def _letters(token: str, kind: str) -> str:
    """Return a token in lower case, with a space before it if it starts a word."""
    if kind == "WordPiece":
        token = token[2:] if token.startswith("##") else f" {token}"
    return token.replace("▁", " ").lower()
