"""Let a run that an earlier release began go on under today's reader, with the same files and validation rows."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from alambique.config.locations import HUB_DATA
from alambique.data.files.data_file import DataFile
from alambique.data.files.finding import Finder, find_files
from alambique.data.files.splits import Purpose
from alambique.data.rows.corpus import READING, Corpus
from alambique.data.rows.documents import Document
from alambique.data.rows.split import Split
from alambique.runs.folder import RunFolder

log = logging.getLogger(__name__)


def _reading(run: RunFolder) -> int:
    return run.summary().get("reading", 1)


def finder_for(run: RunFolder) -> Finder:
    """Return what finds a run's files. An earlier release took others from the same folder, and the run keeps those."""
    if (reading := _reading(run)) == READING:
        return find_files
    listed = {name for files in run.data_files().values() for name, _ in files}

    def find(spec: str, purpose: Purpose) -> list[DataFile]:
        if spec.startswith(HUB_DATA) and reading > 1:  # Only the first release knew no splits on the Hub.
            return find_files(spec, purpose)
        return [file for file in find_files(spec, None) if file.name in listed] or find_files(spec, purpose)

    return find


def upgraded_split(run: RunFolder, split: Split, corpora: Iterable[Corpus]) -> Split:
    """Return the split, holding out also the rows that its validation documents now read as.

    A row may have gained a system message or a passage. Its digest is then new, and it would be trained on.
    """
    if _reading(run) == READING:
        return split
    log.warning(
        "An earlier release began this run. It goes on with the same files and validation rows, read as they are "
        "today, so a few rows may be repeated, skipped or laid out differently, and the loss may jump."
    )
    by_end: dict[str, list[Document]] = {}
    for document in (document for documents in split.valid.values() for document in documents):
        by_end.setdefault(document.parts[-1].strip(), []).append(document)
    held_out = dict(split.held_out)
    for document in (document for corpus in corpora if by_end for document in corpus.sample(Counter())):
        text = "\n".join(document.parts)
        earlier = (old for part in document.parts for old in by_end.get(part.strip(), ()))
        if any(all(piece.strip() in text for part in old.parts for piece in part.split("\n\n")) for old in earlier):
            held_out.setdefault(document.digest(), None)
    return replace(split, held_out=held_out)
