"""Describe one data file, which may still be on the Hub, and name it in errors."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from alambique.data.files.classes import Classes
from alambique.errors import RowError
from alambique.files import content_hash, fingerprint

if TYPE_CHECKING:
    from alambique.hub import Dataset

ALIASES = {"ndjson": "jsonl", "markdown": "md", "xlsm": "xlsx", "yaml": "yml", "ft": "txt", "fasttext": "txt"}
ALIASES |= dict.fromkeys(("iob", "iob2", "bio", "bioes", "conll2003"), "conll")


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
        return printable(f"{path}#{self.sheet}" if self.sheet else str(path))


def printable(name: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8, as unzip leaves them."""
    return name if is_unicode(name) else os.fsencode(name).decode("utf-8", "backslashreplace")


def row_error(file: DataFile, place: str, problem: str) -> RowError:
    return RowError(f"{file}{', ' if place else ''}{place}: {problem}", str(file.path))


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
