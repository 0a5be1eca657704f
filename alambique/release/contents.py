"""What a release will hold, decided and checked before anything is written or torch is imported."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from alambique.config.locations import public_name
from alambique.config.schema import Recipe
from alambique.decide.bases import stored_head
from alambique.decide.loading import need_onnx
from alambique.errors import AlambiqueError, InputError
from alambique.models.resolve import ModelRef, resolve
from alambique.release.gguf import check_exportable
from alambique.release.licences import Licence, choose_licence
from alambique.release.versions import check_version
from alambique.runs.folder import Summary
from alambique.runs.gates import Verdict, edits, failures_of, objections, read_gates

Format = Literal["adapter", "transformers", "gguf", "gguf-adapter", "onnx"]
Quant = Literal["q8_0", "f16"]
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,95}")
MAX_ANCESTORS = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Wishes:
    version: str
    formats: Sequence[Format] = ()
    quant: Quant = "q8_0"
    name: str | None = None
    repo: str | None = None
    licence: Path | None = None
    force: bool = False


@dataclass(frozen=True)
class Contents:
    model: ModelRef
    base: ModelRef | None  # what the weights derive from, if anything
    name: str
    version: str
    repo: str | None
    formats: Sequence[Format]
    quant: Quant
    licence: Licence
    recipe: Recipe | None
    summary: Summary
    scores: list[dict[str, Any]]
    gates: list[Verdict]
    agreement: tuple[int, int] | None = None  # once ONNX is written: rows decided as in torch, of how many

    @property
    def gguf_name(self) -> str:
        return f"{self.name}-{self.quant.upper()}.gguf"

    @property
    def gguf_adapter_name(self) -> str:
        return f"{self.name}-LoRA.gguf"

    @property
    def adapter_only(self) -> bool:
        return set(self.formats) <= {"adapter", "gguf-adapter"}


def decide_contents(model: ModelRef, wishes: Wishes) -> Contents:
    recipe, summary = (model.run.recipe(), model.run.summary()) if model.run else (None, {})
    version = _check_labels(wishes, recipe)
    gates = read_gates(model.folder, model.run) or inherited_failures(model)
    if recipe and (edited := edits(recipe, summary)):
        if not wishes.force:
            raise AlambiqueError(f"gates are fixed when a run starts, but in its recipe.toml {edited[0]}. Undo that.")
        recipe = recipe.model_copy(update={"gates": None})  # the card and gates.json have the true ones
    if (failed := objections(gates)) and not wishes.force:
        raise AlambiqueError(f"{'; '.join(failed)}. --force releases it all the same, and its card will say so.")
    formats = _formats(model.check_model(), wishes.formats)
    if {"gguf", "gguf-adapter"} & set(formats):
        check_exportable(model.base.folder)
    base = _parent(model)
    licence = choose_licence(licensed_folder(model), wishes.licence)
    if recipe and wishes.licence is None:
        _warn_of_borrowed_terms(recipe, licence)
    if model.is_adapter and summary.get("beat_base") is False and not wishes.force:
        raise AlambiqueError(
            f"this adapter never beat its base (validation loss {summary['valid_loss']:.4f} against "
            f"{summary['base_valid_loss']:.4f}). Train it better, or release it all the same with --force."
        )
    name = wishes.name or _plain_name((wishes.repo or model.name).rpartition("/")[2])
    scores = model.run.scores() if model.run else []
    return Contents(
        model, base, name, version, wishes.repo, formats, wishes.quant, licence, recipe, summary, scores, gates
    )


def check_recipe(recipe: Recipe, wishes: Wishes) -> dict[str, Any]:
    """What can be known of a release before its model is trained, so that a workflow fails in its first minute."""
    version = _check_labels(wishes, recipe)
    base = resolve(recipe.model.base) if recipe.model.base else None
    return {"version": version, "license": choose_licence(licensed_folder(base) if base else None, wishes.licence).id}


def _check_labels(wishes: Wishes, recipe: Recipe | None) -> str:
    if wishes.name is not None and not NAME.fullmatch(wishes.name):
        raise InputError(f"--name {wishes.name!r} goes into file names. Use up to 96 letters, digits, '.', '_' or '-'.")
    if wishes.repo is not None:
        from alambique.release.publish import check_repo_name

        check_repo_name(wishes.repo)
    return check_version(wishes.version, recipe.release.lowest_version if recipe else None)


def _warn_of_borrowed_terms(recipe: Recipe, licence: Licence) -> None:
    """The weights are new, but the tokenizer is copied, and some licences bind what a model has taught."""
    for spec in filter(None, (recipe.distill and recipe.distill.teacher, recipe.tokenizer.source)):
        try:
            lender = resolve(str(spec))
            if not (lender.is_adapter or (lender.folder / "config.json").exists()):
                continue  # a tokenizer alone, as `alambique tokenizer` writes
            terms = choose_licence(licensed_folder(lender), None).id
        except InputError:
            terms = "unknown here"
        if terms != licence.id:
            log.warning(
                "This release is under %s, but it takes from %s, whose licence is %s. "
                "Check that its terms allow that, or give --license.",
                licence.id,
                public_name(str(spec)),
                terms,
            )


def _plain_name(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9._-]+", "-", letters).strip("._-")[:96] or "model"


def _formats(model: ModelRef, wanted: Sequence[Format]) -> list[Format]:
    if model.decides or "onnx" in wanted:
        return _decision_formats(model, list(dict.fromkeys(wanted)) or ["transformers", "onnx"])
    if not wanted:
        return ["adapter"] if model.is_adapter else ["transformers", "gguf"]
    if not model.is_adapter and (needs_one := {"adapter", "gguf-adapter"} & set(wanted)):
        raise InputError(f"--format {min(needs_one)}: {model.name} is a whole model. Choose transformers or gguf.")
    if {"adapter", "transformers"} <= set(wanted):
        raise InputError(
            "in one folder, transformers would apply the adapter to the merged model again. Release twice."
        )
    return list(dict.fromkeys(wanted))


def _decision_formats(model: ModelRef, wanted: list[Format]) -> list[Format]:
    stored_head(model)
    if others := set(wanted) - {"transformers", "onnx"}:
        raise InputError(f"--format {min(others)}: {model.name} is a decision model. Choose onnx or transformers.")
    if model.only_onnx:
        raise InputError(f"{model.name} holds only ONNX, which cannot be converted again. Release its run.")
    if "onnx" in wanted:
        need_onnx("onnx", "onnxruntime", "onnxscript")
    return wanted


def _parent(model: ModelRef) -> ModelRef | None:
    if model.is_adapter:
        return model.base
    if model.run is None:
        return model if model.hub_name else None
    spec = model.run.recipe().model.base
    try:
        parent = resolve(spec) if spec else None
    except InputError as error:
        raise InputError(f"the base of {model.name} is needed for its licence: {error}") from error
    if parent and parent.revision != model.run.summary()["fingerprints"]["base"]:
        raise InputError(
            f"{spec} is no longer the base that this run started from, so its licence is unknown. Restore it."
        )
    return parent


def inherited_failures(model: ModelRef) -> list[Verdict]:
    """The failed gates of the nearest ancestor that had any. Tuning clears them only if it states gates of its own."""
    for _ in range(MAX_ANCESTORS):
        if (parent := _parent(model)) is None or parent is model:
            break
        if gates := read_gates(parent.folder, parent.run):
            return failures_of(gates, parent.name)
        model = parent
    return []


def licensed_folder(model: ModelRef) -> Path | None:
    """The nearest ancestor that someone has released; None if the line starts with a run from random weights."""
    for _ in range(MAX_ANCESTORS):
        if model.run is None and not model.is_adapter:
            return model.folder
        if (parent := _parent(model)) is None:
            return None
        model = parent
    raise InputError(f"{model.name}: more than {MAX_ANCESTORS} models in a line, each the base of the next.")
