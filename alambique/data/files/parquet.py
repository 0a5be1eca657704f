"""Read the rows of a Parquet file, with the class names that it declares."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

from alambique.data.files import decoding
from alambique.data.files.classes import parquet_classes, with_class_names
from alambique.data.files.data_file import DataFile, row_error
from alambique.data.files.pieces import Piece, Rows


@contextmanager
def _parquet(file: DataFile) -> Iterator[Any]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    with ExitStack() as stack:
        stream = stack.enter_context(decoding.open_bytes(file))
        if decoding.is_gzipped(file):  # Parquet is read from its end.
            plain = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, plain)
            stream = plain
        try:
            yield ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        except pyarrow.ArrowException as error:
            raise row_error(file, "", f"not readable as Parquet ({error}). Restore the file.") from error


def row_groups(file: DataFile) -> int:
    with _parquet(file) as table:
        return table.num_row_groups


def parquet_rows(piece: Piece, needed: Callable[[list[str]], list[str]] = list) -> Rows:
    """Yield a piece's rows, with the columns that `needed` picks."""
    with _parquet(piece.file) as table:
        groups = piece.span or range(table.num_row_groups)
        above = sum(table.metadata.row_group(group).num_rows for group in range(groups.start))
        batches = table.iter_batches(256, list(groups), needed(table.schema_arrow.names), use_threads=False)
        classes = parquet_classes(table.schema_arrow.metadata)
        for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), above + 1):
            yield -number, with_class_names(_without_nulls(row), classes)


def _without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys that Parquet adds to an object, with null, because another row's object has them."""

    def inner(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: inner(each) for key, each in value.items() if each is not None or key == "content"}
        return [inner(each) for each in value] if isinstance(value, list) else value

    # In an answer that is an object, a null may be meant.
    return {name: inner(cell) if isinstance(cell, list) else cell for name, cell in row.items()}
