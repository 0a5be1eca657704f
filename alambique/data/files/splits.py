"""Tell training, validation and test files apart by their names, in a folder or on the Hub."""

import logging
import re
from typing import Literal

from alambique.data.files.header import plain_name
from alambique.errors import InputError
from alambique.formatting import first_few

Purpose = Literal["train", "validation", "test"]

KEYWORDS: dict[Purpose, tuple[str, ...]] = {
    "train": ("train", "training", "treino", "treinamento"),
    "validation": ("validation", "valid", "dev", "val", "validacao"),
    "test": ("test", "testing", "eval", "evaluation", "teste"),
}
SERVED_BY: dict[Purpose, tuple[Purpose | None, ...]] = {
    "train": ("train", None),
    "validation": ("validation", "test", None, "train"),
    "test": ("test", "validation", None, "train"),
}

log = logging.getLogger(__name__)


def purpose_of(name: str) -> Purpose | None:
    """Return what a split or a file is for, by the last keyword in its name, as in train_sft or data/test-0.csv."""
    words = reversed(re.findall("[a-z]+", plain_name(name)))
    return next((purpose for word in words for purpose, keywords in KEYWORDS.items() if word in keywords), None)


def _stem(path: str) -> str:
    return plain_name(path).rpartition("/")[2].removesuffix(".gz").rpartition(".")[0]


def _purposes(paths: list[str]) -> dict[str, Purpose | None]:
    """Return what each file of a folder is for.

    People's folders also hold `teste-de-fogo.txt` and `dev/notes.md`. So a keyword that is only a part of a file's
    name, or that names a folder, counts only if another file is marked for training.
    """
    loose = {path: purpose_of(_stem(path)) or purpose_of(path.rpartition("/")[0]) for path in paths}
    if "train" in loose.values():
        return loose
    alone = {path: len(re.findall("[a-z]+", _stem(path).replace("-of-", ""))) == 1 for path in paths}
    return {path: purpose_of(_stem(path)) if alone[path] else None for path in paths}


def local_split(place: str, paths: list[str], purpose: Purpose, is_glob: bool) -> list[str]:
    """Return those of a folder's files that serve `purpose`. A glob names its files, so it keeps them all."""
    purposes = _purposes(paths)
    held_out = [path for path in paths if purposes[path] in ("validation", "test")]
    if is_glob:
        if purpose == "train" and 0 < len(held_out) < len(paths):
            log.warning(
                "%s matches test or validation files (%s), which will be trained on.", place, first_few(held_out)
            )
        return paths
    if purpose == "train":
        chosen = [path for path in paths if purposes[path] in SERVED_BY[purpose]]
    else:
        chosen = next(filter(None, ([path for path in paths if purposes[path] == each] for each in SERVED_BY[purpose])))
    if not chosen:
        raise InputError(
            f"{place} holds only test or validation files ({first_few(paths)}). Name one to learn from it."
        )
    if others := sorted(set(paths).difference(chosen)):
        log.warning(
            "%s: left out %s, whose names mark another split. Name a file to read it.", place, first_few(others)
        )
    return chosen
