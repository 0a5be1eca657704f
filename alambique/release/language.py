"""Write a language model's formats into a release, and check each against the model itself."""

import shutil
from dataclasses import replace
from pathlib import Path

from alambique.errors import InputError
from alambique.files import read_json, write_json
from alambique.models.adapter_files import copy_adapter, read_adapter_config
from alambique.models.compatibility import make_portable
from alambique.models.prompting import prompting_of
from alambique.models.resolve import ADAPTER_CONFIG, ModelRef
from alambique.release import gguf
from alambique.release.contents import Contents, Format
from alambique.release.extras import SCHEMA_FILE
from alambique.release.staging import Source, staged
from alambique.release.weights import weight_files, write_merged


def choose_formats(model: ModelRef, wanted: list[Format]) -> list[Format]:
    if "onnx" in wanted:
        raise InputError(f"--format onnx: {model.name} is not a decision model. Choose transformers or gguf.")
    if not model.is_adapter and (needs_one := {"adapter", "gguf-adapter"} & set(wanted)):
        raise InputError(f"--format {min(needs_one)}: {model.name} is a whole model. Choose transformers or gguf.")
    if {"adapter", "transformers"} <= set(wanted):
        raise InputError(
            "in one folder, transformers would apply the adapter to the merged model again. Release twice."
        )
    if model.is_adapter:
        read_adapter_config(model.folder)
    formats: list[Format] = wanted or (["adapter"] if model.is_adapter else ["transformers", "gguf"])
    if {"gguf", "gguf-adapter"} & set(formats):
        gguf.check_exportable(model.base.folder)
    return formats


def write_and_check(contents: Contents, folder: Path) -> Contents:
    from alambique.release.check.commands import check_commands
    from alambique.release.check.expected import expected_of
    from alambique.release.check.formats import check_formats

    model, formats = contents.model, contents.formats
    expected = expected_of(model)  # Loading the model first refuses whatever peft or transformers would.
    if "adapter" in formats:
        _write_adapter(model, folder)
    if "gguf-adapter" in formats:
        gguf.write_adapter(model.base.fetch(), model.fetch(), folder / contents.gguf_adapter_name, name=contents.name)
    if {"adapter", "gguf-adapter"} & set(formats) and (own := prompting_of(model)).differs_from(model.base.vocabulary):
        own.vocabulary.save(folder)
        if template := own.vocabulary.chat_template:  # llama.cpp takes an adapter's template only as a file.
            (folder / "chat_template.jinja").write_bytes(template.encode())
        make_portable(folder)
    if not contents.adapter_only:
        with staged(model, folder) as source:
            if "transformers" in formats:
                _write_transformers(model, source, folder)
            if "gguf" in formats:
                files = gguf.write_gguf_files(
                    model, source.folder, source.adapter, folder, contents.name, contents.quants
                )
                contents = replace(contents, gguf_files=files, has_modelfile=(folder / gguf.MODELFILE).exists())
    if SCHEMA_FILE in contents.extras:
        write_json(folder / SCHEMA_FILE, schema := gguf.in_written_order(contents.extras[SCHEMA_FILE]))
        contents = replace(contents, extras=contents.extras | {SCHEMA_FILE: schema})
    return check_commands(replace(contents, checks=check_formats(contents, folder, expected)), folder, expected)


def _write_adapter(model: ModelRef, folder: Path) -> None:
    base = model.base
    copy_adapter(model.fetch(), folder)
    pinned = {"base_model_name_or_path": base.name, "revision": base.revision}
    write_json(folder / ADAPTER_CONFIG, read_json(folder / ADAPTER_CONFIG) | pinned)
    base.remember()


def _write_transformers(model: ModelRef, source: Source, folder: Path) -> None:
    if source.adapter:
        write_merged(source.folder, source.adapter, folder)
    else:
        configs = [source.folder / name for name in ("config.json", "generation_config.json")]
        for file in [*configs, *weight_files(source.folder)]:
            shutil.copyfile(file, folder / file.name)
    prompting_of(model).vocabulary.save(folder)
    make_portable(folder)
