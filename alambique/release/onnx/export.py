"""Trace an encoder into one ONNX file: input_ids [1, tokens] to last_hidden_state [1, tokens, hidden]."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from transformers import PreTrainedModel

from alambique.release.onnx.banded import Banded
from alambique.release.onnx.int8 import to_int8

OPSET = 20  # the first with Gelu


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
