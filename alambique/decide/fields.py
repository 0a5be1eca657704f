"""Turn one row of a user's file into a decision. A ValueError says what is wrong with the row, and how to fix it."""

import json
import math
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from alambique.data.files.data_file import is_unicode
from alambique.data.rows.cells import is_blank, listed, structure
from alambique.data.rows.columns import decision_columns
from alambique.data.rows.labels import label_parts, same_label, several_labels
from alambique.decide.portable import state_text
from alambique.formatting import first_few

MAX_OPTIONS = 10_000

Shares = dict[str, float]  # The options' shares sum to 1, or there are none.


@dataclass(frozen=True, slots=True)
class Row:
    state: str
    question: str
    options: tuple[str, ...]
    answer: Shares  # This is a label, or a panel's votes.
    stored: Shares  # These are a teacher's probabilities.
    place: str = ""
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # These are the file's cells.
    precedence: int = field(default=0, compare=False, repr=False)  # This follows from the answer's origin.

    @property
    def wanted(self) -> Shares:
        return self.answer or self.stored

    @property
    def right(self) -> list[str]:
        """Return the right options, which are several where the votes are tied."""
        most = max(self.wanted.values())
        return [option for option, share in self.wanted.items() if share == most]


def to_row(raw: Mapping[str, Any], place: str, columns: Mapping[str, str] | None = None) -> Row:
    """Return the decision in a row. `columns` maps each role to its column, and is by default found by name."""
    names = columns or decision_columns(raw)
    cells = {role: raw[name] for role, name in names.items() if not is_blank(raw[name])}
    state = "\n\n".join(_state(cells[role]) for role in ("context", "text") if role in cells)
    state = unicodedata.normalize("NFC", state)
    question = _text(cells.get("question", ""), "the question")
    if not (state or question):
        raise ValueError("no text to decide about. Add a state or a question, or remove the row.")
    given = _listed(cells["options"]) if "options" in cells else []
    options = check_options([_text(option, "an option") for option in given]) if "options" in cells else ()
    label = cells.get("label", cells.get("fallback"))
    label = label if label in options else structure(label)
    if isinstance(label, list) and not (len(label) == len(options) and all(map(_is_number, label))):
        if len(label) > 1:
            raise several_labels(label)
        label = label[0] if label else None
    if isinstance(label, list | dict):
        cells, label = {"votes": label} | cells, None
    votes, stored = (
        _shares(cells[role], options, names.get(role, "label")) if role in cells else {}
        for role in ("votes", "probabilities")
    )
    answer = votes or ({} if label is None else {_label(label, given, options): 1.0})
    if not all(map(is_unicode, (state, question, *options, *answer, *stored))):
        raise ValueError("holds half of a character (a lone surrogate). Fix or remove the row.")
    answer, stored = ({option: share for option, share in each.items() if share} for each in (answer, stored))
    return Row(state, question, options, answer, stored, place, raw)


def _state(cell: Any) -> str:
    try:
        return state_text(cell)
    except TypeError:  # Parquet has dates and bytes.
        return state_text(json.dumps(cell, default=str))


def _is_number(value: Any) -> bool:
    return not isinstance(value, str) or value.replace(".", "", 1).strip().isdecimal()


def check_options(options: list[str]) -> tuple[str, ...]:
    if not 2 <= len(options) <= MAX_OPTIONS:
        raise ValueError(f"a decision needs 2 to {MAX_OPTIONS:,} options, not {len(options):,}.")
    if not all(options):
        raise ValueError("an option is empty. Remove it.")
    if len(set(options)) < len(options):
        twice = next(option for index, option in enumerate(options) if option in options[:index])
        raise ValueError(f"the option {twice!r:.60} is there twice. Remove one.")
    return tuple(options)


def _text(value: Any, what: str) -> str:
    if isinstance(value, list | dict) or value is None or value != value:
        raise ValueError(f"{what} must be text, not {value!r:.60}.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value) if isinstance(value, bool) else unicodedata.normalize("NFC", str(value).strip())


def _listed(cell: Any) -> list[Any]:
    options = listed(cell)
    options = options.get("text", options) if isinstance(options, dict) else options  # ARC has them so.
    if not isinstance(options, list):
        raise ValueError(f'the options must be a list, such as ["yes", "no"], not {options!r:.60}.')
    return options


def _label(label: Any, given: list[Any], options: tuple[str, ...]) -> str:
    """Return the option that a label names, by its text or, if the label alone is a number, by its place from 0."""
    text = _text(label, "the label")
    counts = isinstance(label, int) and text.isdecimal() and all(isinstance(option, str) for option in given)
    if not options:
        return text
    if not counts and (option := same_label(text, options)):
        return option
    if (number := text.removesuffix(".0")).isdecimal() and len(number) < 9 and int(number) < len(options):
        return options[int(number)]
    if len(parts := label_parts(text)) > 1 and all(same_label(part, options) for part in parts):
        raise several_labels(parts)
    raise ValueError(
        f"the label {text!r:.60} is none of the options ({first_few(list(options)):.120}). "
        "Give an option's text, or its place counted from 0."
    )


def _shares(cell: Any, options: tuple[str, ...], name: str) -> Shares:
    given = listed(cell)
    if isinstance(given, list) and options and len(given) == len(options):
        given = dict(zip(options, given, strict=True))
    elif isinstance(given, dict):  # Parquet gives every row the keys of all rows.
        given = {_text(option, "an option"): value for option, value in given.items() if value is not None}
    else:
        raise ValueError(f'"{name}" needs a number for each of the row\'s options, or an object of option to number.')
    if options and (unknown := given.keys() - set(options)):
        raise ValueError(f'"{name}" names {min(unknown)!r:.60}, which is none of the options. Fix its spelling.')
    try:
        weights = {option: float(value) for option, value in given.items()}
    except (TypeError, ValueError, OverflowError):
        weights = {}
    total = sum(weights.values())
    if not (0 < total < math.inf and min(weights.values()) >= 0):
        raise ValueError(f'"{name}" must hold numbers, none below zero and not all zero.')
    return {option: weight / total for option, weight in weights.items()}
