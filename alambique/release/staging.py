"""Lay a language model out as every export should see it: its weights, with the prompting that it was trained on."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alambique.data.tokens.chat import AnswerEncoder
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import InputError
from alambique.files import read_json, scratch_folder, write_json
from alambique.models.adapter_files import is_plain_lora
from alambique.models.compatibility import portable_config
from alambique.models.prompting import (
    Prompting,
    generation_settings,
    listed_ends,
    prompting_of,
    with_begin,
    without_system,
)
from alambique.models.resolve import ModelRef
from alambique.release.weights import list_tensors, read_adapter, weight_files

SAMPLING_KEYS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Source:
    folder: Path  # This is a transformers folder, whose weights may be links.
    adapter: Path | None  # This plain LoRA is still to be merged. Any other kind already has been.


@contextmanager
def staged(model: ModelRef, parent: Path, with_adapter: bool = True) -> Iterator[Source]:
    """Yield the model as a scratch folder inside `parent`, which is deleted afterwards.

    Without its adapter, the folder has the base's weights and the model's prompting.
    """
    prompting, base = prompting_of(model), model.base.fetch()
    adapter = model.fetch() if model.is_adapter and with_adapter else None
    with scratch_folder(parent / "staged") as folder:
        if adapter and not _merges_tensor_by_tensor(base, adapter):
            _merge_with_peft(base, adapter, folder)
            adapter = None
        else:
            shutil.copyfile(base / "config.json", folder / "config.json")
            for file in weight_files(base):
                _link(file, folder / file.name)
        config = portable_config(read_json(folder / "config.json"))
        if prompting.vocabulary.end not in listed_ends(config):
            config["eos_token_id"] = prompting.vocabulary.end
        write_json(folder / "config.json", config)
        write_json(folder / "generation_config.json", _generation_config(model, prompting))
        _for_llama_cpp(prompting).save(folder)
        if prompting.form != "pair" and not prompting.ignores_system and (base / "additional_chat_templates").is_dir():
            shutil.copytree(base / "additional_chat_templates", folder / "additional_chat_templates")
        yield Source(folder, adapter)


def _merges_tensor_by_tensor(base: Path, adapter: Path) -> bool:
    """Return whether the adapter can be merged without holding the whole model in memory."""
    if not is_plain_lora(adapter):
        return False
    try:
        read_adapter(adapter, base, list_tensors(base))
    except InputError:
        return False  # peft may still find a place for each tensor. If it cannot, it will say why.
    return True


def _merge_with_peft(base: Path, adapter: Path, out: Path) -> None:
    from alambique.models.adapted import merged_by_peft
    from alambique.models.pretrained import quiet_transformers

    with quiet_transformers():
        merged_by_peft(base, adapter).save_pretrained(out)


def _link(file: Path, link: Path) -> None:
    try:
        link.symlink_to(file.resolve())
    except OSError:  # Windows and FAT drives may not allow links.
        shutil.copyfile(file, link)


def _generation_config(model: ModelRef, prompting: Prompting) -> dict[str, Any]:
    # With the first key, transformers 4 may rebuild these settings from config.json. A task's answers are greedy.
    dropped = {"_from_model_config", "_name_or_path", *(SAMPLING_KEYS if prompting.form == "pair" else ())}
    settings = {key: value for key, value in generation_settings(model).items() if key not in dropped}
    return settings | {"eos_token_id": prompting.ends if len(prompting.ends) > 1 else prompting.ends[0]}


def _for_llama_cpp(prompting: Prompting) -> Vocabulary:
    """Return the tokenizer for a GGUF. llama.cpp puts its begin token before a chat even if the template has none."""
    vocabulary = prompting.vocabulary
    if prompting.form == "chat" and prompting.ignores_system:
        vocabulary = without_system(vocabulary)
    if prompting.form == "chat" and vocabulary.begin:
        with suppress(InputError):
            if AnswerEncoder(vocabulary).prompt([("user", "a")])[: len(vocabulary.begin)] != vocabulary.begin:
                return with_begin(vocabulary, [])
    return vocabulary
