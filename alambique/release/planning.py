"""Decide and check what a release will hold, before anything is written or torch is imported."""

import logging
import re
import unicodedata
from typing import Any

from alambique.config.locations import public_name
from alambique.config.schema import Recipe
from alambique.data.files.data_file import is_unicode
from alambique.errors import AlambiqueError, InputError
from alambique.models.lineage import gates_of, licensed_folder, origin_of, stated_licence
from alambique.models.resolve import ModelRef, resolve
from alambique.release.contents import Contents, ReleaseOptions
from alambique.release.extras import read_extras
from alambique.release.gguf import choose_quants
from alambique.release.kinds import kind_of
from alambique.release.licences import Licence, choose_licence
from alambique.release.versions import check_version
from alambique.runs.gates import edits, objections

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,95}")
MAX_DESCRIPTION = 20_000

log = logging.getLogger(__name__)


def decide_contents(model: ModelRef, options: ReleaseOptions) -> Contents:
    model.verify()
    recipe, summary = (model.run.recipe(), model.run.summary()) if model.run else (None, {})
    version = _check_labels(options, recipe)
    gates = gates_of(model)
    if recipe and (edited := edits(recipe, summary)):
        if not options.force:
            raise AlambiqueError(f"gates are fixed when a run starts, but in its recipe.toml {edited[0]}. Undo that.")
        recipe = recipe.model_copy(update={"gates": None})  # The card and gates.json have the true ones.
    if (failed := objections(gates)) and not options.force:
        raise AlambiqueError(f"{'; '.join(failed)}. --force releases it all the same, and its card will say so.")
    formats = kind_of(model.check_model()).choose_formats(model, list(dict.fromkeys(options.formats)))
    if options.quants and "gguf" not in formats:
        raise InputError(
            f"--quant {options.quants[0]} is a type of GGUF, and this release has none. "
            + (
                "A field student has none either: give `distill` --format gguf."
                if model.reads_fields
                else "Add --format gguf."
            )
        )
    quants = choose_quants(model, options.quants) if "gguf" in formats else []
    licence = choose_licence(licensed_folder(model), options.licence, stated_licence(model))
    if recipe and options.licence is None:
        _warn_of_borrowed_terms(recipe, licence)
    if model.is_adapter and summary.get("beat_base") is False and not options.force:
        start = f"{summary['continues']}, which it goes on from" if "continues" in summary else "its base"
        raise AlambiqueError(
            f"this adapter never beat {start} (validation loss {summary['valid_loss']:.4f} against "
            f"{summary['base_valid_loss']:.4f}). Train it better, or release it all the same with --force."
        )
    return Contents(
        model=model,
        base=origin_of(model),
        name=options.name or _plain_name((options.repo or model.name).rpartition("/")[2]),
        version=version,
        repo=options.repo,
        description=options.description,
        formats=formats,
        quants=quants,
        licence=licence,
        recipe=recipe,
        summary=summary,
        scores=model.run.scores() if model.run else [],
        gates=gates,
        extras=read_extras(model),
        int8=options.int8,
    )


def check_recipe(recipe: Recipe, options: ReleaseOptions) -> dict[str, Any]:
    """Check what can be known of a release before its model is trained, so that a workflow fails at once."""
    version = _check_labels(options, recipe)
    base = resolve(recipe.model.base) if recipe.model.base else None
    stated = recipe.release.license or (stated_licence(base) if base else None)
    licence = choose_licence(licensed_folder(base) if base else None, options.licence, stated)
    return {"version": version, "license": licence.id}


def _check_labels(options: ReleaseOptions, recipe: Recipe | None) -> str:
    if options.name is not None and not NAME.fullmatch(options.name):
        raise InputError(
            f"--name {options.name!r} goes into file names. Use up to 96 letters, digits, '.', '_' or '-'."
        )
    if len(options.description) > MAX_DESCRIPTION or not is_unicode(options.description):
        raise InputError(f"--description must be valid UTF-8, of at most {MAX_DESCRIPTION:,} characters.")
    if options.repo is not None:
        from alambique.release.publish import check_repo_name

        check_repo_name(options.repo)
    return check_version(options.version, recipe.release.lowest_version if recipe else None)


def _warn_of_borrowed_terms(recipe: Recipe, licence: Licence) -> None:
    """Warn if the teacher or the tokenizer has another licence, since some bind what a model has taught."""
    for spec in filter(None, (recipe.distill and recipe.distill.teacher, recipe.tokenizer.source)):
        try:
            lender = resolve(str(spec))
            if not (lender.is_adapter or (lender.folder / "config.json").exists()):
                continue  # This is a tokenizer alone, as `alambique tokenizer` writes.
            terms = choose_licence(licensed_folder(lender), None, stated_licence(lender)).id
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
