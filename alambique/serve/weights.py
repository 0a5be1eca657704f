"""Find the GGUF to serve: the file that was named, a release's own, or an export cached by the model's content."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from alambique import __version__
from alambique.backends.llama_server import check_gguf, has_chat_template, is_gguf_adapter
from alambique.digests import is_intact, sealed_file
from alambique.errors import InputError
from alambique.files import cache_folder, content_hash, fingerprint, locked, read_json, remove_partials
from alambique.formatting import first_few
from alambique.models.prompting import prompting_of
from alambique.models.resolve import ModelRef, resolve

LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")  # llama.cpp finds these from the first.
DISTILL_FILES = ("verdict.json", "confidence.json")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Served:
    file: Path
    name: str
    chats: bool  # This says whether it has a chat template.


def home_of(spec: str) -> Path:
    """Return the folder that holds what `distill` wrote about a model: its run's, or its own."""
    path = Path(os.path.abspath(os.path.expanduser(spec)))
    if path.exists():
        return path.parent if path.is_file() else path
    return resolve(spec).folder


def is_student(spec: str) -> bool:
    """Say whether `spec` is a run or a release that `distill` made. A GGUF that is named by itself is not."""
    if os.path.isfile(os.path.expanduser(spec)) or spec.endswith(".gguf"):
        return False
    home = home_of(spec)
    config = next(filter(Path.is_file, (home / "config.json", home / "model" / "config.json")), None)
    return any((home / name).is_file() for name in DISTILL_FILES) or bool(config and "student" in read_json(config))


def find_weights(spec: str) -> Path | ModelRef:
    """Return a GGUF, a model that can be exported, or a decision model. Nothing heavy is imported or downloaded."""
    path = Path(os.path.abspath(os.path.expanduser(spec)))
    if os.path.isfile(path):
        return check_gguf(path)
    if spec.endswith(".gguf") and not os.path.isdir(path):
        raise InputError(f"{spec}: no such file.")
    model = resolve(spec)
    if (model.folder / "config.json").is_file() and model.decides:
        return model.check_model()
    files = [file for file in sorted(model.folder.glob("*.gguf")) if not LATER_SHARD.search(file.name)]
    # Beside safetensors that no CHECKSUMS binds it to, a GGUF may be of older weights.
    if not files or (any(model.folder.glob("*.safetensors")) and not (model.folder / "CHECKSUMS").is_file()):
        return _exportable(model)
    whole = [file for file in files if not is_gguf_adapter(file)]
    if len(whole) > 1:
        raise InputError(f"{spec} holds several models ({first_few([file.name for file in whole])}). Name the file.")
    return _exportable(model) if model.is_adapter and not whole else check_gguf((whole or files)[0])


def prepare(weights: Path | ModelRef) -> Served:
    file, name = (weights, weights.stem) if isinstance(weights, Path) else (_export(weights), weights.name)
    return Served(file, name, has_chat_template(file))


def _exportable(model: ModelRef) -> ModelRef:
    model.check_language_model()

    from alambique.release.gguf import check_exportable

    check_exportable(model.base.folder)
    return model


def _export(model: ModelRef) -> Path:
    base = model.base
    # A revision covers weights, config and tokenizer; these say where a reply stops and how a turn is laid out.
    others = [*base.folder.glob("generation_config.json"), *sorted(base.folder.glob("additional_chat_templates/*"))]
    hashes = [(file.name, content_hash(file)) for file in others]
    key = fingerprint([__version__, model.revision, base.revision, prompting_of(model).fingerprint, hashes])
    file = cache_folder() / "gguf" / key[:32] / "model-Q8_0.gguf"
    with locked(file.with_name(".lock")):
        if not is_intact(file):
            from alambique.release.gguf import write_model
            from alambique.release.staging import staged

            remove_partials(file.parent)
            log.info("Exporting %s to %s.", model.name, file)
            with staged(model, file.parent) as source, sealed_file(file) as scratch:
                write_model(source.folder, scratch, name=model.name, quant="q8_0", adapter=source.adapter)
    return file
