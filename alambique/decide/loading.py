"""From a MODEL to a Decider: on onnxruntime where the folder holds only ONNX, and then without torch."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec

import numpy as np

from alambique.decide import portable
from alambique.decide.bases import stored_head
from alambique.decide.fields import Row
from alambique.decide.portable import ONNX_FILE, Decider, Layout, Pass, TooLong
from alambique.errors import InputError
from alambique.models.resolve import ModelRef

CHUNK_TOKENS = 1 << 18  # of the decisions whose vectors are held at once


def need_onnx(*modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise InputError(f"ONNX needs {', '.join(missing)}. Run: pip install {' '.join(missing)}")


def stored_layout(model: ModelRef) -> Layout:
    head = stored_head(model)  # first, since it refuses a model of another kind
    return Layout(model.vocabulary.backend, head)


def load_decider(model: ModelRef, device: str = "auto") -> Decider:
    layout = stored_layout(model)
    if model.only_onnx:
        need_onnx("onnxruntime")
        try:
            return portable.load(model.folder)
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise InputError(
                f"{model.name}: {ONNX_FILE} cannot be loaded. Check it with `alambique verify`."
            ) from error

    from alambique.decide.encoder import encode, load_encoder
    from alambique.models.devices import choose_device

    return Decider(layout, partial(encode, load_encoder(model, choose_device(device))))


def lay_out(layout: Layout, row: Row) -> list[Pass]:
    return layout.lay_out(row.state, row.question or layout.head.question, row.options)


def score_rows(decider: Decider, rows: Sequence[Row]) -> Iterator[np.ndarray | TooLong]:
    """For each row its options' cosines, or why it was refused."""
    waiting: list[list[Pass] | TooLong] = []
    tokens = 0
    for number, row in enumerate(rows, 1):
        try:
            passes = lay_out(decider.layout, row)
            waiting.append(passes)
            tokens += sum(len(each.ids) for each in passes)
        except TooLong as error:
            waiting.append(error)
        if tokens >= CHUNK_TOKENS or number == len(rows):
            cosines = iter(decider.cosines([each for each in waiting if isinstance(each, list)]))
            yield from (next(cosines) if isinstance(each, list) else each for each in waiting)
            waiting, tokens = [], 0
