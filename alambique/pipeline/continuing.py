"""Turn a finished run into the recipe of a new one, which goes on from its weights with its settings."""

import logging
import math
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from alambique.config.loading import to_table
from alambique.config.overrides import Overrides
from alambique.config.schema import OWN_BASE, Lora, Recipe
from alambique.errors import InputError
from alambique.files import fingerprint, read_json, write_json
from alambique.formatting import counted
from alambique.models.lineage import parent_of
from alambique.models.resolve import ModelRef, resolve
from alambique.runs.folder import RunFolder, Summary

# A run from random weights ended with its rates cooled to zero, and their peak would undo much of what it learned.
RATE_SHARE = 0.06
NEARLY_A_PASS = 0.95  # The size of a large corpus is an estimate.
VALIDATION_KEYS = "valid-keys.json"  # This is in a run's inputs.

log = logging.getLogger(__name__)


def continued_table(run: RunFolder, overrides: Overrides) -> dict[str, Any]:
    """Return the keys of a recipe that continues `run`, before the overrides."""
    if "model.base" in overrides:
        raise InputError(f"{run.path} is a run, and training goes on from its own weights. Leave out --base.")
    model, recipe = resolve(str(run.path)), run.recipe()
    table: dict[str, Any] = to_table(recipe)
    # New rows may have new fields, so a field student is trained again from its encoder.
    table |= {"model": table.get("model", {})} if recipe.fields else {"model": {"base": model.spec}, "tokenizer": {}}
    if not (recipe.model.base or recipe.fields):
        table["optimizer"] |= {key: RATE_SHARE * table["optimizer"][key] for key in ("muon_lr", "adamw_lr")}
    if "data.sources" in overrides:  # These described the earlier corpus, and would go on the card.
        table["data"] = {key: value for key, value in table["data"].items() if key not in ("name", "version")}
    table["data"]["one_answer"] = True  # Rows that were added since may correct the old ones.
    for gate in table.get("gates", ()):
        if gate.get("against") == OWN_BASE:  # A limit was set against the first base, not against the run.
            gate["against"] = recipe.model.base
            with suppress(InputError):  # Reading the gate reports this, unless an override replaces it.
                gate["against"] = (parent_of(model) or model).spec
    return table


def warn_of_dropped_data(run: RunFolder, recipe: Recipe) -> None:
    """Warn if the new run trains on none of the paths of the earlier one, since it may then forget them."""
    before, now = _paths(run.recipe()), _paths(recipe)
    if not any(Path(old).is_relative_to(new) for old in before for new in now):
        log.warning(
            "--data replaces what %s was trained on, and a model that sees only new rows may forget the rest. "
            "Unless the old rows are in there too, add --data %s.",
            run.path.name,
            shlex.quote(before[0]),
        )


def save_validation_keys(rows: Sequence[object], folder: Path) -> None:
    write_json(folder / VALIDATION_KEYS, {"keys": sorted(_keys(rows))})


def warn_of_held_out_rows(run: RunFolder, rows: Sequence[object], recipe: Recipe) -> None:
    """Warn if rows that `run` did not validate on were split off, since the user may have added them to be learned."""
    if recipe.data.valid or all(source.valid for source in recipe.data.sources):
        return
    before = read_json(file)["keys"] if (file := run.inputs / VALIDATION_KEYS).is_file() else None
    if fresh := _keys(rows) - set(before or ()):
        log.warning(
            "%s held out for validation%s. Any of them that you added or corrected is not trained on. "
            "To train on every row, give --valid.",
            counted(len(fresh), "row") + (" is" if len(fresh) == 1 else " are"),
            "" if before is None else f" that {run.path.name} did not hold out",
        )


def _keys(rows: Sequence[object]) -> set[str]:
    return {fingerprint(row)[:12] for row in rows}


def warn_of_unseen_rows(summary: Summary, recipe: Recipe) -> None:
    """Warn if a continued run ended before one pass over its data, since it may have missed the added rows."""
    sources = summary["sources"].values()
    if recipe.decision:
        seen, size = summary["steps"] * recipe.train.batch, sum(each.get("decisions", 0) for each in sources)
    else:
        seen, size = summary["tokens"], sum(each.get("corpus_tokens", 0) for each in sources)
    if seen < NEARLY_A_PASS * size:
        log.warning(
            "This run saw %.0f%% of its data, so it may have missed rows that you added. One pass takes about %s.",
            100 * seen / size,
            counted(math.ceil(summary["steps"] * size / max(seen, 1)), "step"),
        )


def _paths(recipe: Recipe) -> list[str]:
    return [path for source in recipe.data.sources for path in source.path]


def check_adapter_goes_on(adapter: ModelRef, settings: Lora | None) -> None:
    """Refuse an adapter as model.base, unless the recipe trains that same adapter further."""
    advice = "Merge it with `release --format transformers` first."
    if not (adapter.run and settings and (trained := adapter.run.recipe().lora)):
        raise InputError(f"model.base: {adapter.name} is an adapter. {advice}")
    for key in ("rank", "alpha", "targets"):
        if (was := getattr(trained, key)) != getattr(settings, key):
            raise InputError(
                f"model.base: {adapter.name} is an adapter with lora.{key} = {was}, which training it further cannot "
                f"change. {advice}"
            )
