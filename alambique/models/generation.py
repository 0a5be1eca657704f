"""Continue a prompt with any MODEL."""

import logging
import unicodedata
from dataclasses import dataclass

import torch
from tokenizers import Tokenizer
from transformers import GenerationConfig

from alambique.errors import InputError
from alambique.models.building import frozen_model, quieten
from alambique.models.devices import choose_device
from alambique.models.resolve import ModelRef

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float  # 0 is greedy
    top_p: float
    repetition_penalty: float
    seed: int | None


def generate(model: ModelRef, prompt: str, sampling: Sampling) -> str:
    """The continuation alone. A prompt, unlike a corpus, may spell special tokens."""
    quieten()
    vocabulary = model.vocabulary
    tokenizer = Tokenizer.from_str(vocabulary.backend.to_str())
    ids = tokenizer.encode(unicodedata.normalize("NFC", prompt), add_special_tokens=False).ids
    if ids[: len(vocabulary.begin)] != vocabulary.begin:
        ids = vocabulary.begin + ids
    ids = ids or [vocabulary.end]
    room = model.context - len(ids) if model.context else sampling.max_tokens
    if room < 1:
        raise InputError(f"the prompt has {len(ids)} tokens, and the model's context is {model.context}. Shorten it.")
    if room < sampling.max_tokens:
        log.info("The context of %d tokens leaves room for %d more.", model.context, room)
    device = choose_device()
    loaded = frozen_model(model, device)
    stated = loaded.generation_config.eos_token_id
    ends = {vocabulary.end, *(stated if isinstance(stated, list) else [stated])} - {None}
    random = {"do_sample": True, "temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
    # Replaced, not merged: the model's own defaults would otherwise fill in whatever the flags leave unsaid.
    loaded.generation_config = GenerationConfig(
        max_new_tokens=min(room, sampling.max_tokens),
        repetition_penalty=sampling.repetition_penalty,
        eos_token_id=sorted(ends),
        pad_token_id=vocabulary.end,
        **(random if sampling.temperature > 1e-4 else {}),
    )
    torch.seed() if sampling.seed is None else torch.manual_seed(sampling.seed)
    inputs = torch.tensor([ids], device=device)
    output = loaded.generate(input_ids=inputs, attention_mask=torch.ones_like(inputs))[0].tolist()
    # Decoded together with the prompt, since SentencePiece drops the space that starts a text.
    return vocabulary.decode(output)[len(vocabulary.decode(ids)) :]
