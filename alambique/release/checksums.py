"""A release's CHECKSUMS, in the format that `sha256sum -c` reads, so that it can be checked without Alambique."""

import os
from pathlib import Path

from alambique.digests import CHECKSUMS, parse_listing, stays_inside
from alambique.errors import AlambiqueError, InputError
from alambique.files import sha256_file, write_text

IGNORED = frozenset({".git", ".gitattributes", ".cache", ".DS_Store"})  # added by git, the Hub's client and macOS


def write_checksums(folder: Path) -> None:
    names = _names_in(folder)
    for name in names:
        if not stays_inside(name):
            raise InputError(f"{name!r} cannot be a file's name in a release. Rename it.")
    write_text(folder / CHECKSUMS, "".join(f"{sha256_file(folder / name)}  {name}\n" for name in names))


def verify(folder: Path) -> list[str]:
    """Check that the folder holds exactly the files that its CHECKSUMS lists, and return their names."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Name one that `alambique release` made.")
    if not (folder / CHECKSUMS).is_file():
        raise InputError(f"{folder} is not a release: it has no {CHECKSUMS}. Make one with `alambique release`.")
    try:
        expected = parse_listing((folder / CHECKSUMS).read_bytes())
        # Only names found by walking the folder are opened, whatever CHECKSUMS says.
        present = set(_names_in(folder))
        faults = {
            "changed": [name for name in present & expected.keys() if not _has_digest(folder / name, expected[name])],
            "missing": list(expected.keys() - present),
            "extra": list(present - expected.keys()),
        }
    except ValueError as error:
        raise AlambiqueError(f"{folder / CHECKSUMS}, {error}. Do not trust this copy: get it again.") from error
    except OSError as error:
        raise AlambiqueError(f"{error.filename}: {error.strerror}. Make it readable and try again.") from error
    if report := "; ".join(f"{fault}: {', '.join(sorted(names))}" for fault, names in faults.items() if names):
        raise AlambiqueError(f"{folder} does not match its {CHECKSUMS} ({report}). Download or release it again.")
    return sorted(expected)


def _has_digest(path: Path, digest: str) -> bool:
    # A link to a file counts, since the Hub's cache is made of them; a pipe or a device would never end.
    return path.is_file() and sha256_file(path) == digest


def _names_in(folder: Path) -> list[str]:
    names = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name not in IGNORED]
        links = [name for name in folders if Path(parent, name).is_symlink()]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in files + links if name not in IGNORED]
    return sorted(name for name in names if name != CHECKSUMS)
