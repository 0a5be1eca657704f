"""Write the adapted model as a plain transformers folder, with the original's terms and a note of what changed."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from alambique.data.tokens.tokenizer import Vocabulary
from alambique.files import read_json, write_json
from alambique.models.resolve import ADAPTED_FORMAT, ModelRef

KEY = "adapted_vocabulary"  # This note in config.json tells LoRA which rows are new.
CONFIGS = ("config.json", "generation_config.json")


def named_ids(model: ModelRef) -> Iterator[int]:
    """Yield the ids that the model's settings name: its begin, end, padding and suppressed tokens."""

    def walk(settings: dict[str, Any]) -> Iterator[int]:
        for key, value in settings.items():
            if isinstance(value, dict):
                yield from walk(value)
            elif _names_ids(key):
                yield from _flat(value)

    for name in CONFIGS:
        if (model.folder / name).is_file():
            yield from walk(read_json(model.folder / name))


def _names_ids(key: str) -> bool:
    return key.endswith("_token_id") or key in ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")


def _flat(value: Any) -> list[int]:
    if isinstance(value, list):
        return [token for item in value for token in _flat(item)]
    return [value] if isinstance(value, int) and value >= 0 else []


def write_settings(
    model: ModelRef, out: Path, vocabulary: Vocabulary, moved: Mapping[int, int], first_new: int
) -> None:
    def renumbered(value: Any, is_id: bool = False) -> Any:
        if isinstance(value, dict):
            sized = {"vocab_size": vocabulary.size} if "vocab_size" in value else {}
            return {key: renumbered(inner, _names_ids(key)) for key, inner in value.items()} | sized
        if isinstance(value, list):
            return [renumbered(item, is_id) for item in value]
        return moved.get(value) if is_id and isinstance(value, int) else value

    note: dict[str, Any] = {"format": ADAPTED_FORMAT, "base": model.name, "revision": model.revision}
    note["new_ids"] = [first_new, vocabulary.size]
    for name in CONFIGS:
        if (model.folder / name).is_file():
            settings = renumbered(read_json(model.folder / name))
            settings.pop("_name_or_path", None)  # It is often a local path.
            write_json(
                out / name, settings | ({"vocab_size": vocabulary.size, KEY: note} if name == CONFIGS[0] else {})
            )
    vocabulary.save(out)
    (out / "tokenizer.json").write_bytes(vocabulary.backend.to_str(pretty=True).encode())  # People read it too.
    if (templates := model.folder / "additional_chat_templates").is_dir():
        shutil.copytree(templates, out / templates.name, copy_function=shutil.copyfile)
