"""Turn what Python callers pass (runs, paths, lists and frames) into what the commands take."""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alambique.data.files.classes import declared_classes, with_class_names
from alambique.errors import InputError
from alambique.files import atomic_file, cache_folder

Location = str | os.PathLike[str]
Data = Any  # It is a path, a list of paths, a list of dicts, a pandas or polars DataFrame, or a datasets.Dataset.


@dataclass(frozen=True)
class Run:
    """Names a run's folder, and is accepted wherever a model is. `summary` is what `train --json` prints."""

    path: Path
    summary: dict[str, Any] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path.absolute())


def location(value: Location | None) -> str | None:
    return None if value is None else os.fspath(value)


def data_paths(data: Data) -> list[str]:
    """Return the paths that `data` names. Rows in memory are first stored in the cache."""
    if data is None:
        return []
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        return [os.fspath(item) for item in data]
    return [str(_store(_rows(data)))]


def required_paths(data: Data) -> list[str]:
    if not (paths := data_paths(data)):
        raise InputError("no data. Give --data PATH.")
    return paths


def whole_number(value: float | None, name: str) -> int | None:
    if value is not None and not (1 <= value <= 1e15 and value == int(value)):
        raise InputError(f"--{name.replace('_', '-')} is {value}. Give a whole number above zero, such as 4 or 5e6.")
    return None if value is None else int(value)


def data_path(data: Data, keyword: str) -> str | None:
    paths = data_paths(data)
    if len(paths) > 1:
        raise InputError(f"{keyword} takes one path. Put the files in a folder, or give a glob.")
    return paths[0] if paths else None


def _rows(data: Data) -> list[Mapping[Any, Any]]:
    """Return the rows of a list, a DataFrame or a Dataset. Their libraries are recognised without importing them."""
    if hasattr(data, "to_dicts"):  # polars
        rows = data.to_dicts()
    elif hasattr(data, "notna") and hasattr(data, "columns"):  # pandas
        if not data.columns.is_unique:
            raise InputError("two columns of the DataFrame have the same name. Rename one.")
        rows = data.astype(object).where(data.notna(), None).to_dict("records")
    elif hasattr(data, "features") and hasattr(data, "to_list"):  # datasets
        classes = declared_classes(data.features.to_dict())
        rows = [with_class_names(row, classes) for row in data.to_list()]
    else:
        rows = data
    if not (isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows)):
        raise InputError(
            f"data cannot be read from this {type(data).__name__}. "
            "Give a path, a list of dicts, a DataFrame, or one split of a datasets.Dataset."
        )
    if not rows:
        raise InputError("the data has no rows.")
    return list(rows)


def _plain(value: Any) -> Any:
    """Convert a cell to what JSON can hold. NaN is a missing value."""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")  # The readers refuse what is not text, if its column is used.
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value  # This covers numpy's arrays and numbers.
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def _store(rows: list[Mapping[Any, Any]]) -> Path:
    """Write rows to a file that is named by its content, so that the same rows resume the same run."""
    try:
        content = "".join(json.dumps(_plain(row), default=str) + "\n" for row in rows).encode()
    except RecursionError as error:
        raise InputError("a row is nested hundreds of levels deep, past the limit. Flatten it.") from error
    path = cache_folder() / "rows" / hashlib.sha256(content).hexdigest()[:32] / "rows.jsonl"
    with atomic_file(path) as scratch:
        scratch.write_bytes(content)
    return path
