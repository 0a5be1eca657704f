"""Find a model's ancestors, licence and gates: in its own history, or by a walk over the folders of an older model."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from yaml import YAMLError

from alambique.config.locations import HUB_NAME
from alambique.errors import InputError
from alambique.models.resolve import LOCAL_PIN, ModelRef, find_moved, resolve
from alambique.runs.gates import Verdict, failures_of, read_gates
from alambique.runs.history import Ancestor, History, read_history

MAX_ANCESTORS = 100
TRAINED = "It was trained further."


def parent_of(model: ModelRef) -> ModelRef | None:
    """Find the folder of the model whose weights this one started from. None means random or unknown weights."""
    if model.run is None:
        return model.base if model.is_adapter else None
    if not (spec := model.run.recipe().model.base):
        return None
    revision = model.run.summary()["fingerprints"]["base"]
    if model.is_adapter and model.base.revision == revision:
        return model.base
    try:
        if HUB_NAME.fullmatch(spec) and not revision.startswith(LOCAL_PIN):
            return resolve(f"{spec.partition('@')[0]}@{revision}")
        return find_moved(spec, revision, model)
    except InputError as error:
        raise InputError(f"the base of {model.name} is needed: {error}") from error


def lineage(model: ModelRef) -> Iterator[ModelRef]:
    """Yield the model, then its parent, and so on. A parent is looked for only when it is asked for."""
    current: ModelRef | None = model
    for _ in range(MAX_ANCESTORS):
        if current is None:
            return
        yield current
        current = parent_of(current)
    raise InputError(f"{model.name}: more than {MAX_ANCESTORS} models in a line, each the base of the next.")


def _up_to_a_history(model: ModelRef) -> Iterator[tuple[ModelRef, History | None]]:
    """Walk the lineage as far as the first model that has a history, since that one answers for all before it."""
    for each in lineage(model):
        history = read_history(each.folder)
        yield each, history
        if history:
            return


def as_ancestor(model: ModelRef, change: str = TRAINED) -> Ancestor:
    note = model.config.get("adapted_vocabulary")
    return Ancestor(model.name, model.revision, model.hub_name, note if isinstance(note, dict) else None, change)


def ancestors(model: ModelRef) -> list[Ancestor]:
    """Return the models that this one's weights derive from, its parent first."""
    walked = list(_up_to_a_history(model))
    history = walked[-1][1]
    return [*(as_ancestor(each) for each, _ in walked[1:]), *(history.ancestors if history else ())]


def origin_of(model: ModelRef) -> Ancestor | None:
    """Return the model that a release of this one credits: an adapter's base, a Hub model itself, or its parent."""
    if model.is_adapter:
        return as_ancestor(model.base)
    if model.hub_name:
        return as_ancestor(model, "Its files were converted.")
    return next(iter(ancestors(model)), None)


def inherited_failures(model: ModelRef) -> list[Verdict]:
    """Return the failed gates of the nearest ancestor that had any. Only gates of a model's own can clear them."""
    for ancestor, _ in _up_to_a_history(model):
        if ancestor is not model and (gates := read_gates(ancestor.folder, ancestor.run)):
            return failures_of(gates, ancestor.name)
    return []


def gates_of(model: ModelRef) -> list[Verdict]:
    """Return the model's own gates, or else the failed ones that it inherits."""
    return read_gates(model.folder, model.run) or inherited_failures(model)


def card_metadata(folder: Path) -> dict[str, Any]:
    """Return what the folder's README.md declares, which is nothing if it has no such file or YAML block."""
    from huggingface_hub import metadata_load

    card = folder / "README.md"
    try:
        return (metadata_load(card) if card.is_file() else None) or {}
    except (ValueError, YAMLError, RecursionError) as error:
        raise InputError(
            f"{card}: it is not UTF-8, or its block between --- lines is not valid YAML. Fix it."
        ) from error


def licensed_folder(model: ModelRef) -> Path | None:
    """Return the folder that holds the terms which bind the model, or None if its line starts from random weights."""
    for each, history in _up_to_a_history(model):
        if history:
            return each.folder if history.licensed else None
        if each.run is None and not each.is_adapter:
            return each.folder
    return None


def stated_licence(model: ModelRef) -> str | None:
    """Return the `release.license` of the model's recipe, or else of its nearest ancestor's."""
    for each, history in _up_to_a_history(model):
        if history:
            return history.license
        if each.run and (stated := each.run.recipe().release.license):
            return stated
    return None


def history_of(model: ModelRef) -> History:
    """Return the model's history, which for an older model is put together from its ancestors' folders."""
    own = read_history(model.folder)
    forms = own.forms if own else model.run.summary().get("forms", []) if model.run else []
    return History(ancestors(model), licensed_folder(model) is not None, stated_licence(model), gates_of(model), forms)


def write_release_history(model: ModelRef, folder: Path) -> None:
    """Give a release of `model` its history. From there on, the release's own LICENSE binds it."""
    replace(history_of(model), licensed=True, license=None).write(folder)
