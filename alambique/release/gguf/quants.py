"""Name the types that a GGUF release can have, and choose among them."""

from collections.abc import Sequence
from typing import Literal

from alambique.backends.llama_server import find_program
from alambique.models.resolve import ModelRef

Quant = Literal["q8_0", "f16", "q4_0", "q4_k_m", "q5_k_m", "iq4_nl"]
NEARLY_EXACT = ("q8_0", "f16")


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
