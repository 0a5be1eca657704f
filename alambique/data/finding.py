"""From what the user typed after --data to a list of files."""

import glob
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from alambique.config.locations import HUB_DATA
from alambique.errors import InputError
from alambique.files import first_few, nearest_existing

KINDS = ("txt", "md", "jsonl", "json", "csv", "tsv", "parquet")
ALIASES = {"ndjson": "jsonl", "markdown": "md"}
SUFFIXES = tuple(f".{kind}{zipped}" for kind in (*KINDS, *ALIASES) for zipped in ("", ".gz"))
READABLE = f"Alambique reads .{', .'.join(KINDS)}, also gzipped"
ABOUT_THE_DATA = ("readme", "license", "licence")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # within the folder that was given, so it survives a move

    @property
    def kind(self) -> str:
        suffix = self.name.lower().removesuffix(".gz").rpartition(".")[2]
        return ALIASES.get(suffix, suffix)

    def __str__(self) -> str:
        return str(self.path.relative_to(Path.cwd()) if self.path.is_relative_to(Path.cwd()) else self.path)


def pin_data(spec: str) -> str:
    """Tie a Hub data set to a commit. Local paths are left as they are."""
    if not spec.startswith(HUB_DATA):
        return spec
    from alambique.hub import pin_dataset

    return pin_dataset(spec)


def find_files(spec: str) -> list[DataFile]:
    """The data files of a file, a folder, a glob or an hf://datasets/ path, in a fixed order."""
    if spec.startswith(HUB_DATA):
        from alambique.hub import fetch_dataset

        paths = fetch_dataset(pin_data(spec), SUFFIXES)
        root = Path(os.path.commonpath([path.parent for path in paths]))
        return [DataFile(path, path.relative_to(root).as_posix()) for path in paths]
    path = Path(os.path.abspath(os.path.expanduser(spec)))
    shown = DataFile(path, path.name)
    if path.is_file():
        if not path.name.lower().endswith(SUFFIXES):
            raise InputError(f"{shown}: unknown kind of file. {READABLE}.")
        return [shown]
    if path.exists() and not path.is_dir():
        raise InputError(f"{shown}: not a regular file. Data is read more than once, so save it to a file first.")
    root = nearest_existing(path)  # what exists is taken as it is spelt, even a folder called `Tese [2024]`
    names = [""] if root == path else glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    matches = [
        root / name for name in names if not any(_is_output(root / up) for up in (Path(name), *Path(name).parents)[:-1])
    ]
    if not matches:
        raise InputError(f"{shown}: no such file or folder.")
    found = sorted({file for match in matches for file in (_walk(match) if match.is_dir() else [match])})
    files = [DataFile(file, file.relative_to(root).as_posix()) for file in found]
    usable = [file for file in files if _is_data(file.path)]
    skipped = [file.name for file in files if not _is_data(file.path)]
    if not usable:
        raise InputError(f"{shown}: no data files{f' (found {first_few(skipped)})' if skipped else ''}. {READABLE}.")
    if skipped:
        log.warning("%s: skipped %s.", shown, first_few(skipped, 20))
    return usable


def _is_data(path: Path) -> bool:
    name = path.name.lower()
    return path.is_file() and name.endswith(SUFFIXES) and name.partition(".")[0] not in ABOUT_THE_DATA


def _is_output(folder: Path) -> bool:
    """A run, a demo, a model or a release, kept inside the corpus that it came from."""
    if not folder.is_dir():
        return False
    ours = (folder / ".lock").exists() and any((folder / name).exists() for name in ("summary.json", "demo.json"))
    return (
        ours
        or any((folder / name).exists() for name in ("tokenizer.json", "adapter_config.json"))
        or ((folder / "CHECKSUMS").exists() and any(folder.glob("*.gguf")))
    )


def _walk(top: Path) -> list[Path]:
    found, visited = [], set()
    for folder, folders, names in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        if real in visited or (folder != str(top) and _is_output(Path(folder))):
            folders.clear()
            continue
        visited.add(real)
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return found
