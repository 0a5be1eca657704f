"""Keep each of a teacher's replies as it arrives, in a file beside the output, so that none is paid for twice."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from alambique.backends.reply import Reply
from alambique.errors import InputError
from alambique.files import check_format, fingerprint, locked, nearest_existing, sha256_file, write_text

T = TypeVar("T")
Entry = dict[str, Any]

FORMAT = 2
TRIAL_REPLIES = 100  # Up to so many, and before any output, the settings are only being tried and may change.
SYNC_SECONDS = 1  # A power cut can lose the replies of this long. A kill loses none.
DIGEST_CHARS = 12

log = logging.getLogger(__name__)


class Journal:
    """Holds a line of JSON for each reply, after a digest of that line. A damaged line is asked for again."""

    def __init__(self, out: Path, file: IO[bytes], entries: list[Entry], settings: Entry, request: Entry) -> None:
        """`request` holds the fields of --request. A reply without an answer is asked for again if they change."""
        self.out, self._file, self._synced_at = out, file, time.monotonic()
        self._request = fingerprint(request)[:DIGEST_CHARS]
        own = _made_with(settings, entries)
        replies = ((entry, Reply(**entry["reply"])) for entry in own if "key" in entry)
        self.replies = {entry["key"]: reply for entry, reply in replies if self._stands(entry, reply)}
        self.rate: float | None = next((entry["rate"] for entry in reversed(own) if "rate" in entry), None)
        self.notes: dict[str, Any] = {entry["note"]: entry["value"] for entry in own if "note" in entry}
        counts = (entry.get("sent", 0) for entry in entries)
        self.sent: int = max(sum("key" in entry and "copy" not in entry for entry in entries), max(counts, default=0))
        self._outputs = {entry["output"] for entry in entries if "output" in entry}

    def _stands(self, entry: Entry, reply: Reply) -> bool:
        if reply.refusal:  # Format 1 kept a server's errors too, which used no tokens.
            return "request" in entry or reply.prompt_tokens > 0
        return (reply.ended and bool(reply.text.strip())) or entry.get("request") == self._request

    def add(self, key: str, reply: Reply, sent: int) -> None:
        """Keep a reply, with the number of requests that have been `sent` for this output so far."""
        self.replies[key], self.sent = reply, sent
        self._append({"key": key, "reply": asdict(reply), "request": self._request, "sent": sent})

    def replace(self, replies: dict[str, Reply]) -> None:
        """Keep under these keys the replies that were paid for under others. A server's errors are not kept."""
        for key, reply in replies.items():
            if not reply.failed:
                self.replies[key] = reply
                self._append({"key": key, "reply": asdict(reply), "request": self._request, "copy": True})

    def note_sent(self, sent: int) -> None:
        if sent != self.sent:
            self.sent = sent
            self._append({"sent": sent})

    def remembered(self, name: str, work_out: Callable[[], T]) -> T:
        """Return what `work_out` gave the first time. A choice that is made again could be paid for again."""
        if name not in self.notes:
            self.notes[name] = work_out()
            self._append({"note": name, "value": self.notes[name]})
        return cast(T, self.notes[name])

    def note_rate(self, rows_per_second: float) -> None:
        self.rate = rows_per_second
        self._append({"rate": rows_per_second})

    def check_output(self) -> None:
        if self.out.exists() and not (self.out.is_file() and sha256_file(self.out) in self._outputs):
            raise InputError(
                f"{self.out} exists, and is not as this command wrote it, so it is not overwritten. "
                "Move it away, or choose another --out."
            )

    def write_output(self, text: str) -> None:
        """Write the output, having first noted its digest, by which a later run knows that nobody edited it."""
        self.check_output()
        self._outputs.add(digest := hashlib.sha256(text.encode()).hexdigest())
        self._append({"output": digest}, sync=True)
        write_text(self.out, text)

    def _append(self, entry: Entry, sync: bool = False) -> None:
        # Each line starts with a newline, which ends a line that a kill left half written.
        self._file.write(f"\n{fingerprint(entry)[:DIGEST_CHARS]} {json.dumps(entry)}".encode())
        self._file.flush()
        if sync or time.monotonic() - self._synced_at > SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced_at = time.monotonic()


@contextmanager
def open_journal(out: Path, settings: Entry, request: Entry) -> Iterator[Journal]:
    """Open the journal of the file `out`. `settings` are those that its replies depend on."""
    if not nearest_existing(out.parent).is_dir():
        raise InputError(f"{nearest_existing(out.parent)} is a file, where a folder is needed. Choose another --out.")
    path = journal_path(out)
    with locked(out.with_name(f".{out.name}.lock"), f"{out} is being written by another process. Wait for it to end."):
        entries = list(read_entries(path)) if path.exists() else []
        header = next((entry for entry in reversed(entries) if "settings" in entry), None)
        if header and (changed := _changed(header, settings)):
            last = _made_with(header["settings"], entries)
            if sum("key" in entry for entry in last) > TRIAL_REPLIES or any("output" in entry for entry in last):
                raise InputError(
                    f"{out} was begun with another {changed[0]}, and its answers are kept in {path.name}. "
                    "Undo the change to go on, or choose another --out."
                )
        with path.open("ab") as file:
            journal = Journal(out, file, entries, settings, request)
            journal.check_output()
            if not header or header["settings"] != settings:
                journal._append({"format": FORMAT, "settings": settings})
            yield journal


def journal_path(out: Path) -> Path:
    return out.with_name(f".{out.name}.journal")


def _changed(header: Entry, settings: Entry) -> list[str]:
    # Format 1's digest of the examples covered the wording of our own instructions, so it can no longer be compared.
    compared = [name for name in settings if header["format"] > 1 or name != "--examples"]
    return [name for name in compared if header["settings"].get(name) != settings[name]]


def _made_with(settings: Entry, entries: list[Entry]) -> list[Entry]:
    """Return the entries that stand under a header with these settings."""
    own, matches = [], True
    for entry in entries:
        if "settings" in entry:
            matches = not _changed(entry, settings)
        elif matches:
            own.append(entry)
    return own


def read_entries(path: Path) -> Iterator[Entry]:
    damaged = 0
    with path.open("rb") as file:
        for line in filter(bytes.strip, file):
            digest, _, text = line.partition(b" ")
            try:
                entry = json.loads(text)
            except ValueError:
                entry = None
            if entry is not None and fingerprint(entry)[:DIGEST_CHARS].encode() == digest:
                if entry.get("format", 1) != 1:
                    check_format(entry["format"], FORMAT, path)
                yield entry
            else:
                damaged += 1
    if damaged:
        log.warning("%s has %d damaged lines, whose rows the teacher answers again.", path, damaged)
