"""Put an encoder in a release as ONNX, and measure how often it decides as the torch model does.

The file maps input_ids [1, tokens] to last_hidden_state [1, tokens, hidden].
"""

import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from transformers import PreTrainedModel

from alambique.decide import portable
from alambique.decide.dataset import VALID_FILE, first_rows
from alambique.decide.encoder import encode, load_encoder
from alambique.decide.model import score_rows, stored_layout
from alambique.decide.portable import ONNX_FILE, Decider
from alambique.decide.rows import read_decisions
from alambique.files import write_json
from alambique.models.resolve import ModelRef
from alambique.release.onnx.banded import Banded
from alambique.release.onnx.int8 import to_int8

OPSET = 20  # the first with Gelu
RUNNER = "decide.py"
WANTED_AGREEMENT = 0.99
CHECKED_TOKENS = 30_000  # about a minute of ModernBERT-base on two cores

log = logging.getLogger(__name__)


class Plain(nn.Module):
    def __init__(self, encoder: PreTrainedModel) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.encoder(input_ids=input_ids).last_hidden_state


def write_onnx(encoder: PreTrainedModel, path: Path, int8: bool = True) -> None:
    """Uses `encoder` up: its layers are replaced by ones that only the exporter understands."""
    if int8:
        to_int8(encoder)
    config = encoder.config
    if config.model_type == "modernbert":
        trace(Banded(encoder), path, 2 * config.sliding_window + 3)
    else:
        trace(Plain(encoder), path, 3)


def trace(module: nn.Module, path: Path, example_tokens: int) -> None:
    with _quiet_exporter(), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            (torch.zeros(1, example_tokens, dtype=torch.int64),),
            input_names=["input_ids"],
            output_names=["last_hidden_state"],
            dynamic_shapes=({1: "tokens"},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with this machine's paths
    program.save(path, external_data=False)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It reports on its own internals, and on packages that it could use."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


class Agreement(NamedTuple):
    same: int
    rows: int


def write_runnable(model: ModelRef, folder: Path, int8: bool = True) -> Agreement | None:
    """Only a run has decisions to compare the two on."""
    write_json(folder / "config.json", {key: value for key, value in model.config.items() if key != "_name_or_path"})
    model.vocabulary.save(folder)
    encoder, layout = load_encoder(model, torch.device("cpu")), stored_layout(model)
    file = model.run.inputs / VALID_FILE if model.run else None
    rows = first_rows(read_decisions(str(file)), layout, CHECKED_TOKENS) if file and file.exists() else []
    exact = list(score_rows(Decider(layout, partial(encode, encoder)), rows))
    log.info("Exporting to ONNX.")
    write_onnx(encoder, folder / ONNX_FILE, int8)
    shutil.copyfile(portable.__file__, folder / RUNNER)
    rounded = score_rows(portable.load(folder), rows)
    same = [
        a.argmax() == b.argmax()
        for a, b in zip(exact, rounded, strict=True)
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    ]
    if not (same and int8):
        return None
    found = Agreement(int(sum(same)), len(same))
    if found.same < WANTED_AGREEMENT * found.rows:
        log.warning(
            "In int8 the model makes the same choice on only %d of %d validation rows. Rounding tips near ties, "
            "which a model has fewer of after more training.",
            *found,
        )
    else:
        log.info("In int8 the model makes the same choice on %d of %d validation rows.", *found)
    return found
