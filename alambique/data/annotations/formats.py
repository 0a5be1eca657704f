"""Recognise a file's annotation format by its first records, and read it as rows. Any other file passes through."""

import logging
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

from alambique.data.annotations import fasttext, label_studio, offsets, tags
from alambique.data.annotations.rasa import rasa_records
from alambique.data.annotations.records import Annotation, Reader, Recogniser, as_rows
from alambique.data.files.data_file import DataFile, row_error
from alambique.data.files.decoding import read_lines
from alambique.data.files.pieces import Rows, place_of
from alambique.formatting import counted

RECOGNISERS: tuple[Recogniser, ...] = (label_studio.recognise, offsets.recognise, tags.recognise, fasttext.recognise)
HEAD_RECORDS = 500
HEAD_LINE_CHARS = 4096
MAX_RECORDS = 1_000_000  # They are all held in memory.

log = logging.getLogger(__name__)


def annotated_lines(file: DataFile) -> Rows | None:
    """Return the records of a text file that is in CoNLL's, fastText's or Rasa's format, and None for any other."""
    if file.kind == "yml":
        return rasa_records(file)
    if file.kind not in ("txt", "tsv", "conll"):
        return None
    head = list(islice(read_lines(file, HEAD_LINE_CHARS), HEAD_RECORDS))
    if (filled := [line for line in head if line.strip()]) and fasttext.recognise(filled):
        return ((number, line) for number, line in enumerate(read_lines(file), 1) if line.strip())
    if (columns := tags.conll_columns(head)) or file.kind == "conll":
        return tags.conll_sentences(read_lines(file), *(columns or ()))
    return None


def reader_for(head: Sequence[Any]) -> Reader | None:
    return next(filter(None, (recognise(head) for recognise in RECOGNISERS)), None) if head else None


def is_annotated(records: Rows) -> bool:
    head = [record for _, record in islice(records, HEAD_RECORDS)]
    return bool(head and (tags.token_table(head) or reader_for(head)))


def annotated_rows(file: DataFile, records: Rows) -> Rows:
    """Yield a file's records, as ordinary rows if they are in an annotation format and else as they are."""
    first = list(islice(records, HEAD_RECORDS))
    head, records = [record for _, record in first], chain(first, records)
    if head and (columns := tags.token_table(head)):
        yield from annotated_rows(file, tags.table_sentences(records, *columns))
    elif reader := reader_for(head):
        yield from as_rows(file, _read_all(file, records, reader))
    else:
        yield from records


def _read_all(file: DataFile, records: Rows, reader: Reader) -> list[tuple[int, Annotation]]:
    annotations, cancelled = list[tuple[int, Annotation]](), 0
    for count, (number, record) in enumerate(records):
        if count == MAX_RECORDS:
            raise row_error(file, "", f"over {MAX_RECORDS:,} annotated texts, the limit. Give a part of them.")
        try:
            found = reader(record)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            unlike = f"it is not laid out as the first records are ({error!r:.80}). Fix or remove it."
            raise row_error(file, place_of(number), str(error) if isinstance(error, ValueError) else unlike) from error
        annotations += [(number, annotation) for annotation in found]
        cancelled += not found
    if cancelled:
        log.warning("%s: left out %s that an annotator skipped or rejected.", file, counted(cancelled, "task"))
    return annotations
