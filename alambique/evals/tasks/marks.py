"""Find the right option of a question that marks it, with a flag, a score or a sign, and has no column for it."""

import re
from typing import Any

from alambique.data.files.header import field_key
from alambique.data.rows.cells import listed, truth

FLAGS = ("correct", "iscorrect", "correta", "correto", "right", "isanswer", "valid")
SIGN = re.compile(r"^\s*(?:\*(?!\*)|[✓✔]|[\[(][xX][\])])\s*|\s*(?:(?<!\*)\*|[✓✔]|\(corre(?:ct|ta|to)\))\s*$", re.I)


def _is_on(value: Any) -> bool:
    return value in (1, "1") or bool(truth(value))


def marked_option(cell: Any, texts: list[str]) -> tuple[list[str], int] | None:
    """Return the options without their mark and the place of the right one, if exactly one is marked.

    `cell` is the row's list of options as the file gives it, or None if each option has a column.
    """
    given = listed(cell)
    marks = [bool(SIGN.search(text)) for text in texts]
    if isinstance(given, dict):  # BIG-bench scores each option, and TruthfulQA lists the scores beside them.
        flags = [_is_on(score) for score in given.get("labels", given.values())] if is_scored(given) else []
    else:
        objects = (each for each in given or () if isinstance(each, dict))
        flags = [any(field_key(key) in FLAGS and _is_on(value) for key, value in each.items()) for each in objects]
    if sum(flags) == 1 and len(flags) == len(texts):
        return texts, flags.index(True)
    if sum(marks) == 1:
        return [SIGN.sub("", text) for text in texts], marks.index(True)
    return None


def is_scored(options: dict[str, Any]) -> bool:
    """Say whether an object of options gives each a score of 0 or 1."""
    scores = options.get("labels", list(options.values()))
    return isinstance(scores, list) and all(score in (0, 1) for score in scores)
