"""From TOML and overrides to a checked recipe, and back."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
from pydantic import ValidationError

from alambique.config.contest import PREFIX, Contest, ContestRecipe
from alambique.config.exams import Suite
from alambique.config.locations import anchored
from alambique.config.overrides import Overrides, apply, unknown_key
from alambique.config.schema import FORMAT, Recipe
from alambique.config.values import Section
from alambique.errors import InputError
from alambique.files import check_format

MAX_RECIPE_BYTES = 1 << 20

Checked = TypeVar("Checked", bound=Section)


def read_table(path: Path, root: Path | None = None, needs_format: bool = True) -> dict[str, Any]:
    """A recipe file's keys, with its paths made absolute: from `root`, or else from the file's own folder."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    if len(raw) > MAX_RECIPE_BYTES:
        raise InputError(f"{path}: larger than 1 MiB, the limit for a recipe.")
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    try:
        table = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
        if needs_format and "format" not in table:
            raise InputError(f"{path}: no format number. Start the recipe with the line `format = {FORMAT}`.")
        check_format(table.get("format", FORMAT), FORMAT, path)
        return anchored(table, root or path.parent)
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{path}: nested far deeper than any recipe is.") from error


def build_recipe(table: dict[str, Any], overrides: Overrides, origin: str) -> Recipe:
    """Check `table` with `overrides` on top. `origin` names the recipe in errors."""
    return _checked(Recipe, anchored(apply(table, overrides), Path()), origin)


def build_suite(table: dict[str, Any], origin: str) -> Suite:
    return _checked(Suite, table, origin)


def build_contest(table: dict[str, Any], overrides: Overrides) -> Contest:
    own = {key: value for key, value in overrides.items() if key.startswith(PREFIX)}
    return _checked(ContestRecipe, apply(table, own), "--set").contest


def _checked(schema: type[Checked], table: dict[str, Any], origin: str) -> Checked:
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        raise InputError(f"{origin}: {_describe(error, schema)}") from error


def _describe(error: ValidationError, schema: type[Section]) -> str:
    problem: Any = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "extra_forbidden":
        return unknown_key(key, schema)
    if problem["type"] == "missing":
        return f"{key} is missing. Add it."
    if problem["type"] == "value_error":
        return f"{key + ': ' if key else ''}{problem['ctx']['error']}."
    wanted = "should be a table" if problem["type"] == "model_type" else problem["msg"].partition(" ")[2]
    return f"{key} {wanted}, not {problem['input']!r:.80}."


def to_table(recipe: Recipe) -> dict[str, Any]:
    return recipe.model_dump(exclude_none=True)


def to_toml(table: dict[str, Any]) -> str:
    return tomli_w.dumps({key: value for key, value in table.items() if value != {}})
