"""Find the files that a data path names: on disk, in a workbook, or on the Hub."""

import glob
import logging
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from alambique.config.locations import HUB_DATA
from alambique.data.files.classes import Classes
from alambique.data.files.splits import Purpose, local_split
from alambique.errors import InputError, RowError
from alambique.files import content_hash, fingerprint, nearest_existing
from alambique.formatting import first_few, human_size

if TYPE_CHECKING:
    from alambique.hub import Dataset

KINDS = ("txt", "md", "jsonl", "json", "csv", "tsv", "parquet", "conll", "yml")
ALIASES = {"ndjson": "jsonl", "markdown": "md", "xlsm": "xlsx", "yaml": "yml", "ft": "txt", "fasttext": "txt"}
ALIASES |= dict.fromkeys(("iob", "iob2", "bio", "bioes", "conll2003"), "conll")
WORKBOOKS = (".xlsx", ".xlsm")
STREAMS = tuple(f".{kind}{zipped}" for kind in (*KINDS, *ALIASES) if kind != "xlsm" for zipped in ("", ".gz"))
SUFFIXES = (*STREAMS, *WORKBOOKS)
READABLE = f"Alambique reads .xlsx, and .{', .'.join(KINDS)}, also gzipped"
ABOUT_THE_DATA = ("readme", "license", "licence")
YAML = (".yml", ".yaml")
SETTINGS = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
WHOLE_DOWNLOAD_BYTES = 256 << 20  # The files of a larger Hub set are fetched one by one, as they are needed.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # It is relative to the folder that was given, so it survives a move.
    sheet: str | None = None
    remote: "tuple[Dataset, str] | None" = None  # It is set for a file that is fetched only when it is read.
    classes: Classes = ()  # A Hub card may name the numbers of its columns.

    @property
    def kind(self) -> str:
        suffix = self.name.lower().removesuffix(".gz").rpartition(".")[2]
        return ALIASES.get(suffix, suffix)

    @property
    def size(self) -> int:
        return self.remote[0].sizes[self.remote[1]] if self.remote else self.path.stat().st_size

    @property
    def digest(self) -> str:
        """Return a hash of what is read. A commit fixes a remote file's content, so it need not be fetched for this."""
        content = fingerprint([self.remote[0].commit, self.remote[1]]) if self.remote else content_hash(self.path)
        return fingerprint([content, self.sheet]) if self.sheet else content

    def fetch(self, check: Callable[[], None] = lambda: None) -> None:
        """Download a remote file if it is not here. `check` is called meanwhile, and may raise to stop waiting."""
        if not self.remote or self.path.is_file():
            return
        dataset, path, done = *self.remote, Future[None]()

        def download() -> None:
            try:
                dataset.fetch([path])
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        # A daemon thread lets a run pause or end in the middle of a download of gigabytes.
        threading.Thread(target=download, daemon=True).start()
        while wait([done], 0.2).not_done:
            check()
        done.result()

    def __str__(self) -> str:
        path = self.path.relative_to(Path.cwd()) if self.path.is_relative_to(Path.cwd()) else self.path
        return _printable(f"{path}#{self.sheet}" if self.sheet else str(path))


Finder = Callable[[str, Purpose], list[DataFile]]


def _printable(name: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8, as unzip leaves them."""
    return name if is_unicode(name) else os.fsencode(name).decode("utf-8", "backslashreplace")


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
    shown = DataFile(path, _printable(path.name))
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
    files = [DataFile(file, _printable(file.relative_to(root).as_posix())) for file in found]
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


def row_error(file: DataFile, place: str, problem: str) -> RowError:
    return RowError(f"{file}{', ' if place else ''}{place}: {problem}", str(file.path))


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
