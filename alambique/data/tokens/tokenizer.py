"""Read any model's tokenizer from its tokenizer.json as it stands.

transformers 5 rebuilds the pipeline for some classes on loading (SmolLM2 loses its digit splitting), and then
disagrees with the model's training and with llama.cpp. So the file is the truth, here and in what we save.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer

from alambique.errors import InputError
from alambique.files import fingerprint, read_json

FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
BATCH_CHARS = 1 << 20
STRETCH_CHARS = 1 << 18
BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")


def stretches(text: str) -> Iterator[tuple[int, int, int]]:
    """Yield (begin, new, end) for each stretch of a text to encode alone, since an encoding weighs 100 times its text.

    Cuts fall between words, where a pre-tokenizer splits anyway. A stretch begins one character before what is `new`,
    because some tokenizers treat the start of a text specially.
    """
    new = 0
    while len(text) - new > 2 * STRETCH_CHARS:
        gap = BETWEEN_WORDS.search(text, new + STRETCH_CHARS, new + 2 * STRETCH_CHARS)
        end = gap.start() if gap else new + 2 * STRETCH_CHARS
        yield max(new - 1, 0), new, end
        new = end
    yield max(new - 1, 0), new, len(text)


class Vocabulary:
    def __init__(self, files: dict[str, str], origin: str, fallback_end: int | None = None) -> None:
        self.files = files
        try:
            self.backend = Tokenizer.from_str(files["tokenizer.json"])
            self.config: dict[str, Any] = json.loads(files.get("special_tokens_map.json", "{}"))
            stated = json.loads(files.get("tokenizer_config.json", "{}"))
        except Exception as error:  # tokenizers raises the base class.
            raise InputError(f"{origin}: its tokenizer files are damaged ({error}). Restore them.") from error
        self.config |= {key: value for key, value in stated.items() if value is not None}
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True  # A special token's spelling in the user's text stays text.
        end = self.special_id("eos_token")
        if end is None:
            end = fallback_end
            if end is None or self.backend.id_to_token(end) is None:
                raise InputError(f"{origin}: the tokenizer has no end token. Set eos_token in tokenizer_config.json.")
            self.config["eos_token"] = self.backend.id_to_token(end)
        self.end: int = end
        framed = self.backend.encode("a")
        self.begin: list[int] = framed.ids[: framed.special_tokens_mask.index(0)] if framed.ids else []

    @cached_property
    def reading_specials(self) -> Tokenizer:
        """Return a copy of the tokenizer that reads a special token's spelling as that token."""
        return Tokenizer.from_str(self.backend.to_str())

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / "tokenizer.json").is_file():
            raise InputError(f"{folder}: no tokenizer.json. Save the model's tokenizer there with save_pretrained.")
        files = {name: (folder / name).read_text("utf-8", "replace") for name in FILES if (folder / name).is_file()}
        end = read_json(folder / "config.json").get("eos_token_id") if (folder / "config.json").is_file() else None
        return cls(files, str(folder), end[0] if isinstance(end, list) else end)

    def overlaid(self, folder: Path) -> "Vocabulary":
        """Return this tokenizer with the settings and chat template that `folder` holds in place of its own."""
        own = {name: (folder / name).read_text("utf-8", "replace") for name in FILES if (folder / name).is_file()}
        if not own:
            return self
        files = {"tokenizer.json": self.files["tokenizer.json"]}
        stated = Vocabulary(files | own, str(folder), self.end)
        template = stated.chat_template or self.chat_template
        files["tokenizer_config.json"] = json.dumps(self.config | stated.config)
        return Vocabulary(files | ({"chat_template.jinja": template} if template else {}), str(folder), self.end)

    def save(self, folder: Path) -> None:
        config = {key: value for key, value in self.config.items() if key not in ("name_or_path", "auto_map")}
        config = {key: value for key, value in config.items() if not key.endswith("_file")}  # These are local paths.
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config["model_input_names"] = ["input_ids", "attention_mask"]
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in (self.files | {"tokenizer_config.json": json.dumps(config, indent=2) + "\n"}).items():
            (folder / name).write_bytes(text.encode())

    def special_text(self, role: str) -> str | None:
        token = self.config.get(role)
        return token.get("content") if isinstance(token, dict) else token

    def special_id(self, role: str) -> int | None:
        text = self.special_text(role)
        return self.backend.token_to_id(text) if text else None

    @cached_property
    def size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def _layout(self) -> dict[str, Any]:
        return json.loads(self.backend.to_str())

    @cached_property
    def unknown(self) -> int | None:
        model = self._layout["model"]
        return self.backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash that is equal for tokenizers that give the same ids, however they were saved."""
        layout = self._layout
        model = {key: layout["model"].get(key) for key in ("type", "vocab", "merges")}
        added = [(token["id"], token["content"]) for token in layout["added_tokens"]]
        return fingerprint([model, added, layout["normalizer"], layout["pre_tokenizer"]])

    @property
    def chat_template(self) -> str | None:
        template = self.files.get("chat_template.jinja") or self.config.get("chat_template")
        if isinstance(template, list):
            return next((entry["template"] for entry in template if entry["name"] == "default"), None)
        return template

    @property
    def document_start(self) -> list[int]:
        """Return what a document follows: the end token, then the begin token of a tokenizer that adds one."""
        return [self.end] if self.begin == [self.end] else [self.end, *self.begin]

    def encode(self, text: str) -> list[int]:
        if len(text) <= 2 * STRETCH_CHARS + 1:
            return self.backend.encode(text, add_special_tokens=False).ids
        ids: list[int] = []
        for begin, new, end in stretches(text):
            ids += self.encode_after(text[begin:new], self.encode(text[begin:new]), text[new:end])
        return ids

    def encode_after(self, prompt: str, asked: list[int], answer: str) -> list[int]:
        """Return the ids of `answer`. The prompt keeps `asked`, its ids at inference, even if the two would merge."""
        whole = self.encode(prompt + answer)
        return whole[len(asked) :] if whole[: len(asked)] == asked else self.encode(answer)

    def encode_all(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Yield each text's ids, encoding a megabyte of them at a time in parallel."""
        start = size = 0
        for stop, text in enumerate(texts, 1):
            size += len(text)
            if size >= BATCH_CHARS or stop == len(texts):
                alone = len(text) > BATCH_CHARS
                for encoding in self.backend.encode_batch_fast(texts[start : stop - alone], add_special_tokens=False):
                    yield encoding.ids
                if alone:
                    yield self.encode(text)
                start, size = stop, 0

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=True)
