"""The two files that llama.cpp takes: a whole model, and an adapter for --lora."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFType, GGUFWriter, Keys, LlamaFileType

from alambique.errors import InputError
from alambique.release.gguf.architecture import read_architecture
from alambique.release.gguf.container import F16, F32, Q8_0, Entry, storage, write_file
from alambique.release.gguf.layout import find_slots
from alambique.release.gguf.vocabulary import read_vocabulary
from alambique.release.weights import EMBEDDING, HEAD, list_tensors, merged_tensors, read_adapter

log = logging.getLogger(__name__)

_QUANTS = {"q8_0": (Q8_0, LlamaFileType.MOSTLY_Q8_0), "f16": (F16, LlamaFileType.MOSTLY_F16)}


def check_exportable(model: Path) -> None:
    """Raise InputError unless llama.cpp can run this config and tokenizer as transformers does. Reads no weights."""
    read_vocabulary(model, read_architecture(model).vocab_size)


def write_model(
    model: Path, out: Path, *, name: str, quant: Literal["q8_0", "f16"], adapter: Path | None = None
) -> None:
    """Write the transformers folder `model` as the file `out`, with the LoRA folder `adapter` merged in fp32."""
    kind, file_type = _QUANTS[quant]
    architecture = read_architecture(model)
    vocabulary = read_vocabulary(model, architecture.vocab_size)
    slots = find_slots(model, architecture, list_tensors(model))
    tensors = merged_tensors(model, adapter)
    for caveat in vocabulary.caveats:
        log.warning(caveat)

    writer = GGUFWriter(None, architecture.name)
    writer.add_type(GGUFType.MODEL)
    writer.add_name(name)
    writer.add_file_type(file_type)
    writer.add_quantization_version(GGML_QUANT_VERSION)
    architecture.write(writer)
    vocabulary.write(writer)

    entries = []
    for source, slot in slots.items():
        shape = (len(vocabulary.tokens), architecture.hidden) if source in (EMBEDDING, HEAD) else slot.shape
        entries.append(Entry(slot.name, shape, storage(shape, kind)))
    if kind is Q8_0 and (kept := sum(entry.kind is F16 for entry in entries)):
        log.info("%d matrices stay F16, because the length of their rows does not divide by 32.", kept)
    if divisors := architecture.rope.divisors:
        entries.append(Entry("rope_freqs.weight", (len(divisors),), F32))

    def arrays() -> Iterator[np.ndarray]:
        for source, tensor in tensors:
            array = slots[source].arrange(tensor.numpy())
            if source in (EMBEDDING, HEAD):
                only_read = source == EMBEDDING and HEAD in slots
                array = _append_rows(array, vocabulary.appended, vocabulary.special.unknown if only_read else None)
            yield array
        if divisors:
            yield np.array(divisors, np.float32)

    write_file(writer, out, entries, arrays())


def _append_rows(matrix: np.ndarray, count: int, like: int | None = None) -> np.ndarray:
    """Rows for byte tokens that the model never had: copies of row `like`, or else the mean row.

    In an output layer the mean row gets the mean logit, so it is never the best and, by Jensen's inequality, never
    more likely than 1 / vocabulary. A zero row has no such bound.
    """
    if not count:
        return matrix
    row = matrix.mean(axis=0, dtype=np.float64).astype(np.float32) if like is None else matrix[like]
    return np.concatenate([matrix, np.tile(row, (count, 1))])


def write_adapter(base: Path, adapter: Path, out: Path, *, name: str) -> None:
    """Write the LoRA folder `adapter`, in F32, as the file that `--lora` applies to a GGUF of `base`."""
    architecture = read_architecture(base)
    stored = list_tensors(base)
    slots = find_slots(base, architecture, stored)
    lora = read_adapter(adapter, base, stored)
    if beyond := sorted(lora.replaced.keys() | lora.rows.keys() | (lora.updates.keys() & {EMBEDDING})):
        raise InputError(
            f"{adapter} changes {beyond[0]}, and a GGUF adapter is written for LoRA on linear layers only. "
            "Release the merged model with --format gguf."
        )

    alpha = float(lora.alpha or 1)
    writer = GGUFWriter(None, architecture.name)
    writer.add_type(GGUFType.ADAPTER)
    writer.add_name(name)
    writer.add_file_type(LlamaFileType.ALL_F32)
    writer.add_string(Keys.Adapter.TYPE, "lora")
    writer.add_float32(Keys.Adapter.LORA_ALPHA, alpha)

    arrays = {}
    for source, update in lora.updates.items():
        slot, rank = slots[source], len(update.a)
        # llama.cpp scales by one alpha over each tensor's rank; B absorbs what rsLoRA or alpha_pattern adds to that.
        b = slot.arrange((update.b * (update.scale * rank / alpha)).numpy())
        if source == HEAD:
            b = _append_rows(b, read_vocabulary(base, architecture.vocab_size).appended)
        arrays[f"{slot.name}.lora_a"] = update.a.numpy()
        arrays[f"{slot.name}.lora_b"] = b
    write_file(writer, out, [Entry(key, array.shape, F32) for key, array in arrays.items()], arrays.values())
