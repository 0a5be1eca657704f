"""Write a decision model's formats into a release, and check each against the model itself."""

import shutil
from dataclasses import replace
from pathlib import Path

from alambique.decide.model import stored_head
from alambique.errors import InputError
from alambique.models.compatibility import make_portable
from alambique.models.resolve import ModelRef
from alambique.release.contents import Contents, Format
from alambique.release.weights import weight_files


def choose_formats(model: ModelRef, wanted: list[Format]) -> list[Format]:
    stored_head(model)
    formats: list[Format] = wanted or ["transformers", "onnx"]
    if others := set(formats) - {"transformers", "onnx"}:
        raise InputError(f"--format {min(others)}: {model.name} is a decision model. Choose onnx or transformers.")
    if model.only_onnx:
        raise InputError(f"{model.name} holds only ONNX, which cannot be converted again. Release its run.")
    return formats


def write_and_check(contents: Contents, folder: Path) -> Contents:
    from alambique.release.check.decisions import check_decisions

    model = contents.model
    if "transformers" in contents.formats:
        for file in [model.fetch() / "config.json", *weight_files(model.fetch())]:
            shutil.copyfile(file, folder / file.name)
        model.vocabulary.save(folder)
    if "onnx" in contents.formats:
        from alambique.release.onnx.export import write_runnable

        contents = replace(contents, agreement=write_runnable(model, folder, contents.int8))
    make_portable(folder)
    return replace(contents, checks=check_decisions(contents, folder))
