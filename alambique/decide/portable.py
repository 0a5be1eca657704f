"""Lay a decision out as tokens, and turn an encoder's states into probabilities and a confidence.

Training, evaluation and the ONNX release all go through `Layout.lay_out`. A release holds this very file as decide.py,
so it needs numpy and tokenizers, onnxruntime for `load`, and nothing of Alambique.

    joint      [CLS] state [SEP] question [SEP] [OPT] first [SEP] [OPT] second [SEP] ...
    separate   the same tokens, cut before each [OPT] into passes of their own

An option's score is the cosine between the mean vector of its tokens and that of the state's.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

ONNX_FILE = "model.onnx"


class TooLong(ValueError):
    """Says that a decision does not fit the model's context. Nothing is ever cut to fit."""


@dataclass(frozen=True)
class Head:
    """Holds all that a decision model adds to its encoder, as config.json stores it under "decision"."""

    attention: str
    context: int
    begin: int
    end: int
    marker: int
    scale: float  # This turns cosines into logits.
    presence: Sequence[float]  # This slope and intercept turn the best cosine into the log-odds that any is right.
    question: str = ""  # This is set if training asked only one question.
    options: Sequence[str] = ()  # This is set if training offered only one set of options.
    format: int = 1


class Pass(NamedTuple):
    """Holds one sequence for the encoder, and the spans of it that are each pooled into a vector."""

    ids: tuple[int, ...]
    spans: tuple[tuple[int, int], ...]


class Decision(NamedTuple):
    choice: str
    probabilities: dict[str, float]
    confidence: float


def state_text(state: Any) -> str:
    """Return the state as text. JSON is spelt one way, whether it comes as a value or as text."""
    if not isinstance(state, str):
        return json.dumps(state, ensure_ascii=False, sort_keys=True)
    try:
        return state_text(json.loads(state)) if state.lstrip().startswith(("{", "[")) else state.strip()
    except (ValueError, RecursionError):
        return state.strip()


def option_text(option: str) -> str:
    """Return a label such as card_declined or PlayMusic as the words that it is made of."""
    return re.sub(r"_+|(?<=[a-z]{2})(?=[A-Z])", " ", option).strip() if option.isidentifier() else option


def _text_encoder(tokenizer: Tokenizer) -> Callable[..., Any]:
    """Return an `encode` that neither cuts nor pads, and that reads "[OPT]" in a user's text as text."""
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on, only a compiled tokenizer encodes.
        return partial(tokenizer.compile().encode, encode_special_tokens=True, padding=None, truncation=None)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer.encode


class Layout:
    def __init__(self, tokenizer: Tokenizer, head: Head) -> None:
        self.head, self._encode = head, _text_encoder(tokenizer)
        self.option = lru_cache(1 << 16)(lambda option: self._alone(head.marker, option_text(option)))
        self._state = lru_cache(8)(partial(self._alone, head.begin))  # Many questions may share one long state.

    def lay_out(self, state: Any, question: str, options: Sequence[str]) -> list[Pass]:
        """Return a decision's passes, or raise TooLong. Options that do not fit beside the state go in further ones."""
        head, texts = self.head, [text for text in (state_text(state), question.strip()) if text] or [""]
        for text in texts:  # An encoding weighs 100 times its text, so a huge one is judged by its start.
            if len(text) > 1 << 20 and (least := len(self._encode(text[: 1 << 20]).ids)) > 2 * head.context:
                raise TooLong(f"the text takes over {least:,} tokens, and the model reads {head.context:,}")
        ids, (span,) = self._state(texts[0])
        ids += self._alone(head.begin, texts[1]).ids[1:] if texts[1:] else ()
        offered = [self.option(option) for option in options]
        longest = max(len(option.ids) for option in offered)
        needed = len(ids) + longest if head.attention == "joint" else max(len(ids), longest)
        if needed > head.context:
            what = {len(ids): "the state and question take", longest: "an option takes"}.get(
                needed, "the state, the question and one option take"
            )
            raise TooLong(f"{what} {needed:,} tokens, and the model reads {head.context:,}")
        passes = [Pass(ids, (span,))]
        if head.attention != "joint":
            return passes + offered
        for option in offered:
            if len(passes[-1].ids) + len(option.ids) > head.context:
                passes.append(Pass(ids, (span,)))
            so_far, spans = passes[-1]
            passes[-1] = Pass(so_far + option.ids, (*spans, (len(so_far), len(so_far) + len(option.ids))))
        return passes

    def gather(self, decisions: Sequence[Sequence[Pass]]) -> tuple[list[Pass], list[np.ndarray]]:
        """Return the distinct passes, and for each decision the indices [options, 2] of the spans to compare."""
        firsts: dict[Pass, int] = {}
        total, pairs = 0, []
        for passes in decisions:
            for each in passes:
                if each not in firsts:
                    firsts[each], total = total, total + len(each.spans)
            if self.head.attention == "joint":
                found = [(firsts[each], firsts[each] + n) for each in passes for n in range(1, len(each.spans))]
            else:
                state = firsts[passes[0]]
                found = [(state, firsts[each]) for each in passes[1:]]
            pairs.append(np.array(found))
        return list(firsts), pairs

    def _alone(self, first: int, text: str) -> Pass:
        ids = (first, *self._encode(text, add_special_tokens=False).ids, self.head.end)
        return Pass(ids, ((0, len(ids)),))


def weigh(cosines: np.ndarray, head: Head) -> tuple[np.ndarray, float]:
    """Return each option's probability, and the confidence that the best is right, allowing that none may be."""
    weights = np.exp(head.scale * (cosines.astype(np.float64) - cosines.max()))
    probabilities, (slope, intercept) = weights / weights.sum(), head.presence
    return probabilities, float(probabilities.max() * np.exp(-np.logaddexp(0, -slope * cosines.max() - intercept)))


class Decider:
    def __init__(self, layout: Layout, encode: Callable[[Sequence[Pass]], np.ndarray]) -> None:
        """`encode` gives the unit vector [spans, hidden] of every span of the passes."""
        self.layout, self.encode = layout, encode

    def cosines(self, decisions: Sequence[Sequence[Pass]]) -> list[np.ndarray]:
        passes, pairs = self.layout.gather(decisions)
        vectors = self.encode(passes) if passes else np.empty(0)
        return [np.einsum("oh,oh->o", vectors[each[:, 0]], vectors[each[:, 1]]) for each in pairs]

    def conclude(self, options: Sequence[str], cosines: np.ndarray) -> Decision:
        probabilities, confidence = weigh(cosines, self.layout.head)
        choice = options[int(cosines.argmax())]
        return Decision(choice, dict(zip(options, probabilities.tolist(), strict=True)), confidence)

    def decide(self, state: Any, question: str = "", options: Sequence[str] = ()) -> Decision:
        """Choose an option for `state`, which is text or JSON. Question and options default to those of training."""
        options = options or self.layout.head.options
        if len(set(options)) < max(len(options), 2):
            raise ValueError("give two or more options, all different")
        passes = self.layout.lay_out(state, question or self.layout.head.question, options)
        return self.conclude(options, self.cosines([passes])[0])


def load(folder: str | Path = Path(__file__).parent, threads: int = 0) -> Decider:
    """Load the ONNX model of a release. With threads=0, onnxruntime chooses."""
    import onnxruntime

    head = Head(**json.loads(Path(folder, "config.json").read_bytes())["decision"])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(str(Path(folder, ONNX_FILE)), settings, ["CPUExecutionProvider"])

    def vectors(each: Pass) -> np.ndarray:
        # A pass goes alone: without padding, attention needs no mask and onnxruntime computes it in tiles.
        (states,) = session.run(None, {"input_ids": np.array([each.ids], np.int64)})[0]
        sums = np.stack([states[start:stop].sum(0) for start, stop in each.spans])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    remembered = lru_cache(1 << 14)(vectors)

    def encode(passes: Sequence[Pass]) -> np.ndarray:
        return np.concatenate([(remembered if each.ids[0] == head.marker else vectors)(each) for each in passes])

    return Decider(Layout(Tokenizer.from_file(str(Path(folder, "tokenizer.json"))), head), encode)
