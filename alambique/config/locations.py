"""The keys of a recipe that say where something is, rather than what the run does."""

import copy
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from alambique.config.schema import OWN_BASE

HUB_NAME = re.compile(r"(?P<name>[A-Za-z0-9][\w.-]*/\w[\w.-]*)(@(?P<revision>[^\s@]+))?", re.ASCII)
HUB_DATA = "hf://"
MODEL_KEYS = (("model", "base"), ("tokenizer", "source"), ("distill", "teacher"))

Rewrite = Callable[[str], str]


def names_hub_model(spec: str, root: Path = Path()) -> bool:
    """An existing path wins, and so does a missing one inside an existing folder: that is a mistyped path."""
    return bool(HUB_NAME.fullmatch(spec)) and not os.path.exists(root / spec.partition("/")[0])


def rewrite(table: dict[str, Any], data: Rewrite, model: Rewrite) -> dict[str, Any]:
    """A copy of a recipe's table with `data` applied to every data path and `model` to every MODEL."""
    table = copy.deepcopy(table)

    def change(section: Any, key: str, function: Rewrite) -> None:
        # The table may not have been checked yet: what has the wrong type is left for the schema to name.
        value = section.get(key) if isinstance(section, dict) else None
        if value and isinstance(value, str):
            section[key] = function(value)
        elif isinstance(value, list):
            section[key] = [function(item) if item and isinstance(item, str) else item for item in value]

    for section, key in MODEL_KEYS:
        change(table.get(section), key, model)
    change(table.get("data"), "valid", data)
    sources = table["data"].get("sources") if isinstance(table.get("data"), dict) else None
    for source in sources if isinstance(sources, list) else []:
        change(source, "path", data)
        change(source, "valid", data)
    change(table.get("data"), "watch", data)
    for key in ("gates", "tasks"):  # of a recipe, of a suite
        for task in table[key] if isinstance(table.get(key), list) else []:
            change(task, "data", data)
            change(task, "against", lambda spec: spec if spec == OWN_BASE else model(spec))
    return table


def anchored(table: dict[str, Any], root: Path) -> dict[str, Any]:
    """Make local paths absolute, reading relative ones from `root`."""

    def absolute(spec: str) -> str:
        return os.path.abspath(root / os.path.expanduser(spec))

    return rewrite(
        table,
        data=lambda spec: spec if spec.startswith(HUB_DATA) else absolute(spec),
        model=lambda spec: spec if names_hub_model(spec, root) else absolute(spec),
    )


def public_name(spec: str) -> str:
    """A location as a release may show it: Hub names whole, local paths by their last name only."""
    if not os.path.isabs(spec):
        return spec
    path = Path(spec)
    return path.parent.name if path.name == "model" else path.name
