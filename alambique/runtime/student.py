"""Load a field student from its folder, and answer with it.

model = load("release/")
(result,) = model.predict(["some text"])
print(result.value, result.confidence, result.sure, result.spans)
"""

import json
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from alambique.runtime.decoding import Calibration, Decoder, softmax
from alambique.runtime.plan import Plan
from alambique.runtime.prediction import Prediction
from alambique.runtime.question import question_keys
from alambique.runtime.words import Bounds, context_keys, split_windows, split_words, text_keys, word_keys

FORMAT = 1
MODEL_FILE = "model.onnx"
MAX_CHARS = 200_000
ROWS_A_THREAD = 8


@dataclass(frozen=True)
class Settings:
    """Holds what config.json stores under "student", beside the plan."""

    window: int  # A text of more words than this is read in pieces, since training had none so long.
    encoder_window: int  # The encoder reads this many tokens at once.
    mixing: dict[str, float]  # It weighs each output of the graph.
    moves: list[list[float]]
    calibration: dict[str, float] = field(default_factory=dict)


class Choice(NamedTuple):
    choice: str
    probabilities: dict[str, float]
    confidence: float


def token_inputs(tokenizer: Any, text: str, words: Bounds, size: int) -> dict[str, np.ndarray]:
    """Return a text's tokens in overlapping windows of equal length, and which of them make up each word."""
    encoding = tokenizer.encode(text.encode("utf-8", "replace").decode())
    ids, ends = np.array(encoding.ids, np.int64), np.array([end for _, end in encoding.offsets[1:-1]], np.int64)
    owners = np.maximum(np.searchsorted([start for start, _ in words], ends - 1, "right") - 1, 0)[:, None]
    count, inner = len(ends), size - 2
    if count <= inner:
        return {"tokens": ids[None], "token_places": np.arange(1, count + 1), "token_words": owners}
    starts = np.linspace(0, count - inner, math.ceil((count - inner) / (0.75 * inner)) + 1).astype(np.int64)
    tokens = np.stack([np.concatenate([ids[:1], ids[1 + start :][:inner], ids[-1:]]) for start in starts])
    # Each token is taken from the window that has the most text on both sides of it.
    windows = np.searchsorted((starts[:-1] + starts[1:] + inner) / 2, np.arange(count), "right")
    places = windows * size + np.arange(count) - starts[windows] + 1
    return {"tokens": tokens, "token_places": places, "token_words": owners}


def open_session(model: str | bytes) -> Any:
    """Return a session of one thread. Texts go through it one by one, so no answer depends on its batch."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class FieldStudent:
    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        session: Any,
        tokenizer: Any,
        threshold: float = math.inf,
        threads: int = 0,
    ) -> None:
        self.plan, self.settings, self.threshold, self._threads = plan, settings, threshold, threads or usable_cores()
        self._session, self._tokenizer = session, tokenizer
        self._inputs = {each.name for each in session.get_inputs()}
        self._outputs = [each.name for each in session.get_outputs()]
        self.decoder = Decoder(plan, np.array(settings.moves, np.float32), Calibration(**settings.calibration))

    def predict(self, inputs: Sequence[str]) -> list[Prediction]:
        """Return an answer to each text, with its `value`, `confidence`, `sure` and `spans`."""
        inputs = [inputs] if isinstance(inputs, str) else list(inputs)
        threads = min(self._threads, len(inputs) // ROWS_A_THREAD) if "tokens" in self._inputs else 1
        if threads < 2:
            return list(map(self._predict, inputs))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(self._predict, inputs))

    def _predict(self, text: str) -> Prediction:
        found = self.decoder.decode(text, *self.scores(text))
        return replace(found, sure=found.confidence >= self.threshold)

    def scores(self, text: str) -> tuple[Bounds, np.ndarray, np.ndarray]:
        """Return a text's words, their scores [words, tags], and the logits of all labels."""
        if len(text) > MAX_CHARS:
            raise ValueError(f"the input has {len(text):,} characters, and the student reads {MAX_CHARS:,} at most.")
        words = split_words(text)
        asked = question_keys(text, words, self.plan.question)  # These carry the question into every piece.
        if len(words) <= self.settings.window:
            return words, *self._mixed(text, words, asked)
        pieces = []
        for first, stop in split_windows(text, words, self.settings.window):
            shift = words[first][0]
            inner = [(start - shift, end - shift) for start, end in words[first:stop]]
            pieces.append(self._mixed(text[shift : words[stop - 1][1]], inner, asked[first:stop]))
        logits = np.stack([each for _, each in pieces])
        joined = np.average(logits, 0, [len(each) for each, _ in pieces]) if logits.size else logits[0]
        for head, place in zip(self.plan.heads, self.decoder.slices, strict=True):
            if head.several:
                joined[place] = logits[:, place].max(0)
            elif head.optional:  # A value that one piece gives is not outvoted by the pieces that say nothing.
                joined[place] = min(logits[:, place], key=lambda each: softmax(each)[0])
        return words, np.concatenate([each for each, _ in pieces]), joined

    def _mixed(self, text: str, words: Bounds, asked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        keys = np.hstack([word_keys(text, words), asked])
        given = {"word_keys": keys} if "word_keys" in self._inputs else {}
        if "context_keys" in self._inputs:
            given["context_keys"] = context_keys(keys)
        if "text_keys" in self._inputs:
            given["text_keys"], given["text_counts"] = text_keys(text, keys)
        if "tokens" in self._inputs:
            given |= token_inputs(self._tokenizer, text, words, self.settings.encoder_window)
        sums = {"tags": np.zeros((len(words), self.plan.tag_count), np.float32), "labels": self._no_labels.copy()}
        for name, output in zip(self._outputs, self._session.run(None, given), strict=True):
            sums[name.partition("_")[2]] += self.settings.mixing[name] * output
        return sums["tags"], sums["labels"]

    @property
    def _no_labels(self) -> np.ndarray:
        return np.zeros(self.decoder.slices[-1].stop if self.plan.heads else 0, np.float32)

    def decide(self, state: Any, question: str = "", options: Sequence[str] = ()) -> Choice:
        """Choose a label for `state`, which is text or JSON. `options` narrows the labels, and `question` is unused."""
        text = state if isinstance(state, str) else json.dumps(state, ensure_ascii=False)
        known = dict(zip(self.plan.labels, softmax(self.scores(text)[2].astype(float)).tolist(), strict=False))
        if not known.keys() & set(options or known):
            raise ValueError("the student chooses among the labels that it was trained on, and none is an option.")
        return self.choice({option: known.get(option, 0.0) for option in options or known})

    def choice(self, chances: dict[str, float]) -> Choice:
        """Return the likeliest option, given each one's probability among all the labels."""
        best, total = max(chances, key=chances.__getitem__), sum(chances.values()) or 1.0
        probabilities = {option: chance / total for option, chance in chances.items()}
        return Choice(best, probabilities, self.decoder.calibration.confidence(chances[best]))


def load(folder: str | Path = Path(__file__).parent, threads: int = 0) -> FieldStudent:
    """Load the student in `folder`. A long list of inputs is shared among `threads`, which default to the cores."""
    folder = Path(folder)
    stored = json.loads((folder / "config.json").read_bytes())["student"]
    settings = Settings(**stored["settings"])
    tokenizer = Tokenizer.from_file(str(file)) if (file := folder / "tokenizer.json").is_file() else None
    tokenizer = tokenizer.compile() if tokenizer and hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
    trusted = json.loads(file.read_bytes()) if (file := folder / "confidence.json").is_file() else {}
    session = open_session(str(folder / MODEL_FILE))
    return FieldStudent(
        Plan.of(stored["plan"]), settings, session, tokenizer, trusted.get("threshold", math.inf), threads
    )
