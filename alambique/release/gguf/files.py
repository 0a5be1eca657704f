"""Write a release's GGUF files and its Modelfile, and describe them for its card."""

import logging
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, zip_longest
from pathlib import Path
from typing import cast

from alambique.data.rows.documents import Document
from alambique.data.rows.split import Split
from alambique.data.tokens.batches import Row
from alambique.data.tokens.windows import scoring_set
from alambique.files import PARTIAL
from alambique.formatting import human_size
from alambique.models.lineage import parent_of
from alambique.models.prompting import prompting_of
from alambique.models.resolve import ModelRef
from alambique.release.gguf.architecture import read_architecture
from alambique.release.gguf.export import write_model
from alambique.release.gguf.loss import Loss, Predictions, compare, predict, written_rows
from alambique.release.gguf.ollama import MODELFILE, modelfile, ollama_fault
from alambique.release.gguf.quants import (
    NEARLY_EXACT,
    Quant,
    describe_fallback,
    file_name,
    measure_importance,
    quantize_file,
    trained_quant,
)

MAX_CONTEXT = 512
IMPORTANCE_TOKENS, MEASURED_TOKENS = 16_384, 4096

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GgufFile:
    name: str
    quant: Quant
    size: int
    made: str  # This says how the weights were rounded.
    fallback: str | None  # This says which matrices are in a larger type, if any are.
    loss: Loss | None
    measured: str | None  # This says what the loss was measured against, and on which text.


@dataclass(frozen=True)
class _Reference:
    rows: list[Row]
    predictions: Predictions
    logit_scale: float
    description: str

    def loss_of(self, gguf: Path) -> Loss:
        return compare(self.predictions, predict(gguf, self.rows, self.logit_scale))


def write_gguf_files(
    model: ModelRef, source: Path, adapter: Path | None, out: Path, name: str, quants: Sequence[Quant]
) -> list[GgufFile]:
    """Write the transformers folder `source`, with `adapter` merged, into `out` once for each type.

    `model` supplies the run's recipe and validation rows. Losses are measured only if some type has under eight bits,
    so that the bytes of a plain release depend neither on llama.cpp nor on the processor.
    """
    trained, documents = trained_quant(model), _validation_documents(model)
    by_llama_cpp = [quant for quant in quants if quant not in (*NEARLY_EXACT, trained)]
    files: list[GgufFile] = []
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=out) as scratch:
        full, reference = Path(scratch) / "full.gguf", None
        if by_llama_cpp or (set(quants) - set(NEARLY_EXACT) and shutil.which("llama-server")):
            write_model(source, full, name=name, quant="f16", adapter=adapter)
            reference = _calibrate(model, source, full, documents, wants_importance=bool(by_llama_cpp))
        for quant in quants:
            path, made = out / file_name(name, quant), "trained for it" if quant == trained else "rounded"
            if quant in by_llama_cpp:
                log.info("Quantising to %s.", quant.upper())
                quantize_file(full, path, quant)
                made = "importance matrix"
            else:
                write_model(source, path, name=name, quant=quant, adapter=adapter, quiet=bool(reference or files))
            if fallback := describe_fallback(path, quant):
                log.info("%s", fallback)
            loss, measured = (reference.loss_of(path), reference.description) if reference else (None, None)
            files.append(GgufFile(path.name, quant, path.stat().st_size, made, fallback, loss, measured))
    is_task = prompting_of(model).form == "pair" or {document.kind for document in documents} == {"instruction"}
    if fault := ollama_fault(source):
        log.warning("The release has no Modelfile, because Ollama %s. It runs in llama.cpp.", fault)
    else:
        text = modelfile(source, files[0].name, _trained_context(model), greedy=is_task)
        (out / MODELFILE).write_bytes(text.encode())
    return files


def _calibrate(
    model: ModelRef, source: Path, full: Path, documents: list[Document], wants_importance: bool
) -> _Reference:
    """Write the importance matrix from some rows, and return the full model's predictions on others."""
    shape, vocabulary = read_architecture(source), model.vocabulary
    context = min(_trained_context(model) or MAX_CONTEXT, shape.context, MAX_CONTEXT)
    rows = scoring_set(documents, vocabulary, context, IMPORTANCE_TOKENS + MEASURED_TOKENS).rows
    text = "validation rows"
    if len(rows) < 2:
        rows, text = written_rows(full, vocabulary.document_start, context), "text that the model wrote"
    measured = _first_tokens(rows[: len(rows) // 2], MEASURED_TOKENS)
    if wants_importance:
        log.info("Measuring the importance matrix on %s.", text)
        measure_importance(full, _first_tokens(rows[len(measured) :], IMPORTANCE_TOKENS), vocabulary, context)
    against = "F16 of the same weights, which training had already rounded" if trained_quant(model) else "F16"
    if model.run and model.run.recipe().repairs_rounding and (base := parent_of(model)):
        full, against = full.with_name("base.gguf"), "the unquantised base in F16"
        write_model(base.fetch(), full, name="base", quant="f16", quiet=True)
    scale = cast(float, shape.metadata.get("logit_scale", 1.0))
    return _Reference(measured, predict(full, measured, scale), scale, f"against {against}, on {text}")


def _trained_context(model: ModelRef) -> int | None:
    return model.run.recipe().data.context if model.run else None


def _validation_documents(model: ModelRef) -> list[Document]:
    """Return the run's validation documents, from each source in turn. The run keeps them, unlike its training data."""
    if not (model.run and (path := model.run.inputs / "valid.json").is_file()):
        return []
    return [document for document in chain(*zip_longest(*Split.load(path).valid.values())) if document]


def _first_tokens(rows: list[Row], most: int) -> list[Row]:
    return rows[: sum(total <= most for total in accumulate(len(inputs) for inputs, _ in rows))]


def card_section(files: Sequence[GgufFile], name: str, has_modelfile: bool) -> list[str]:
    """Return the card's Markdown lines on the files. `name` holds only letters, digits, '.', '_' and '-'."""
    loss = files[0].loss
    rows = [["file", "size", "weights", *(["KL divergence", "same top token"] if loss else [])]]
    rows.append(["---"] * len(rows[0]))
    for file in files:
        figures = [f"{file.loss.kl:.4f}", f"{file.loss.same_top:.1%}"] if file.loss else []
        rows.append([f"`{file.name}`", human_size(file.size), file.made, *figures])
    notes = [file.fallback for file in files if file.fallback]
    if loss:
        notes.insert(0, f"llama.cpp measured both figures {files[0].measured} ({loss.tokens:,} tokens). KL is in nats.")
    commands = [f"ollama create {name.lower()} -f {MODELFILE}", f"ollama run {name.lower()}"]
    table = [f"| {' | '.join(row)} |" for row in rows]
    paragraphs = [line for note in notes for line in ("", note)]
    if not has_modelfile:
        return [
            *table,
            *paragraphs,
            "",
            "There is no Modelfile, because Ollama would misread this model.",
        ]
    return [*table, *paragraphs, "", f"In Ollama, with `{files[0].name}`:", "", "```sh", *commands, "```"]
