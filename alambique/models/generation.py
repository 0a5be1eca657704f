"""Continue a prompt with any MODEL, at once or as the text comes."""

import logging
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import GenerationConfig

from alambique.data.tokens.chat import AnswerEncoder
from alambique.errors import InputError
from alambique.kernels.devices import choose_device
from alambique.models.load import frozen_model, stated_ends
from alambique.models.pretrained import isolated
from alambique.models.resolve import ModelRef
from alambique.models.sampling import Sampling

log = logging.getLogger(__name__)


class TextGenerator:
    """A loaded model. A prompt that extends the last text, as a chat's next turn does, reuses its keys and values."""

    def __init__(self, model: ModelRef, device: str = "auto") -> None:
        self.vocabulary, self._context = model.vocabulary, model.context
        self._device = choose_device(device)
        self._model = frozen_model(model, self._device)
        self.ends = {self.vocabulary.end, *stated_ends(self._model)}
        self._cached: tuple[list[int], Any] = [], None

    def stop_at_end_of_turn(self) -> None:
        self.ends.add(AnswerEncoder(self.vocabulary).turn_end)

    @isolated()
    def write(self, ids: list[int], sampling: Sampling, on_token: Callable[[int], None] | None = None) -> list[int]:
        """The tokens after `ids`, with the end token if one came. The caller leaves room for one in the context."""
        random = {"do_sample": True, "temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
        # Replaced, not merged: the model's own defaults would otherwise fill in whatever the flags leave unsaid.
        self._model.generation_config = GenerationConfig(
            max_new_tokens=min(self._context - len(ids), sampling.max_tokens) if self._context else sampling.max_tokens,
            repetition_penalty=sampling.repetition_penalty,
            eos_token_id=sorted(self.ends),
            pad_token_id=self.vocabulary.end,
            return_dict_in_generate=True,
            **(random if sampling.temperature > 1e-4 else {}),
        )
        (seen, cache), self._cached = self._cached, ([], None)  # an interrupted call leaves the cache half-written
        extends = cache is not None and len(seen) < len(ids) and ids[: len(seen)] == seen
        torch.seed() if sampling.seed is None else torch.manual_seed(sampling.seed)
        inputs = torch.tensor([ids], device=self._device)
        output = self._model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            streamer=on_token and _NewTokens(on_token),
            **({"cache": cache} if extends else {}),
        )
        whole = output.sequences[0].tolist()
        self._cached = whole[:-1], output.cache
        return whole[len(ids) :]

    def continuation(self, ids: list[int], new: Iterable[int]) -> str:
        # Decoded together with the prompt, since SentencePiece drops the space that starts a text.
        return self.vocabulary.decode([*ids, *new])[len(self.vocabulary.decode(ids)) :]


class _NewTokens:
    """transformers' streamer protocol, which is given the prompt first."""

    def __init__(self, on_token: Callable[[int], None]) -> None:
        self._on_token, self._past_prompt = on_token, False

    def put(self, tokens: torch.Tensor) -> None:
        if self._past_prompt:
            self._on_token(int(tokens.item()))
        self._past_prompt = True

    def end(self) -> None:
        pass


def encode_text(model: ModelRef, prompt: str, max_tokens: int) -> list[int]:
    """Return the ids of a prompt to continue. A prompt, unlike a corpus, may spell special tokens."""
    vocabulary = model.vocabulary
    ids = vocabulary.reading_specials.encode(unicodedata.normalize("NFC", prompt), add_special_tokens=False).ids
    if ids[: len(vocabulary.begin)] != vocabulary.begin:
        ids = vocabulary.begin + ids
    ids = ids or [vocabulary.end]
    room = model.context - len(ids) if model.context else max_tokens
    if room < 1:
        raise InputError(f"the prompt has {len(ids)} tokens, and the model's context is {model.context}. Shorten it.")
    if room < max_tokens:
        log.info("The context of %d tokens leaves room for %d more.", model.context, room)
    return ids
