"""Drive transformers and llama.cpp through one interface, using only the files of a release."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from alambique.backends.llama_server import llama_server, post_json
from alambique.models.load import frozen_folder, stated_ends
from alambique.models.pretrained import isolated, loading
from alambique.release.check.expected import Answer, Messages, answer_logits


class Runtime(Protocol):
    reads_gguf: bool

    def encode(self, text: str, add_special: bool) -> list[int]: ...

    def render(self, messages: Messages) -> str:
        """Return the text after which the assistant replies."""

    def answer(self, expected: Answer) -> list[int]:
        """Return the greedy answer to the same prompt, at least up to its first token that differs."""

    def stops_at(self, token: int) -> bool: ...


class _Transformers:
    reads_gguf = False

    def __init__(self, network: Any, tokenizer: Any) -> None:
        self._network, self._tokenizer = network, tokenizer

    def encode(self, text: str, add_special: bool) -> list[int]:
        return self._tokenizer(text, add_special_tokens=add_special).input_ids

    def render(self, messages: Messages) -> str:
        text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return str(text)

    def answer(self, expected: Answer) -> list[int]:
        return answer_logits(self._network, expected.prompt, expected.ids).argmax(-1).tolist()

    def stops_at(self, token: int) -> bool:
        return token in stated_ends(self._network)


class _LlamaCpp:
    reads_gguf = True

    def __init__(self, url: str) -> None:
        self._url = url

    def encode(self, text: str, add_special: bool) -> list[int]:
        return post_json(self._url, "/tokenize", {"content": text, "add_special": add_special})["tokens"]

    def render(self, messages: Messages) -> str:
        return post_json(self._url, "/apply-template", {"messages": messages})["prompt"]

    def answer(self, expected: Answer) -> list[int]:
        return self._complete(expected.prompt, len(expected.ids))["tokens"]

    def stops_at(self, token: int) -> bool:
        return self._complete([token], 2, logit_bias=[[token, 1e4]])["stop_type"] == "eos"

    def _complete(self, prompt: list[int], tokens: int, **settings: Any) -> dict[str, Any]:
        greedy = {"temperature": 0, "repeat_penalty": 1, "return_tokens": True, "cache_prompt": False}
        return post_json(self._url, "/completion", {"prompt": prompt, "n_predict": tokens} | greedy | settings)


@contextmanager
def in_transformers(release: Path) -> Iterator[Runtime]:
    with isolated():
        with loading("the release"):
            tokenizer = AutoTokenizer.from_pretrained(release, trust_remote_code=False)
        yield _Transformers(frozen_folder(release, None, torch.device("cpu")), tokenizer)


@contextmanager
def in_peft(release: Path, base: Path) -> Iterator[Runtime]:
    """Load a released adapter as its card says to: with its own tokenizer if it has one, or else with its base's."""
    with isolated():
        with loading("the release"):
            own = (release / "tokenizer.json").is_file()
            tokenizer = PreTrainedTokenizerFast.from_pretrained(release if own else base)
        yield _Transformers(frozen_folder(base, release, torch.device("cpu")), tokenizer)


@contextmanager
def in_llama_cpp(gguf: Path, context: int, lora: Path | None = None) -> Iterator[Runtime]:
    with llama_server(gguf, context=context, options=["--lora", str(lora)] if lora else []) as url:
        yield _LlamaCpp(url)
