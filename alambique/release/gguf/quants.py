"""Name the types that a GGUF can have, choose among them, and run llama.cpp's quantiser for those that need it.

An importance matrix tells the quantiser which inputs of each layer are large. The programs run inside the scratch
folder and are given bare file names, since they write those names into the GGUF.
"""

import subprocess
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from alambique.backends.llama_server import describe_exit, find_program, quiet_environment
from alambique.data.tokens.batches import Row
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import AlambiqueError
from alambique.formatting import first_few
from alambique.models.resolve import ModelRef
from alambique.release.gguf.container import read_tensors

Quant = Literal["q8_0", "f16", "q4_0", "q4_k_m", "q5_k_m", "iq4_nl"]
NEARLY_EXACT = ("q8_0", "f16")
IMPORTANCE, TEXT = "imatrix.gguf", "validation.txt"
BASIC_TYPES = {"q8_0": "Q8_0", "f16": "F16", "q4_0": "Q4_0", "q4_k_m": "Q4_K", "q5_k_m": "Q5_K", "iq4_nl": "IQ4_NL"}


def file_name(name: str, quant: Quant) -> str:
    return f"{name}-{quant.upper()}.gguf"


def trained_quant(model: ModelRef) -> Literal["q4_0", "q8_0"] | None:
    """Return the type that `model` was trained for, if any. Its weights are then exact in that type."""
    return model.run.recipe().train.quantize if model.run else None


def choose_quants(model: ModelRef, wanted: Sequence[Quant]) -> list[Quant]:
    """Return the types to write, which by default are the one that was trained for, or Q8_0."""
    trained = trained_quant(model)
    quants: list[Quant] = list(dict.fromkeys(wanted)) or [trained or "q8_0"]
    if set(quants) - {*NEARLY_EXACT, trained}:
        check_quantizer()
    return quants


def check_quantizer() -> None:
    """Raise InputError unless the programs that make and measure a four- or five-bit file are installed."""
    for program in ("llama-quantize", "llama-imatrix", "llama-server"):
        find_program(program, "The types q8_0 and f16 need no llama.cpp.")


def measure_importance(full: Path, rows: Sequence[Row], vocabulary: Vocabulary, context: int) -> None:
    """Write the importance matrix of the F16 file `full` beside it, from `rows` cut into windows of `context`."""
    ids = [int(token) for inputs, labels in rows for token in (*inputs, *labels[-1:]) if token >= 0]
    text = vocabulary.backend.decode(ids, skip_special_tokens=False)
    repeats = 1 if len(ids) >= 4 * context else -(-4 * context // len(ids))  # It refuses fewer than two windows.
    full.with_name(TEXT).write_bytes((text * repeats).encode())
    sizes = ["--ctx-size", str(context), "--batch-size", str(context), "--no-ppl"]
    reading = ["--parse-special", "--no-escape", "--override-kv", "tokenizer.ggml.add_eos_token=bool:false"]
    _run("llama-imatrix", ["--model", full.name, "--file", TEXT, "--output", IMPORTANCE, *sizes, *reading], full.parent)


def quantize_file(full: Path, out: Path, quant: Quant) -> None:
    """Write the F16 file `full` as `quant`, using the importance matrix beside it if there is one."""
    importance = ["--imatrix", IMPORTANCE] if full.with_name(IMPORTANCE).exists() else []
    _run("llama-quantize", [*importance, full.name, str(out.absolute()), quant.upper()], full.parent)


def describe_fallback(gguf: Path, quant: Quant) -> str | None:
    """Say which matrices are stored in a larger type because their rows do not fill whole blocks."""
    block, _ = GGML_QUANT_SIZES[GGMLQuantizationType[BASIC_TYPES[quant]]]
    matrices = [tensor for tensor in read_tensors(gguf) if tensor.tensor_type is not GGMLQuantizationType.F32]
    if not (unfit := [tensor for tensor in matrices if tensor.shape[0] % block]):
        return None
    widths = first_few([str(width) for width in sorted({int(tensor.shape[0]) for tensor in unfit})])
    kinds = Counter(tensor.tensor_type.name for tensor in unfit)
    stored = ", ".join(f"{count} in {kind}" for kind, count in kinds.most_common())
    return (
        f"{quant.upper()} needs a width that divides by {block}, so {len(unfit)} of {len(matrices)} matrices "
        f"(width {widths}) are in a larger type: {stored}."
    )


def _run(name: str, arguments: list[str], folder: Path) -> None:
    command = [str(Path(find_program(name)).absolute()), *arguments]
    done = subprocess.run(command, cwd=folder, env=quiet_environment(), stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        said = "\n".join(done.stderr.decode(errors="replace").strip().splitlines()[-5:])
        raise AlambiqueError(f"{name} {describe_exit(done.returncode)}:\n{said}")
