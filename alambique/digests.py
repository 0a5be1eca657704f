"""Write a digest with everything that is stored, and check it on reading.

A file that is ours alone holds its own digest, so that one rename replaces both. It is XXH3, which is eight times as
fast as SHA-256 and finds damage as surely. Files that other software reads stay plain, and their folder lists their
digests as `sha256sum` would. An older file has no digest, and is taken as it is unless it can be made again.
"""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from alambique.errors import InputError
from alambique.files import atomic_file, content_hash, read_json, set_modes, sha256_file, write_json

KEY = "digest"
LISTING, CHECKSUMS = "alambique.sha256", "CHECKSUMS"  # The second is a release's listing.
RESTORE = "Restore it from a copy."

_RECORD_MARK, _FILE_MARK = "alambique-record:", "alambique-file:"
_ZEROS = "0" * 32
BLANK = {KEY: _FILE_MARK + _ZEROS}  # A safetensors file puts this in its metadata, and `sealed_file` fills it in.

_MARKED = re.compile(_FILE_MARK.encode() + rb"([0-9a-f]{32})")
_LISTED = re.compile(r"([0-9a-fA-F]{64}) [ *](?:\./)?(.+)")
_HEAD_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 18


class DamagedError(InputError):
    """A stored file is no longer what was written. The message names it, and says what to do."""


def _mismatch(path: Path, advice: str) -> DamagedError:
    return DamagedError(f"{path} is damaged or was edited: it does not match its digest. {advice}")


@contextmanager
def sealed_file(path: Path) -> Iterator[Path]:
    """Write a binary file as `atomic_file` does, with its digest in place of BLANK, or else after its last byte."""
    with atomic_file(path) as scratch:
        yield scratch
        if (found := _stored_digest(scratch)) is None:
            with scratch.open("ab") as file:
                file.write(BLANK[KEY].encode())
        offset = found[0] if found else scratch.stat().st_size - len(_ZEROS)
        digest = _file_digest(scratch, offset)
        with scratch.open("r+b") as file:
            file.seek(offset)
            file.write(digest.encode())


def check_file(path: Path, advice: str = RESTORE) -> None:
    """Raise DamagedError if a binary file does not match the digest that it holds."""
    if (found := _stored_digest(path)) and _file_digest(path, found[0]) != found[1]:
        raise _mismatch(path, advice)


def is_intact(path: Path) -> bool:
    """Say whether a cached file is there, holds a digest and matches it. If not, make it again."""
    found = _stored_digest(path) if path.is_file() else None
    return found is not None and _file_digest(path, found[0]) == found[1]


def _stored_digest(path: Path) -> tuple[int, str] | None:
    """Return the offset and the value of the digest that a file holds at its end or in its header."""
    with path.open("rb") as file:
        for start in (max(0, path.stat().st_size - len(BLANK[KEY])), 0):
            file.seek(start)
            if marked := _MARKED.search(file.read(_HEAD_BYTES)):
                return start + marked.start(1), marked[1].decode()
    return None


def _file_digest(path: Path, offset: int) -> str:
    """Hash a file as it was before its own digest was written at `offset`."""
    digest = xxh3_128()
    with path.open("rb") as file:
        while block := file.read(min(offset - file.tell(), _BLOCK_BYTES)):
            digest.update(block)
        digest.update(_ZEROS.encode())
        file.seek(offset + len(_ZEROS))
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def _record_digest(values: dict[str, Any]) -> str:
    return _RECORD_MARK + xxh3_128(json.dumps(values, sort_keys=True).encode()).hexdigest()


def sealed_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return a JSON object with its digest added. The digest covers the values, so the layout may change."""
    values = json.loads(json.dumps({key: value for key, value in record.items() if key != KEY}))
    return values | {KEY: _record_digest(values)}


def checked_record(stored: dict[str, Any], origin: Path, advice: str = RESTORE) -> dict[str, Any]:
    """Return a JSON object without its digest, or raise DamagedError if the two do not match."""
    values = {key: value for key, value in stored.items() if key != KEY}
    # The digest is known by its value too, since its key may be what was damaged.
    sealed = KEY in stored or any(isinstance(each, str) and each.startswith(_RECORD_MARK) for each in values.values())
    if sealed and stored.get(KEY) != _record_digest(values):
        raise _mismatch(origin, advice)
    return values


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Write a JSON object with its digest."""
    write_json(path, sealed_record(record))


def read_record(path: Path, advice: str = RESTORE) -> dict[str, Any]:
    """Read what `write_record` wrote. A file that is missing, not JSON or damaged raises InputError."""
    return checked_record(read_json(path), path, advice)


def cached_record(path: Path, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the JSON object that is cached at `path`, after making it again if it is missing or damaged."""
    with suppress(InputError):
        if KEY in (stored := read_json(path)):
            return checked_record(stored, path)
    write_record(path, make())
    return read_record(path)


def write_listing(folder: Path, leaving_out: Collection[str] = ()) -> None:
    """List the digests of the files in a scratch folder that is about to be put in place."""
    set_modes(folder)  # A later change of mode would make the large files' remembered hashes stale.
    names = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    lines = [f"{content_hash(folder / name)}  {name}\n" for name in names if name not in (LISTING, *leaving_out)]
    (folder / LISTING).write_bytes("".join(lines).encode())


def parse_listing(content: bytes) -> dict[str, str]:
    """Return the SHA-256 of each name in what `sha256sum` wrote, or raise a ValueError that names the faulty line."""
    digests: dict[str, str] = {}
    for number, line in enumerate(content.removeprefix(BOM_UTF8).splitlines(), start=1):
        if not line.strip():
            continue
        if not (match := _LISTED.fullmatch(line.decode(errors="replace"))):
            raise ValueError(f"line {number}: not a SHA-256 and a name")
        if (name := match[2]) in digests or not stays_inside(name):
            raise ValueError(f"line {number}: {name!r} {'is listed twice' if name in digests else 'leaves the folder'}")
        digests[name] = match[1].lower()
    if not digests:
        raise ValueError("it lists no file")
    return digests


def changed_files(listing: Path, wanted: Callable[[str], bool] = bool, reread: bool = False) -> list[Path]:
    """Return the `wanted` files of a listing that are missing or differ. `reread` trusts no remembered hash."""
    if not listing.is_file():
        return []
    try:
        digests = parse_listing(listing.read_bytes())
    except ValueError as error:
        raise DamagedError(
            f"{listing} is damaged ({error}). Restore it, or delete it to use the files beside it unchecked."
        ) from error
    files = {listing.parent / name: digest for name, digest in digests.items() if wanted(name)}
    hashed = sha256_file if reread else content_hash
    return [file for file, digest in files.items() if not (file.is_file() and hashed(file) == digest)]


def check_listed(listing: Path, advice: str, wanted: Callable[[str], bool] = bool, reread: bool = False) -> None:
    """Raise DamagedError for the first of `changed_files`."""
    for file in changed_files(listing, wanted, reread):
        fault = "is damaged or was edited: it does not match" if file.exists() else "is missing, though it is listed in"
        raise DamagedError(f"{file} {fault} {listing.name}. {advice}")


def stays_inside(name: str) -> bool:
    """Say whether a listed name is a plain path inside its folder, on every system."""
    return name.isprintable() and not re.search(r"\\|^\w:", name) and not {"", ".", ".."} & set(name.split("/"))
