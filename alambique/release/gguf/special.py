"""Gather the tokens that begin and end a text, and the chat template, from the files around tokenizer.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUFWriter
from tokenizers import Tokenizer

from alambique.errors import InputError
from alambique.files import read_json

# llama.cpp stops at these spellings unasked, so they come last for its three end-token keys.
_ALWAYS_END = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>"}


@dataclass(frozen=True)
class Special:
    bos: int
    ends: tuple[int, ...]  # There are one to three, and the first is EOS.
    unknown: int | None
    pad: int | None
    image: int | None
    add_bos: bool
    add_eos: bool
    templates: dict[str, str]

    def write(self, writer: GGUFWriter) -> None:
        # Left unsaid, BOS and EOS default to id 11 for a BPE, and a SentencePiece vocabulary gets a BOS added.
        writer.add_bos_token_id(self.bos)
        writer.add_add_bos_token(self.add_bos)
        writer.add_add_eos_token(self.add_eos)
        keys = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token in zip(keys, self.ends, strict=False):
            add(token)
        if self.unknown is not None:
            writer.add_unk_token_id(self.unknown)
        if self.pad is not None:
            writer.add_pad_token_id(self.pad)
        # add_chat_template(list) would order the names by their hashes, which change from process to process.
        others = sorted(self.templates.keys() - {"default"})
        writer.add_chat_template(self.templates.get("default", ""))
        writer.add_array("tokenizer.chat_templates", others)
        for name in others:
            writer.add_string(f"tokenizer.chat_template.{name}", self.templates[name])


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def read_special(model: Path, tokenizer: Tokenizer) -> Special:
    settings = _optional_json(model / "special_tokens_map.json") | _optional_json(model / "tokenizer_config.json")
    configs = [_optional_json(model / "generation_config.json"), read_json(model / "config.json")]

    def ids(role: str) -> list[int]:
        """Return the tokenizer's own choice, then those of generation_config.json or else config.json."""
        spelling = settings.get(f"{role}_token")
        spelling = spelling.get("content") if isinstance(spelling, dict) else spelling
        key = f"{role}_token_id"
        listed = next((config[key] for config in configs if config.get(key) is not None), None)
        found = [tokenizer.token_to_id(spelling or ""), *(listed if isinstance(listed, list) else [listed])]
        valid = (token for token in found if isinstance(token, int) and token >= 0)
        return [token for token in dict.fromkeys(valid) if tokenizer.id_to_token(token) is not None]

    if not (ends := ids("eos")):
        raise InputError(f"{model}: no end token is named. Set eos_token in tokenizer_config.json.")
    ends[1:] = sorted(ends[1:], key=lambda token: tokenizer.id_to_token(token) in _ALWAYS_END)
    beyond = (str(tokenizer.id_to_token(token)) for token in ends[3:])
    if lost := [spelling for spelling in beyond if spelling not in _ALWAYS_END]:
        raise InputError(
            f"{model / 'generation_config.json'}: a GGUF names three end tokens, so llama.cpp would not stop at "
            f"{', '.join(lost)}. Shorten eos_token_id."
        )

    before, after = _added_around_text(tokenizer)
    if len(before) > 1 or after not in ([], ends[:1]):
        raise InputError(
            f"{model / 'tokenizer.json'}: its post_processor puts ids {before} before a text and {after} after it; "
            "llama.cpp can add one BOS and one EOS. Release it with --format transformers."
        )
    unknown = tokenizer.token_to_id(tokenizer.model.unk_token or "")
    return Special(
        bos=(before or ids("bos") or ends)[0],
        ends=tuple(ends[:3]),
        unknown=next(iter(ids("unk")), None) if unknown is None else unknown,
        pad=next(iter(ids("pad")), None),
        image=next(iter(ids("image")), None),
        add_bos=bool(before),
        add_eos=bool(after),
        templates=_read_templates(model, settings),
    )


def _added_around_text(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Return the ids that the post-processor adds. It has many spellings, and add_bos_token may contradict it."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    encoding = tokenizer.encode("a 1")
    text = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return (encoding.ids[: text[0]], encoding.ids[text[-1] + 1 :]) if text else (encoding.ids, [])


def _read_templates(model: Path, settings: dict[str, Any]) -> dict[str, str]:
    files = {file.stem: file for file in model.glob("additional_chat_templates/*.jinja")}
    if (model / "chat_template.jinja").is_file():
        files["default"] = model / "chat_template.jinja"
    if files:
        return {name: file.read_text(encoding="utf-8") for name, file in files.items()}
    inline = settings.get("chat_template") or []
    return {"default": inline} if isinstance(inline, str) else {entry["name"]: entry["template"] for entry in inline}
