"""Find the files that a data path names: on disk, in a workbook, or on the Hub."""

import glob
import logging
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from alambique.config.locations import HUB_DATA
from alambique.data.files.data_file import ALIASES, DataFile, printable
from alambique.data.files.splits import Purpose, local_split
from alambique.errors import InputError
from alambique.files import nearest_existing
from alambique.formatting import first_few, human_size

KINDS = ("txt", "md", "jsonl", "json", "csv", "tsv", "parquet", "conll", "yml")
WORKBOOKS = (".xlsx", ".xlsm")
STREAMS = tuple(f".{kind}{zipped}" for kind in (*KINDS, *ALIASES) if kind != "xlsm" for zipped in ("", ".gz"))
SUFFIXES = (*STREAMS, *WORKBOOKS)
READABLE = f"Alambique reads .xlsx, and .{', .'.join(KINDS)}, also gzipped"
ABOUT_THE_DATA = ("readme", "license", "licence")
YAML = (".yml", ".yaml")
SETTINGS = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
WHOLE_DOWNLOAD_BYTES = 256 << 20  # The files of a larger Hub set are fetched one by one, as they are needed.

log = logging.getLogger(__name__)


Finder = Callable[[str, Purpose], list[DataFile]]


def pin_data(spec: str) -> str:
    """Tie a Hub data set to a commit. Local paths are left as they are."""
    if not spec.startswith(HUB_DATA):
        return spec
    from alambique.hub import Dataset

    return str(Dataset.of(spec))


def find_files(spec: str, purpose: Purpose | None = "train") -> list[DataFile]:
    """Return the data files of a file, a folder, a glob or an hf://datasets/ path, in a fixed order.

    `purpose` picks the split of a folder, or of a Hub set that names none. With None, no file is left out for its role.
    """
    if spec.startswith(HUB_DATA):
        files = _hub_files(spec, purpose)
    elif (cut := _sheet_mark(spec)) and not os.path.lexists(os.path.expanduser(spec)):
        files = [replace(file, sheet=spec[cut + 1 :]) for file in _local_files(spec[:cut], purpose)]
    else:
        files = _local_files(spec, purpose)
    if not any(file.kind == "xlsx" for file in files):
        return files
    from alambique.data.files.workbooks import with_sheet

    return [with_sheet(file) if file.kind == "xlsx" else file for file in files]


def _sheet_mark(spec: str) -> int:
    """Return the place of the # that follows a workbook's name, or 0."""
    return next((at for at, letter in enumerate(spec) if letter == "#" and spec[:at].lower().endswith(WORKBOOKS)), 0)


def _hub_files(spec: str, purpose: Purpose | None) -> list[DataFile]:
    from alambique.data.files.hub_sets import card_classes, chosen_files
    from alambique.hub import Dataset

    dataset = Dataset.of(spec)
    sheet = dataset.part if dataset.pattern.lower().endswith(WORKBOOKS) else None
    paths = dataset.files((*(suffix for suffix in SUFFIXES if not suffix.startswith(YAML)), "nlu.yml"))
    paths = [path for path in paths if not purpose or path.rpartition("/")[2] not in SETTINGS] or paths
    paths = chosen_files(dataset, paths, purpose) if purpose and not sheet else paths
    size = sum(dataset.sizes[path] for path in paths)
    whole = not purpose or size <= WHOLE_DOWNLOAD_BYTES or any(path.lower().endswith(WORKBOOKS) for path in paths)
    if whole := whole or len(paths) == 1:
        dataset.fetch(paths)
    else:
        log.info("%s is %s in %d files, which are fetched as needed.", dataset.name, human_size(size), len(paths))
    root = os.path.commonpath([dataset.local(path).parent for path in paths])
    classes, local = card_classes(dataset), [dataset.local(path) for path in paths]
    files = [DataFile(path, path.relative_to(root).as_posix(), sheet, classes=classes) for path in local]
    return files if whole else [replace(file, remote=(dataset, path)) for file, path in zip(files, paths, strict=True)]


def _local_files(spec: str, purpose: Purpose | None) -> list[DataFile]:
    path = Path(os.path.abspath(os.path.expanduser(spec)))
    shown = DataFile(path, printable(path.name))
    if path.is_file():
        if not path.name.lower().endswith(SUFFIXES):
            raise InputError(f"{shown}: unknown kind of file. {READABLE}.")
        return [shown]
    if path.exists() and not path.is_dir():
        raise InputError(f"{shown}: not a regular file. Data is read more than once, so save it to a file first.")
    if purpose and (path / "distill.json").is_file():
        raise InputError(f"{shown} is a job's folder, which holds its test rows too. Name one of its files.")
    root = nearest_existing(path)  # What exists is taken as it is spelled, even a folder called `Tese [2024]`.
    names = [""] if root == path else glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    ours = partial(_is_output, jobs=bool(purpose))
    matches = [
        root / name for name in names if not any(ours(root / up) for up in (Path(name), *Path(name).parents)[:-1])
    ]
    if not matches:
        raise InputError(f"{shown}: no such file or folder.")
    found = sorted({file for match in matches for file in (_walk(match, ours) if match.is_dir() else [match])})
    files = [DataFile(file, printable(file.relative_to(root).as_posix())) for file in found]
    is_data = {file: _is_data(file.path) and not (purpose and file.path.name in SETTINGS) for file in files}
    usable, skipped = [file for file in files if is_data[file]], [file.name for file in files if not is_data[file]]
    if not usable:
        raise InputError(f"{shown}: no data files{f' (found {first_few(skipped)})' if skipped else ''}. {READABLE}.")
    if skipped:
        log.warning("%s: skipped %s.", shown, first_few(skipped, 20))
    if not purpose:
        return usable
    chosen = set(local_split(str(shown), [file.name for file in usable], purpose, is_glob=root != path))
    return [file for file in usable if file.name in chosen]


def _is_data(path: Path) -> bool:
    name = path.name.lower()
    is_lock = name.startswith("~$") and name.endswith(WORKBOOKS)  # Excel keeps one beside each open workbook.
    if name.removesuffix(".gz").endswith(YAML):  # Nearly all YAML is settings, and only Rasa's has this key.
        return path.is_file() and re.search(rb"^(\xef\xbb\xbf)?nlu:", path.read_bytes(), re.MULTILINE) is not None
    return path.is_file() and name.endswith(SUFFIXES) and name.partition(".")[0] not in ABOUT_THE_DATA and not is_lock


def _is_output(folder: Path, jobs: bool) -> bool:
    """Say whether a folder is a run, a job, a demo, a model or a release, which may be kept inside its corpus."""
    if not folder.is_dir():
        return False
    ours = (folder / ".lock").exists() and any((folder / name).exists() for name in ("summary.json", "demo.json"))
    return (
        ours
        or (jobs and (folder / "distill.json").exists())
        or any((folder / name).exists() for name in ("tokenizer.json", "adapter_config.json"))
        or ((folder / "CHECKSUMS").exists() and any(folder.glob("*.gguf")))
    )


def _walk(top: Path, is_output: Callable[[Path], bool]) -> list[Path]:
    found, visited = [], set()
    for folder, folders, names in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        if real in visited or (folder != str(top) and is_output(Path(folder))):
            folders.clear()
            continue
        visited.add(real)
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return found
