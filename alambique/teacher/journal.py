"""Keep each of a teacher's replies as it arrives, in a file beside the output, so that none is paid for twice."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from alambique.backends.reply import Reply
from alambique.errors import InputError
from alambique.files import check_format, fingerprint, locked, nearest_existing, sha256_file, write_text

FORMAT = 1
SYNC_SECONDS = 1  # A power cut can lose the replies of this long. A kill loses none.
DIGEST_CHARS = 12

log = logging.getLogger(__name__)


class Journal:
    """Holds a line of JSON for each reply, after a digest of that line. A damaged line is asked for again."""

    def __init__(self, out: Path, file: IO[bytes], entries: list[dict[str, Any]]) -> None:
        self._out, self._file, self._synced_at = out, file, time.monotonic()
        self.replies = {entry["key"]: Reply(**entry["reply"]) for entry in entries if "key" in entry}
        self.rate: float | None = next((entry["rate"] for entry in reversed(entries) if "rate" in entry), None)
        self._outputs = {entry["output"] for entry in entries if "output" in entry}

    def add(self, key: str, reply: Reply) -> None:
        self.replies[key] = reply
        self._append({"key": key, "reply": asdict(reply)})

    def note_rate(self, rows_per_second: float) -> None:
        self.rate = rows_per_second
        self._append({"rate": rows_per_second})

    def check_output(self) -> None:
        if self._out.exists() and not (self._out.is_file() and sha256_file(self._out) in self._outputs):
            raise InputError(
                f"{self._out} exists, and is not as this command wrote it, so it is not overwritten. "
                "Move it away, or choose another --out."
            )

    def write_output(self, text: str) -> None:
        """Write the output, having first noted its digest, by which a later run knows that nobody edited it."""
        self.check_output()
        self._append({"output": hashlib.sha256(text.encode()).hexdigest()}, sync=True)
        write_text(self._out, text)

    def _append(self, entry: dict[str, Any], sync: bool = False) -> None:
        # Each line starts with a newline, which ends a line that a kill left half written.
        self._file.write(f"\n{fingerprint(entry)[:DIGEST_CHARS]} {json.dumps(entry)}".encode())
        self._file.flush()
        if sync or time.monotonic() - self._synced_at > SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced_at = time.monotonic()


@contextmanager
def open_journal(out: Path, settings: dict[str, Any]) -> Iterator[Journal]:
    """Open the journal of the file `out`. `settings` are those that its replies depend on."""
    if not nearest_existing(out.parent).is_dir():
        raise InputError(f"{nearest_existing(out.parent)} is a file, where a folder is needed. Choose another --out.")
    path = out.with_name(f".{out.name}.journal")
    with locked(out.with_name(f".{out.name}.lock"), f"{out} is being written by another process. Wait for it to end."):
        entries = list(_entries(path)) if path.exists() else []
        header = next((entry for entry in reversed(entries) if "settings" in entry), None)
        if header:
            check_format(header["format"], FORMAT, path)
            changed = [name for name, value in settings.items() if header["settings"].get(name) != value]
            if changed and any("key" in entry for entry in entries):
                raise InputError(
                    f"{out} was begun with another {changed[0]}, and its answers are kept in {path.name}. "
                    "Undo the change to go on, or choose another --out."
                )
        with path.open("ab") as file:
            journal = Journal(out, file, entries)
            journal.check_output()
            if not header or header["settings"] != settings:
                journal._append({"format": FORMAT, "settings": settings})
            yield journal


def _entries(path: Path) -> Iterator[dict[str, Any]]:
    damaged = 0
    with path.open("rb") as file:
        for line in filter(bytes.strip, file):
            digest, _, text = line.partition(b" ")
            try:
                entry = json.loads(text)
            except ValueError:
                entry = None
            if entry is not None and fingerprint(entry)[:DIGEST_CHARS].encode() == digest:
                yield entry
            else:
                damaged += 1
    if damaged:
        log.warning("%s has %d damaged lines, whose rows the teacher answers again.", path, damaged)
