"""Run the frozen encoder over the rows once, and give them to the training loop in batches of similar length."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from tokenizers import Tokenizer

from alambique.data.rows.corpus import stable_order
from alambique.fields.encoder import Encoder
from alambique.fields.graph import Graph
from alambique.fields.locating import Text
from alambique.fields.losses import Wanted, padded
from alambique.fields.network import Inputs
from alambique.fields.network_graph import add_encoder
from alambique.models.progress import Progress
from alambique.runtime.student import open_session, token_inputs, usable_cores

T = TypeVar("T")


@dataclass(frozen=True)
class Frozen:
    """Holds what the encoder makes of one row."""

    vectors: np.ndarray  # [words, width], in half precision
    sentence: np.ndarray


@dataclass(frozen=True)
class Item:
    features: np.ndarray  # [words, features]
    frozen: Frozen | None
    wanted: Wanted


class FrozenLayers:
    """Runs the same int8 graph that is shipped, so the network is trained on the very vectors that it will get."""

    def __init__(self, encoder: Encoder, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._window = tokenizer, len(encoder.positions)
        encoded = add_encoder(graph := Graph(), encoder)
        graph.output("vectors", encoded.vectors, "words", "width")
        graph.output("sentence", encoded.sentence, 1, encoder.hidden)
        self._session = open_session(graph.serialised())

    def run(self, texts: Sequence[Text]) -> list[Frozen]:
        return self._each(self._run, texts)

    def sentences(self, texts: Sequence[Text]) -> list[np.ndarray]:
        """Return only each text's sentence vector, which takes far less memory."""
        return self._each(lambda text: self._run(text).sentence, texts)

    def _each(self, encode: Callable[[Text], T], texts: Sequence[Text]) -> list[T]:
        progress, found = Progress(len(texts), "rows encoded"), []
        pool = ThreadPoolExecutor(usable_cores())
        try:
            for frozen in pool.map(encode, texts):
                found.append(frozen)
                progress.advance(1)
        finally:
            pool.shutdown(cancel_futures=True)
        return found

    def _run(self, text: Text) -> Frozen:
        given = token_inputs(self._tokenizer, text.text, text.words, self._window)
        given["word_keys"] = np.empty((len(text.words), 1), np.int64)  # The encoder only counts these.
        vectors, sentence = self._session.run(None, given)
        return Frozen(torch.from_numpy(vectors).half().numpy(), sentence[0])  # numpy converts one number at a time.


@dataclass(frozen=True)
class Batch:
    items: Sequence[Item]

    @property
    def tokens(self) -> int:
        return sum(len(item.features) for item in self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, part: slice) -> "Batch":
        return Batch(self.items[part])

    def tensors(self, device: torch.device) -> Inputs:
        def moved(array: np.ndarray) -> torch.Tensor:
            tensor = torch.from_numpy(array).to(device)
            return tensor.float() if tensor.is_floating_point() else tensor

        features = padded([item.features for item in self.items], kind=np.int64)
        plain = moved(features), moved(np.array([len(item.features) for item in self.items]))
        if not (frozen := [item.frozen for item in self.items if item.frozen]):
            return Inputs(*plain, None, None)
        vectors = moved(padded([each.vectors for each in frozen], kind=np.float16))
        return Inputs(*plain, vectors, moved(np.stack([each.sentence for each in frozen])))


def by_length(lengths: np.ndarray, order: np.ndarray, words: int) -> list[np.ndarray]:
    """Cut rows, which `order` ranks by about their length, into batches of about this many words."""
    batches, start, longest = [], 0, 0
    for at, length in enumerate(lengths[order].tolist()):
        longest = max(longest, length)
        if at > start and (at - start + 1) * longest > words:
            batches.append(order[start:at])
            start, longest = at, length
    return [*batches, order[start:]]


class Source:
    def __init__(self, items: Sequence[Item], name: str, words: int, seed: int) -> None:
        self._items, self._name, self._words, self._seed = items, name, words, seed
        self._lengths = np.array([len(item.features) for item in items])
        self.seek({name: {"pass": 0, "batch": 0, "tokens": 0}})

    def next_batch(self, progress: float) -> Batch:
        if self._cursor["batch"] == len(self._batches):
            self.seek({self._name: self._cursor | {"pass": self._cursor["pass"] + 1, "batch": 0}})
        batch = Batch([self._items[index] for index in self._batches[self._cursor["batch"]]])
        self._cursor["batch"] += 1
        self._cursor["tokens"] += batch.tokens
        return batch

    def position(self) -> dict[str, Any]:
        return {self._name: dict(self._cursor)}

    def seek(self, position: dict[str, Any]) -> None:
        self._cursor, count = dict(position[self._name]), len(self._items)
        key = self._seed, self._cursor["pass"]
        jittered = self._lengths * (1 + 0.2 * stable_order(count, *key) / count)
        batches = by_length(self._lengths, np.argsort(jittered, kind="stable"), self._words)
        self._batches = [batches[index] for index in stable_order(len(batches), *key, "batches")]

    def close(self) -> None:
        """Do nothing, since the rows are in memory."""
