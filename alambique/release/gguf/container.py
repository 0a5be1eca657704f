"""Write a GGUF whose tensors arrive one at a time. The header comes first, so their shapes are declared ahead."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter, quantize

from alambique.errors import InputError
from alambique.files import atomic_file

F32, F16, Q8_0 = GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.Q8_0
_F16_MAX = float(np.finfo(np.float16).max)
_LARGEST = {F32: float(np.finfo(np.float32).max), F16: _F16_MAX, Q8_0: 127 * _F16_MAX}  # a Q8_0 scale is an f16


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    kind: GGMLQuantizationType


def storage(shape: tuple[int, ...], wanted: GGMLQuantizationType) -> GGMLQuantizationType:
    """Norms and biases stay F32, as llama.cpp's operators need. A row that does not fill whole blocks stays F16."""
    if len(shape) == 1:
        return F32
    block, _ = GGML_QUANT_SIZES[wanted]
    return F16 if shape[-1] % block else wanted


def write_file(writer: GGUFWriter, out: Path, entries: list[Entry], arrays: Iterable[np.ndarray]) -> None:
    """Write the metadata already in `writer`, then one fp32 array for each entry. `out` appears whole or not at all."""
    for entry in entries:
        block, block_bytes = GGML_QUANT_SIZES[entry.kind]
        size = math.prod(entry.shape) // block * block_bytes
        writer.add_tensor_info(entry.name, entry.shape, np.dtype(np.float32), size, raw_dtype=entry.kind)
    with atomic_file(out) as scratch:
        try:
            writer.write_header_to_file(scratch)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for entry, array in zip(entries, arrays, strict=True):
                writer.write_tensor_data(_encode(entry, array))
        finally:
            writer.close()


def _encode(entry: Entry, array: np.ndarray) -> np.ndarray:
    largest = float(np.maximum(array.max(), -array.min()))
    if not math.isfinite(largest):
        raise InputError(f"The weights of {entry.name} hold NaN or infinity. Export a checkpoint that has none.")
    if largest > _LARGEST[entry.kind]:
        raise InputError(
            f"The weights of {entry.name} reach {largest:g}, more than {entry.kind.name} can hold. "
            "Release it with --format transformers."
        )
    return quantize(array, entry.kind)
