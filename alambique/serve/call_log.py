"""Append the big model's answers to a file that `distill` reads, a call to a line."""

import json
import logging
import os
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from alambique.data.files.json_rows import SERVE_LOG_START
from alambique.data.rows.logs import MARK
from alambique.errors import InputError

log = logging.getLogger(__name__)


class CallLog:
    """Writes each call before its reply ends, with no buffer, so that a kill loses no answer that a client got."""

    def __init__(self, path: Path, without_key: Callable[[bytes], bytes]) -> None:
        if path.suffix.lower() != ".jsonl":
            raise InputError(f"--log {path}: calls are written as JSON lines. Give a name that ends in .jsonl.")
        self._path, self._without_key, self._lock = path, without_key, threading.Lock()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._append(b"")
            with path.open("rb") as file:
                start = file.read(len(SERVE_LOG_START))
        except OSError as error:
            raise InputError(f"--log {path}: {error.strerror}. Choose another name.") from error
        if not SERVE_LOG_START.encode().startswith(start):
            raise InputError(f"--log {path} holds something other than a log of `serve`. Choose another name.")

    def add(self, request: dict[str, Any], response: dict[str, Any], mark: dict[str, Any]) -> None:
        record = {MARK: mark | {"time": datetime.now(UTC).isoformat(timespec="seconds")}}
        # The line is ASCII, so that a cut within a character cannot make the file look like another encoding.
        line = json.dumps(record | {"request": request, "response": response})
        try:
            self._append(self._without_key(line.encode()) + b"\n")
        except OSError as error:  # The answer has been paid for, and still goes to the client.
            log.warning("%s: a call was not logged: %s.", self._path, error.strerror)

    def _append(self, line: bytes) -> None:
        """Open the file anew each time, so that it can be moved away while the server runs. Only its owner reads it."""
        with self._lock, open(self._path, "ab+", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            if line and file.tell():
                file.seek(-1, os.SEEK_END)
                line = line if file.read(1) == b"\n" else b"\n" + line  # A kill or a full disk cut the last line.
            file.write(line)
