"""Define what a user asks of a release, and what the release holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from alambique.config.schema import Recipe
from alambique.models.resolve import ModelRef
from alambique.release.gguf import GgufFile, Quant
from alambique.release.licences import Licence
from alambique.runs.folder import Summary
from alambique.runs.gates import Verdict
from alambique.runs.history import Ancestor

Format = Literal["adapter", "transformers", "gguf", "gguf-adapter", "onnx"]


@dataclass(frozen=True)
class ReleaseOptions:
    version: str
    formats: Sequence[Format] = ()
    quants: Sequence[Quant] = ()
    name: str | None = None
    repo: str | None = None
    licence: Path | None = None
    force: bool = False
    description: str = ""
    int8: bool = True  # Without it, a decision model's ONNX file is not rounded.


@dataclass(frozen=True)
class Check:
    """Records how one released format behaved in one runtime, compared with the model that it was made from."""

    subject: str  # This is the name of a format or of a file.
    runtime: str
    rows: int = 0
    same: int = 0  # This many of the rows got the same answer.
    problem: str | None = None


@dataclass(frozen=True)
class Contents:
    model: ModelRef
    base: Ancestor | None  # The weights derive from this model, if from any.
    name: str
    version: str
    repo: str | None
    description: str
    formats: Sequence[Format]
    quants: Sequence[Quant]
    licence: Licence
    recipe: Recipe | None
    summary: Summary
    scores: list[dict[str, Any]]
    gates: list[Verdict]
    extras: dict[str, dict[str, Any]]  # These are the files that `distill` adds, by name.
    int8: bool = True
    # The rest is known once the weights have been written.
    gguf_files: Sequence[GgufFile] = ()
    agreement: tuple[int, int] | None = None  # The ONNX file decides this many rows as torch does, of this many.
    checks: Sequence[Check] = ()
    has_modelfile: bool = False
    takes_schema: bool = True  # The grammar that llama.cpp makes of the schema leaves right answers right.

    @property
    def gguf_adapter_name(self) -> str:
        return f"{self.name}-LoRA.gguf"

    @property
    def adapter_only(self) -> bool:
        return set(self.formats) <= {"adapter", "gguf-adapter"}

    @property
    def problems(self) -> list[str]:
        return [f"{check.subject} in {check.runtime}: {check.problem}" for check in self.checks if check.problem]
