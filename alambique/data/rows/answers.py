"""Give all the answers of a task one form: one spelling for each label, and the same keys in every object."""

import json
from collections.abc import Sequence
from typing import Any

from alambique.data.rows.cells import structure, written
from alambique.data.rows.labels import first_combined, join_spellings, label_parts


def label_text(cell: Any) -> str:
    """Return a cell's label, or its several labels as a JSON list."""
    if not isinstance(labels := structure(cell), list):
        return written(cell, "label").strip()
    if len(labels) > 2 and all(label in (0, 1) for label in labels):
        raise ValueError(f"the labels {labels!r:.40} mark places and name nothing. List the names of those that apply.")
    return _listed([written(label, "label").strip() for label in labels])


def _listed(labels: Sequence[str]) -> str:
    return json.dumps(list(dict.fromkeys(filter(None, labels))), ensure_ascii=False)


def one_form_of_labels(answers: list[str], inputs: list[str], place: str, join: bool) -> list[str]:
    """Return the labels, respelled if `join` is set. If any row has several, as a list or as `a, b`, all are lists."""
    values = {answer: structure(answer) for answer in dict.fromkeys(answers)}
    lists = {answer: value for answer, value in values.items() if isinstance(value, list)}
    combined = first_combined(answer for answer in values if answer not in lists)
    parts: dict[str, list[str]] = {each: label_parts(each) if combined else [each] for each in values} | lists
    spellings: dict[str, str] = {}
    if join:
        texts = [text for answer, text in zip(answers, inputs, strict=True) for _ in parts[answer]]
        spellings = join_spellings([label for answer in answers for label in parts[answer]], place, texts)
    if lists or combined:
        spellings = {answer: _listed([spellings.get(part, part) for part in parts[answer]]) for answer in values}
    return [spellings.get(answer, answer) for answer in answers]


def respelled_fields(answers: list[str], inputs: list[str]) -> list[str]:
    """Return objects that hold a label in each field, with one spelling for each of a field's labels."""
    objects = list(map(json.loads, answers))
    for field in objects[0]:
        places = [at for at, each in enumerate(objects) if isinstance(each.get(field), str)]
        labels, texts = [objects[at][field] for at in places], [inputs[at] for at in places]
        spellings = join_spellings(labels, f'the column "{field}"', texts)
        for at, label in zip(places, labels, strict=True):
            objects[at][field] = spellings.get(label, label)
    return [written(each, "label") for each in objects]


def with_types(answer: str, types: set[str]) -> str:
    """Return an answer that was made from spans with a list for each of `types`, though its file may lack some."""
    value = structure(answer)
    if not isinstance(value, dict) or value.keys() >= types:
        return answer
    if not all(isinstance(value.get(kind, []), list) for kind in types):
        return answer
    others = {key: inner for key, inner in value.items() if key not in types}
    return written(others | {kind: value.get(kind, []) for kind in sorted(types)}, "answer")
