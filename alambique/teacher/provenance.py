"""Say where answers came from: which rows of an older output are the teacher's, and what licence a teacher has."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from alambique.backends.answerers import Answerer, ServedModel, local_model
from alambique.backends.reasoning import without_reasoning
from alambique.data.rows.columns import ORIGIN
from alambique.models.lineage import card_metadata, licensed_folder, stated_licence
from alambique.task.description import shape_of
from alambique.task.example import Example
from alambique.teacher.journal import journal_path, read_entries
from alambique.teacher.labeller import FIRST_BATCH, key_of


def with_journal_origins(rows: Sequence[Example]) -> list[Example]:
    """Mark as the teacher's those rows that lack the column of origins, but whose file's journal holds their answer.

    `label` wrote no such column while its journal had format 1. A row that was edited since stays the user's.
    """
    unmarked: defaultdict[Path, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        if row.answer is not None and row.origin == "given" and ORIGIN not in row.row.fields:
            unmarked[row.row.file.path].append(index)
    marked = list(rows)
    for path, indexes in unmarked.items():
        if not journal_path(path).is_file():
            continue
        own = [rows[index] for index in indexes]
        shape, said = shape_of(own), _replies_in_output(journal_path(path), own)
        for index, row in zip(indexes, own, strict=True):
            text = said.get(key_of(replace(row.prompt, extras=""))) or said.get(key_of(row.prompt))
            spellings = {shape.read(row.answer or ""), (row.answer or "").strip()} - {None}
            if text and shape.read(without_reasoning(text).strip()) in spellings:
                marked[index] = replace(row, origin="teacher")
    return marked


def _replies_in_output(journal: Path, rows: Sequence[Example]) -> dict[str, str]:
    """Return the replies that may have gone into the output, without those that only scored the teacher."""
    said, written, first = dict[str, str](), dict[str, str](), None
    for entry in read_entries(journal):
        if "key" in entry:
            said[entry["key"]] = entry["reply"]["text"]
        elif "rate" in entry and first is None:
            first = set(said)
        elif "output" in entry:
            written = dict(said)
    # The first batch was a check on the user's own examples, or else, without any, the file's first rows.
    keys = list(dict.fromkeys(key_of(row.prompt) for row in rows))
    in_file = (first or set()) & set(keys)
    was_check = len(in_file) > FIRST_BATCH or in_file != set(keys[: len(in_file)])
    return {key: text for key, text in written.items() if not (was_check and key in in_file)}


def teacher_licence(teacher: Answerer) -> str | None:
    """Return the licence that a local, Hub or GGUF teacher declares, such as "apache-2.0". An API declares none."""
    if isinstance(teacher, ServedModel) and teacher.gguf:
        from gguf import GGUFReader

        field = GGUFReader(teacher.gguf).get_field("general.license")
        return str(field.contents()) if field else None
    if (model := local_model(teacher)) is None:
        return None
    if stated := stated_licence(model):
        return stated
    declared = card_metadata(folder) if (folder := licensed_folder(model)) else {}
    found = declared.get("license_name") or declared.get("license")
    return (", ".join(map(str, found)) if isinstance(found, list) else str(found)) if found else None
