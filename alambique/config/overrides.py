"""What the user gave on the command line, as recipe keys. Each flag of `train` is shorthand for one."""

import copy
import difflib
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel

from alambique.config.contest import PREFIX, ContestRecipe
from alambique.config.schema import SHAPE_KEYS, Recipe
from alambique.config.values import Role, joined_columns
from alambique.errors import InputError

Overrides = dict[str, Any]  # dotted key to value, applied in order

FLAG_KEYS = {
    "valid": "data.valid",
    "tokenizer": "tokenizer.source",
    "teacher": "distill.teacher",
    "base": "model.base",
    "steps": "budget.steps",
    "tokens": "budget.tokens",
    "minutes": "budget.minutes",
    "seed": "train.seed",
    "columns": "data.columns",
    "device": "train.device",
}


def _types(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _types(argument)


def _keys(section: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    found = {}
    for name, field in section.model_fields.items():
        found[prefix + name] = field.annotation
        for inner in _types(field.annotation):
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                found |= _keys(inner, f"{prefix}{name}.")
    return found


def unknown_key(key: str, schema: type[BaseModel] = Recipe) -> str:
    known, leaf = [name for name in _keys(schema) if ("." in name) == ("." in key)], key.rpartition(".")[2]
    if leaf in ("lr", "learning_rate"):
        return f"unknown key {key}. Did you mean optimizer.muon_lr or optimizer.adamw_lr?"
    nearest = [name for name in _keys(schema) if name.endswith(f".{leaf}")] or difflib.get_close_matches(
        key, known, 1, 0.5
    )
    page = "recipes" if schema is Recipe else "distillation" if schema is ContestRecipe else "evaluation"
    return f"unknown key {key}. " + (f"Did you mean {nearest[0]}?" if nearest else f"docs/{page}.md lists the keys.")


def parse_setting(setting: str) -> tuple[str, Any]:
    """Read `section.key=value`. A source or a gate is addressed by its name: `data.sources.news.weight=2`."""
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not (key and equals):
        raise InputError(f"--set {setting}: expected section.key=value, such as train.batch=4.")
    parts = key.split(".")
    if len(parts) == 4 and parts[:2] == ["data", "sources"]:
        del parts[2]
    elif len(parts) == 3 and parts[0] == "gates":
        del parts[1]
    annotation = (_keys(Recipe) | _keys(ContestRecipe)).get(".".join(parts))
    if annotation is None:
        schema = ContestRecipe if key.startswith(PREFIX) else Recipe
        raise InputError(f"--set: {unknown_key('.'.join(parts), schema)}")
    if key in ("lora.targets", "train.trackers") and not text.startswith("["):
        return key, [name.strip() for name in text.split(",")]
    if str in _types(annotation) and not text.startswith(("[", '"', "'")):
        return key, text  # data.version=1.10 is text
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        try:
            return key, float(text)  # .5, which TOML does not take
        except ValueError:
            return key, text


def from_flags(flags: Mapping[str, Any], data: Sequence[str] = ()) -> Overrides:
    """Turn the flags of `train` into recipe keys. None means not given, and budget flags replace the whole budget."""
    given = {FLAG_KEYS[flag]: value for flag, value in flags.items() if value is not None}
    budget = {key.removeprefix("budget."): given.pop(key) for key in list(given) if key.startswith("budget.")}
    if budget:
        given["budget"] = budget
    if data:
        given["data.sources"] = [{"name": "corpus", "path": list(data)}]
    return given


def _section(table: Any, key: str) -> dict[str, Any]:
    return table[key] if isinstance(table, dict) and isinstance(table.get(key), dict) else {}


def apply(table: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    table = copy.deepcopy(table)
    if "model.base" in overrides and isinstance(table.get("model"), dict) and "base" not in table["model"]:
        # A shape goes with its learning rates, which would wreck trained weights.
        for section, keys in (("model", SHAPE_KEYS), ("optimizer", ("muon_lr", "adamw_lr"))):
            if isinstance(table.get(section), dict):
                table[section] = {key: value for key, value in table[section].items() if key not in keys}
    if "data.sources" in overrides and isinstance(stages := _section(table, "data").get("stages"), list):
        # --data replaces the mixture, and stages that weigh other sources go with it.
        table["data"]["stages"] = [stage for stage in stages if set(_section(stage, "weights")) <= {"corpus"}]
    for key, value in overrides.items():
        *sections, leaf = key.split(".")
        place: Any = table
        for section in sections:
            if isinstance(place, list):
                place = next((s for s in place if isinstance(s, dict) and s.get("name", "corpus") == section), None)
            elif isinstance(place, dict):
                place = place.setdefault(section, [] if section in ("sources", "gates") else {})
        if not isinstance(place, dict):
            raise InputError(f"--set {key}: the recipe has no table {'.'.join(sections)} to hold it.")
        place[leaf] = copy.deepcopy(value)
    return table


def parse_columns(pairs: Sequence[str]) -> dict[str, str]:
    """Read the `ROLE=NAME` pairs of --column. A role that is given several columns has them joined."""
    columns: dict[str, list[str]] = {}
    for pair in pairs:
        role, _, name = (part.strip() for part in pair.partition("="))
        if role.lower() not in get_args(Role) or not name:
            raise InputError(
                f"--column {pair:.80}: expected ROLE=NAME, where ROLE is one of {', '.join(get_args(Role))}."
            )
        columns.setdefault(role.lower(), []).append(name)
    return {role: joined_columns(names) for role, names in columns.items()}
