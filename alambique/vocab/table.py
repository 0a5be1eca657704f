"""Hold a byte-level BPE as a table of tokens that can grow and shrink, and write it as a tokenizer.json."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import InputError

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
MACRO = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": False}

Pair = tuple[str, str]


@dataclass(frozen=True)
class Table:
    """Lists a BPE's tokens, merges and macros. An id is an index into `tokens` followed by `macros`."""

    layout: dict[str, Any]  # This is the original tokenizer.json.
    tokens: Sequence[str]  # They are in byte-level spelling, except for the original's added tokens.
    merges: Sequence[Pair]
    macros: Sequence[str] = ()

    @classmethod
    def read(cls, vocabulary: Vocabulary, name: str) -> Self:
        """Return the table of `vocabulary`, with the bytes that it lacks appended."""
        layout = json.loads(vocabulary.backend.to_str())
        if obstacle := _obstacle(layout):
            raise InputError(
                f"{name}: its tokenizer {obstacle}. Choose a model with a plain byte-level BPE, as SmolLM2, Qwen and "
                "Llama 3 have."
            )
        ids = vocabulary.backend.get_vocab()
        tokens = [*sorted(ids, key=ids.__getitem__), *(byte for byte in BYTES if byte not in ids)]
        return cls(layout, tokens, [(left, right) for left, right in layout["model"]["merges"]])

    def with_macros(self, macros: Sequence[str]) -> Self:
        table = replace(self, macros=list(macros))
        table.__dict__["_plain"] = self._plain  # Parsing the merges again would take most of a search's time.
        return table

    def with_merges(self, merges: Sequence[Pair]) -> Self:
        """Return the table with `merges` ranked last, so that each joins pieces that the original tokenizer left."""
        return replace(self, tokens=[*self.tokens, *map("".join, merges)], merges=[*self.merges, *merges])

    def without(self, dropped: Collection[str]) -> Self:
        return replace(
            self,
            tokens=[token for token in self.tokens if token not in dropped],
            merges=[pair for pair in self.merges if "".join(pair) not in dropped],
        )

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate([*self.tokens, *self.macros])}

    @property
    def size(self) -> int:
        return len(self.tokens) + len(self.macros)

    @property
    def added(self) -> list[str]:
        """Return the original's special and added tokens."""
        return [token["content"] for token in self.layout["added_tokens"]]

    @cached_property
    def lengths(self) -> np.ndarray:
        """Return the length in bytes of each id's text."""
        lengths = np.array([*map(len, self.tokens), *(len(macro.encode()) for macro in self.macros)])
        for index, token in self._plain.get_added_tokens_decoder().items():
            lengths[index] = len(token.content.encode())
        return lengths

    def to_json(self) -> str:
        # Normalized tokens would be looked for in a second pass, which llama.cpp does not make.
        added = [t | {"id": self.ids[t["content"]], "normalized": False} for t in self.layout["added_tokens"]]
        added += [{"id": self.ids[macro], "content": macro, **MACRO} for macro in self.macros]
        vocab = {token: index for index, token in enumerate(self.tokens)}
        changes = {
            "added_tokens": added,
            # It was NFC at most, which llama.cpp lacks and which keeps some text from round-tripping.
            "normalizer": None,
            "post_processor": self._renumbered(self.layout["post_processor"]),
            "model": self.layout["model"] | {"vocab": vocab, "merges": self.merges},
        }
        return json.dumps(self.layout | changes, ensure_ascii=False)

    @cached_property
    def _plain(self) -> Tokenizer:
        return Tokenizer.from_str(replace(self, macros=()).to_json())

    @cached_property
    def backend(self) -> Tokenizer:
        """Return a tokenizer that splits text as the written one will, but adds no special tokens around it."""
        tokenizer = Tokenizer(self._plain.model)
        tokenizer.pre_tokenizer, tokenizer.decoder = self._plain.pre_tokenizer, self._plain.decoder
        macros = [AddedToken(macro, **MACRO) for macro in self.macros]
        tokenizer.add_tokens([*self._plain.get_added_tokens_decoder().values(), *macros])
        tokenizer.encode_special_tokens = True
        return tokenizer

    def vocabulary(self, original: Vocabulary) -> Vocabulary:
        """Return the table as a vocabulary, with the special tokens and chat template of `original`."""
        settings = {key: value for key, value in original.config.items() if key != "added_tokens_decoder"}
        settings |= {"clean_up_tokenization_spaces": False} | (
            {"vocab_size": self.size} if "vocab_size" in settings else {}
        )
        files = {"tokenizer.json": self.to_json(), "tokenizer_config.json": json.dumps(settings)}
        return Vocabulary(original.files | files, "the adapted tokenizer")

    def _renumbered(self, step: Any) -> Any:
        match step:
            case {"processors": steps}:
                return step | {"processors": [self._renumbered(inner) for inner in steps]}
            case {"special_tokens": named}:
                ids = {name: [self.ids[token] for token in entry["tokens"]] for name, entry in named.items()}
                return step | {"special_tokens": {name: named[name] | {"ids": ids[name]} for name in named}}
            case {"cls": [first, _], "sep": [last, _]}:
                return step | {"cls": [first, self.ids[first]], "sep": [last, self.ids[last]]}
        return step


def _obstacle(layout: dict[str, Any]) -> str | None:
    """Return why text would not round-trip through an adapted form of this tokenizer, or None if it would."""

    def steps(key: str, children: str) -> list[dict[str, Any]]:
        return layout[key].get(children, [layout[key]]) if layout[key] else []

    model = layout["model"]
    byte_level = [step for step in steps("pre_tokenizer", "pretokenizers") if step["type"] == "ByteLevel"]
    if model["type"] != "BPE" or not byte_level or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        return "is not a byte-level BPE"
    if byte_level[0]["add_prefix_space"]:
        return "adds a space before each text"
    if changing := [step["type"] for step in steps("normalizer", "normalizers") if step["type"] != "NFC"]:
        return f"changes text ({changing[0]})"
    return None
