"""Write the two files that llama.cpp takes: a whole model, and an adapter for --lora."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFType, GGUFWriter, Keys, LlamaFileType
from tokenizers import Tokenizer

from alambique.errors import InputError
from alambique.quantize.storage import matrix_type
from alambique.release.gguf.architecture import read_architecture
from alambique.release.gguf.container import F32, Entry, write_file
from alambique.release.gguf.layout import find_slots
from alambique.release.gguf.splitting import recognise
from alambique.release.gguf.vocabulary import read_vocabulary
from alambique.release.weights import EMBEDDING, HEAD, list_tensors, merged_tensors, read_adapter

log = logging.getLogger(__name__)

_FILE_TYPES = {"q8_0": LlamaFileType.MOSTLY_Q8_0, "f16": LlamaFileType.MOSTLY_F16, "q4_0": LlamaFileType.MOSTLY_Q4_0}
# llama.cpp changes the tokenizer of a model whose name holds phi3, phi-3 or modern-bert, and may then fail to load it.
_SPECIAL_NAMES = re.compile(r"(?<=phi)-?(?=3)|(?<=modern)-(?=bert)", re.IGNORECASE)


def check_exportable(model: Path) -> None:
    """Raise InputError unless llama.cpp can run this config and tokenizer as transformers does, from those alone."""
    read_vocabulary(model, read_architecture(model).vocab_size)


def check_tokenizer(tokenizer: Tokenizer) -> None:
    """Raise InputError unless llama.cpp can split text as `tokenizer` does."""
    recognise(json.loads(tokenizer.to_str()), Path("tokenizer.json"))


def write_model(
    model: Path, out: Path, *, name: str, quant: str, adapter: Path | None = None, quiet: bool = False
) -> None:
    """Write the transformers folder `model` as the file `out`, with the LoRA folder `adapter` merged in fp32.

    `quant` is f16, q8_0 or q4_0, and each weight is rounded to the nearest value of that type.
    """
    architecture = read_architecture(model)
    vocabulary = read_vocabulary(model, architecture.vocab_size)
    slots = find_slots(model, architecture, list_tensors(model))
    tensors = merged_tensors(model, adapter)
    for caveat in () if quiet else vocabulary.caveats:
        log.warning(caveat)

    writer = GGUFWriter(None, architecture.name)
    writer.add_type(GGUFType.MODEL)
    writer.add_name(name if vocabulary.strips_as_phi3 else _SPECIAL_NAMES.sub("_", name))
    writer.add_file_type(_FILE_TYPES[quant])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    architecture.write(writer)
    vocabulary.write(writer)

    entries, output = [], HEAD if HEAD in slots else EMBEDDING
    for source, parts in slots.items():
        for slot in parts:
            shape = (len(vocabulary.tokens), architecture.hidden) if source in (EMBEDDING, HEAD) else slot.shape
            # llama.cpp's operators need norms, biases and convolution kernels in F32.
            kind = "f32" if len(shape) == 1 or slot.is_kernel else matrix_type(quant, shape[1], source == output)
            entries.append(Entry(slot.name, shape, GGMLQuantizationType[kind.upper()]))
    divisors = architecture.rope.divisors
    entries += [Entry(key, (len(values),), F32) for key, values in divisors.items()]

    def arrays() -> Iterator[np.ndarray]:
        for source, tensor in tensors:
            for slot in slots[source]:
                array = slot.arrange(tensor.numpy())
                if source in (EMBEDDING, HEAD):
                    like = None if source == output else vocabulary.special.unknown
                    array = _append_rows(array, vocabulary.appended, like)
                yield array
        yield from (np.array(values, np.float32) for values in divisors.values())

    write_file(writer, out, entries, arrays())


def _append_rows(matrix: np.ndarray, count: int, like: int | None = None) -> np.ndarray:
    """Append rows for byte tokens that the model never had, as copies of row `like` or else of the mean row.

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
        # llama.cpp scales by one alpha over each tensor's rank; B absorbs what rsLoRA or alpha_pattern adds to that.
        scaled = (update.b * (update.scale * len(update.a) / alpha)).numpy()
        for slot in slots[source]:
            b = slot.arrange(scaled)
            if source == HEAD:
                b = _append_rows(b, read_vocabulary(base, architecture.vocab_size).appended)
            arrays[f"{slot.name}.lora_a"] = update.a.numpy()
            arrays[f"{slot.name}.lora_b"] = b
    write_file(writer, out, [Entry(key, array.shape, F32) for key, array in arrays.items()], arrays.values())
