"""Check the files of a local model against the digests that were written with them."""

import functools
import logging
import re
from pathlib import Path

from alambique.digests import CHECKSUMS, LISTING, DamagedError, changed_files, check_listed
from alambique.files import content_hash
from alambique.runs.history import HISTORY_FILE

NOT_LOADED = ("README.md", "recipe.toml", "log.jsonl", ".py", ".gguf")  # A release's model loads without these.

log = logging.getLogger(__name__)


def check_model_files(folder: Path, in_run: bool, reread: bool = False) -> None:
    """Raise DamagedError for a file that is not as it was saved. `reread` hashes large files again."""
    listing = folder / LISTING
    on_purpose = f"If you changed it on purpose, delete {listing}."
    if in_run:
        again = f"delete {folder} and repeat the run's train command, which writes it from the checkpoint"
        check_listed(listing, f"Restore it, or {again}. {on_purpose}", reread=reread)
    else:
        check_listed(listing, f"Restore it from a copy. {on_purpose}", _is_weights, reread)
        # People copy a model in order to edit its settings, so outside a run or a release that is no error.
        for file in changed_files(listing, lambda name: not _is_weights(name)):
            _warn_of_edit(file)
        if listing.exists() and not (folder / HISTORY_FILE).exists():
            _warn_of_edit(folder / HISTORY_FILE)
    check_listed(folder / CHECKSUMS, _release_advice(folder), lambda name: not name.endswith(NOT_LOADED), reread)


def check_released_file(file: Path) -> None:
    """Raise DamagedError if a file, such as a GGUF, lies in a release and does not match its CHECKSUMS."""
    check_listed(file.with_name(CHECKSUMS), _release_advice(file.parent), lambda name: name == file.name)


def check_downloaded(folder: Path) -> None:
    """Raise DamagedError for damaged weights in the Hub's cache, where each links to a file named by its SHA-256."""
    for file in filter(Path.is_symlink, folder.glob("*.safetensors")):
        blob = file.parent / file.readlink()
        if re.fullmatch(r"[0-9a-f]{64}", blob.name) and content_hash(file) != blob.name:
            raise DamagedError(f"{file} is damaged. Delete {file.resolve()}, and it will be downloaded again.")


def _release_advice(folder: Path) -> str:
    return f"Download or release it again. If you changed it on purpose, delete {folder / CHECKSUMS}."


def _is_weights(name: str) -> bool:
    return name.endswith(".safetensors")


@functools.lru_cache(maxsize=64)  # One command resolves a model several times.
def _warn_of_edit(file: Path) -> None:
    log.warning("%s is missing or not as it was saved. If that was not your doing, restore it.", file)
