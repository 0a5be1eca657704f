"""Measure how far a GGUF's predictions are from the full model's, both computed by llama.cpp.

llama-perplexity scores the second half of windows of running text, and cannot be given special tokens. A model that
answers prompts needs its own rows instead, scored on their answers. So llama-server returns the last hidden states of
those rows, and the file's own output layer turns them into logits here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import dequantize

from alambique.backends.llama_server import llama_server, post_json
from alambique.data.tokens.batches import Row
from alambique.data.tokens.shards import IGNORE
from alambique.release.gguf.container import read_tensors

CHUNK_LOGITS = 1 << 24
WRITTEN_ROWS, WRITTEN_TOKENS = 16, 128


@dataclass(frozen=True)
class Loss:
    kl: float  # This is the mean KL divergence from the full model, in nats.
    same_top: float  # This is the share of tokens at which both models rank the same token first.
    tokens: int


@dataclass(frozen=True)
class Predictions:
    states: np.ndarray  # [targets, hidden]
    head: np.ndarray  # [vocabulary, hidden]

    def log_probabilities(self, targets: slice) -> np.ndarray:
        logits = (self.states[targets] @ self.head.T).astype(np.float64)
        logits -= logits.max(1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def predict(gguf: Path, rows: Sequence[Row], logit_scale: float) -> Predictions:
    """Return what `gguf` predicts at the targets of `rows`."""
    room = max(len(inputs) for inputs, _ in rows) + 1
    options = ["--embeddings", "--pooling", "none", "--batch-size", str(room), "--ubatch-size", str(room)]
    states = []
    with llama_server(gguf, context=room, options=options) as url:
        for inputs, labels in rows:
            (reply,) = post_json(url, "/embeddings", {"content": inputs.tolist()})
            states.append(np.array(reply["embedding"], np.float32)[labels != IGNORE])
    tensors = {tensor.name: tensor for tensor in read_tensors(gguf)}
    head = tensors.get("output.weight") or tensors["token_embd.weight"]
    return Predictions(np.concatenate(states) / logit_scale, dequantize(head.data, head.tensor_type))


def compare(full: Predictions, quantised: Predictions) -> Loss:
    count, step = len(full.states), max(1, CHUNK_LOGITS // len(full.head))
    kl = same = 0.0
    for start in range(0, count, step):
        wanted, found = (each.log_probabilities(slice(start, start + step)) for each in (full, quantised))
        kl += float((np.exp(wanted) * (wanted - found)).sum())
        same += int((wanted.argmax(1) == found.argmax(1)).sum())
    return Loss(round(kl / count, 4), round(same / count, 3), count)


def written_rows(full: Path, start: list[int], context: int) -> list[Row]:
    """Return rows that the model writes itself after the ids `start`, with fixed seeds."""
    request = {"prompt": start, "n_predict": max(1, min(WRITTEN_TOKENS, context - len(start) - 1))}
    options = {"temperature": 1, "ignore_eos": True, "return_tokens": True, "cache_prompt": False}
    rows = []
    with llama_server(full, context=len(start) + WRITTEN_TOKENS + 1) as url:
        for seed in range(WRITTEN_ROWS):
            ids = np.array(start + post_json(url, "/completion", request | options | {"seed": seed})["tokens"])
            rows.append((ids[:-1], ids[1:]))
    return rows
