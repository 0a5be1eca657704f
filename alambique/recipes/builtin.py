"""The recipes that ship with Alambique: TOML files whose first comment says what each is for."""

import difflib
from pathlib import Path

from alambique.errors import InputError

FOLDER = Path(__file__).with_name("toml")
CONTEST_FILE = Path(__file__).with_name("contest.toml")


def descriptions() -> dict[str, str]:
    files = sorted(FOLDER.glob("*.toml"), key=lambda file: file.stem)
    return {file.stem: file.read_text("utf-8").partition("\n")[0].removeprefix("# ") for file in files}


def builtin_file(name: str) -> Path:
    if name not in (known := descriptions()):
        nearest = difflib.get_close_matches(name, known, 1)
        hint = f"Did you mean {nearest[0]}?" if nearest else "`alambique recipes` lists them."
        raise InputError(f"{name}: no such built-in recipe. {hint}")
    return FOLDER / f"{name}.toml"


def recipe_file(spec: str) -> Path:
    """RECIPE is a .toml file or a built-in name."""
    return Path(spec).expanduser() if spec.lower().endswith(".toml") or "/" in spec else builtin_file(spec)
