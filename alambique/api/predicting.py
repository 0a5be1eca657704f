"""Have a student answer a file of rows, and write each row back with its prediction."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from alambique.api.arguments import Data, Location, data_paths
from alambique.api.messages import showing_messages
from alambique.config.values import COLUMN_JOINER, joined_columns
from alambique.data.files.header import Named
from alambique.errors import InputError
from alambique.formatting import counted
from alambique.runtime.prediction import Prediction, Predictor

if TYPE_CHECKING:
    from alambique.data.rows.source import Row
    from alambique.task.frame import Frame

    Inputs = tuple[list[Row], list[str | ValueError]]

OWN_COLUMNS = ("prediction", "confidence", "sure")
BATCH_ROWS = 256

log = logging.getLogger(__name__)


@showing_messages()
def predict(
    model: Location, *, data: Data, out: Location, columns: Named | None = None, device: str = "auto"
) -> dict[str, Any]:
    """Answer every row, write them to the .jsonl, .csv or .xlsx file `out`, and return what `predict --json` prints.

    A row that cannot be answered, such as an empty one, stays in its place, with the cause under `error`.
    """
    from alambique.data.files.writing import check_rows_file, write_rows
    from alambique.data.rows.typed import typed_fields
    from alambique.serve.weights import home_of
    from alambique.task.frame import Frame

    spec, path = os.fspath(model), Path(out)
    check_rows_file(path, "--out", OWN_COLUMNS)
    rows, inputs = _read_as_trained(data_paths(data), columns, Frame.load(home_of(spec)))
    if path.exists() and any(path.samefile(file.path) for file in {row.file for row in rows}):
        raise InputError(f"--out {path} is also the data, and is not overwritten. Choose another name.")

    from alambique.students.loading import open_predictor

    with open_predictor(spec, device) as predictor:
        results = list(_predict_all(predictor, inputs))
    joined = {name for name in rows[0].named.values() if COLUMN_JOINER in name}  # The reader added these.
    sources = [{name: cell for name, cell in row.items() if name not in joined} for row in typed_fields(rows)]
    write_rows(path, *_output(sources, results, path.suffix.lower() != ".jsonl"))
    failed = [(row, result) for row, result in zip(rows, results, strict=True) if isinstance(result, ValueError)]
    if failed:
        row, cause = failed[0]
        log.warning(
            "Not answered: %s. The first is %s, %s: %s", counted(len(failed), "row"), row.file, row.place, cause
        )
    sure = sum(isinstance(result, Prediction) and result.sure for result in results)
    return {"out": str(path), "rows": len(rows), "sure": sure, "unanswered": len(failed)}


def _read_as_trained(paths: list[str], columns: Named | None, frame: "Frame") -> "Inputs":
    """Read the input from the columns of training, unless others are named. A single one may have a new name."""
    if columns or not frame.columns:
        return _read(paths, {role: joined_columns(names) for role, names in (columns or {}).items()}, frame)
    try:
        return _read(paths, dict(frame.columns), frame)
    except InputError as error:
        names = COLUMN_JOINER.join(name for _, name in frame.columns)
        if COLUMN_JOINER in names:
            raise InputError(f"{error} The student learned from the columns {names}.") from error
    return _read(paths, {}, frame)


def _read(paths: list[str], columns: Named, frame: "Frame") -> "Inputs":
    """Return the rows, and for each the student's input or why it has none."""
    from alambique.data.rows.columns import is_header
    from alambique.data.rows.documents import EmptyPrompt
    from alambique.data.rows.joining import as_named
    from alambique.data.rows.logs import Unusable, asked_in, call_in
    from alambique.data.rows.source import exam_rows
    from alambique.task.example import example_of
    from alambique.task.frame import OtherTask

    def with_input(row: "Row") -> "tuple[Row, str | ValueError]":
        try:
            return row, frame.read_example(example_of(asked_in(call) if (call := call_in(row)) else row, layouts))[0]
        except EmptyPrompt:
            return row, ValueError("the input is empty.")
        except (OtherTask, Unusable) as cause:
            return row, ValueError(f"the call is of another task ({cause}).")

    if not paths:
        raise InputError("no data. Give --data PATH.")
    layouts: dict[Any, Any] = {}
    columns = as_named(columns)
    known = partial(is_header, named=columns, asking=True)
    found = [pair for path in paths for pair in exam_rows(path, columns, known, with_input)]
    return [row for row, _ in found], [text for _, text in found]


def _predict_all(predictor: Predictor, inputs: Sequence[str | ValueError]) -> Iterator[Prediction | ValueError]:
    from alambique.models.progress import Progress

    progress = Progress(len(inputs), "rows")
    for start in range(0, len(inputs), BATCH_ROWS):
        batch = inputs[start : start + BATCH_ROWS]
        answers = iter(_predict_batch(predictor, [text for text in batch if isinstance(text, str)]))
        yield from (next(answers) if isinstance(text, str) else text for text in batch)
        progress.advance(len(batch))


def _predict_batch(predictor: Predictor, texts: list[str]) -> list[Prediction | ValueError]:
    """Answer the texts together. One that is refused fails the batch, which is then halved until it stands alone."""
    try:
        return list(predictor.predict(texts)) if texts else []
    except ValueError as error:
        if len(texts) == 1:
            return [error]
    half = len(texts) // 2
    return _predict_batch(predictor, texts[:half]) + _predict_batch(predictor, texts[half:])


def _output(
    sources: list[dict[str, Any]], results: list[Prediction | ValueError], is_table: bool
) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the rows to write, and their columns in order. A source's column that has a name of ours is renamed."""
    points = any(isinstance(result, Prediction) and result.spans for result in results)
    added = [_added(result, is_table, points) for result in results]
    ours = list(dict.fromkeys(name for row in added for name in row))
    ours = list(dict.fromkeys(([name for name in ours if name.startswith("prediction")] or ["prediction"]) + ours))
    theirs = {name: name for row in sources for name in row}
    for name in theirs:
        while theirs[name] in ours or (theirs[name] != name and theirs[name] in theirs):
            theirs[name] = f"source_{theirs[name]}"
    rows = [{theirs[name]: cell for name, cell in row.items()} | more for row, more in zip(sources, added, strict=True)]
    return rows, [*theirs.values(), *ours]


def _added(result: Prediction | ValueError, is_table: bool, points: bool) -> dict[str, Any]:
    if isinstance(result, ValueError):
        return ({} if is_table else {"prediction": None}) | {"confidence": 0.0, "sure": False, "error": str(result)}
    added = dict(_flattened("prediction", result.value)) if is_table else {"prediction": result.value}
    added |= {"confidence": round(result.confidence, 6), "sure": bool(result.sure)}
    return added | ({"spans": [asdict(span) for span in result.spans]} if points else {})


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flattened(f"{name}.{key}", inner)
    else:
        yield name, value
