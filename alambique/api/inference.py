"""Load a model once, and use it from Python."""

import math
import os
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from alambique.api.arguments import Location
from alambique.api.messages import showing_messages
from alambique.errors import InputError

if TYPE_CHECKING:
    from alambique.backends.answerers import Answerer
    from alambique.decide.portable import Decider, Decision
    from alambique.models.generation import TextGenerator
    from alambique.models.resolve import ModelRef
    from alambique.runtime.prediction import Prediction, Predictor


class Answer(NamedTuple):
    text: str
    confidence: float


class Model:
    """Holds a model's weights, which are read at the first call and then serve all later ones."""

    def __init__(self, source: "ModelRef | Path", device: str) -> None:
        """A path is that of a GGUF file."""
        self._source, self._device, self._open = source, device, ExitStack()
        weakref.finalize(self, self._open.close)

    @showing_messages()
    def generate(
        self,
        prompts: Iterable[str],
        *,
        max_tokens: int = 100,
        temperature: float = 0.8,
        top_p: float = 0.95,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
    ) -> list[str]:
        """Return the continuation of each prompt. A temperature of 0 is greedy."""
        texts = _texts(prompts)
        if not 0.01 <= repetition_penalty <= 100:
            raise InputError("--repetition-penalty must lie between 0.01 and 100; 1 turns it off.")
        if not (max_tokens >= 1 and 0 <= temperature < math.inf and 0 < top_p <= 1):
            raise InputError("max_tokens must be at least 1, temperature at least 0, and top_p between 0 and 1.")

        from alambique.backends.continuation import served_continuation
        from alambique.models.sampling import Sampling

        sampling = Sampling(max_tokens, temperature, top_p, repetition_penalty, seed)
        if isinstance(self._source, Path):
            if not all(texts):
                raise InputError("llama.cpp cannot continue an empty prompt. Give it a first word.")
            return [served_continuation(self._server, text, sampling) for text in texts]
        self._model.check_language_model()

        from alambique.models.generation import encode_text

        encoded = [encode_text(self._model, text, max_tokens) for text in texts]
        return [self._generator.continuation(ids, self._generator.write(ids, sampling)) for ids in encoded]

    @showing_messages()
    def answer(self, prompts: Iterable[str], *, max_tokens: int = 512) -> list[Answer]:
        """Return the greedy answer to each prompt, laid out as in training, with its `text` and `confidence`.

        The confidence is the model's probability of the whole answer. It is 0 if the prompt is too long or the answer
        was cut off, so that a threshold passes such rows on.
        """
        from alambique.students.asking import replies_to, takes_bare_prompts

        texts = _texts(prompts)
        if max_tokens < 1:
            raise InputError("max_tokens must be at least 1.")
        replies = replies_to(self._answerer, texts, takes_bare_prompts(self._model), max_tokens)
        return [Answer(reply.text, confidence) for reply, confidence in replies]

    @showing_messages()
    def predict(self, inputs: Iterable[str]) -> "list[Prediction]":
        """Return a student's answer to each input, with its `value`, `confidence`, `sure` and `spans`."""
        try:
            return self._predictor.predict(_texts(inputs))
        except ValueError as error:
            raise InputError(str(error)) from error

    @showing_messages()
    def decide(self, states: Iterable[Any], *, question: str = "", options: Sequence[str] = ()) -> "list[Decision]":
        """Return a decision for each state, with its `choice`, `probabilities` and `confidence`.

        A state is text, or anything that JSON can hold. The question and options default to those of training.
        """
        from alambique.decide.predict import decide_states

        return decide_states(self._decider, _listed(states), question, options)

    @property
    def _model(self) -> "ModelRef":
        if isinstance(self._source, Path):
            raise InputError(
                f"{self._source}: a GGUF file can only `generate` or `predict`. Load its run or its release."
            )
        return self._source

    @cached_property
    def _server(self) -> str:
        from alambique.backends.llama_server import llama_server

        assert isinstance(self._source, Path)
        return self._open.enter_context(llama_server(self._source))

    @cached_property
    def _predictor(self) -> "Predictor":
        from alambique.students.loading import open_predictor

        spec = str(self._source) if isinstance(self._source, Path) else self._source.spec
        return self._open.enter_context(open_predictor(spec, self._device))

    @cached_property
    def _generator(self) -> "TextGenerator":
        from alambique.models.generation import TextGenerator

        return TextGenerator(self._model, self._device)

    @cached_property
    def _answerer(self) -> "Answerer":
        from alambique.backends.answerers import local_answerer

        return local_answerer(self._model, self._device)

    @cached_property
    def _decider(self) -> "Decider":
        from alambique.decide.model import load_decider

        return load_decider(self._model, self._device)


def _listed(inputs: Iterable[Any]) -> list[Any]:
    return [inputs] if isinstance(inputs, str | dict) else list(inputs)


def _texts(prompts: Iterable[str]) -> list[str]:
    from alambique.data.files.data_file import is_unicode

    texts = _listed(prompts)
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise InputError(f"prompt {number} is {text!r:.40}, which is not text.")
    if not all(map(is_unicode, texts)):
        raise InputError("PROMPT is not valid UTF-8. Set the terminal's encoding to UTF-8.")
    return texts


@showing_messages()
def load(model: Location, *, device: str = "auto") -> Model:
    """Open a run, a release, a model folder or a Hub model, to `predict`, `generate`, `answer` or `decide`.

    A .gguf file can `generate` or `predict`, in llama.cpp.
    """
    from alambique.backends.llama_server import check_gguf, names_gguf
    from alambique.models.resolve import resolve

    if names_gguf(os.fspath(model)):
        return Model(check_gguf(Path(model).expanduser()), device)
    return Model(resolve(os.fspath(model)).check_model(), device)
