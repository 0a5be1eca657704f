"""Decide whether a file's blank answers mean "none", and are learned, or "not answered yet"."""

import logging
from collections.abc import Sequence
from statistics import median

from alambique.config.values import Blank
from alambique.data.files.data_file import DataFile
from alambique.formatting import counted

TYPED_KINDS = ("json", "jsonl", "parquet")  # These can say null, so an empty string in them was chosen.
RARE_SHARE = 0.05
SHORT_ANSWER_CHARS = 100

log = logging.getLogger(__name__)


def blanks_are_none(file: DataFile, answers: Sequence[str | None], blank: Blank = "auto") -> bool:
    """Say whether the blank answers of a file mean "none". In `answers` an empty string is "" and a null is None.

    By `auto` they do where empty strings are common among short answers, and are not just the file's unfinished end.
    """
    if blank != "auto":
        return blank == "none"
    filled = [index for index, answer in enumerate(answers) if answer]
    if not filled or "" not in answers:
        return False
    empty = sum(answer == "" for answer in answers)
    none = (
        file.kind in TYPED_KINDS
        and answers[: filled[-1]].count("") >= max(2, RARE_SHARE * len(answers))
        and median(len(answers[index] or "") for index in filled) <= SHORT_ANSWER_CHARS
    )
    if none:
        meaning, advice = 'the answer "none"', "If they are unanswered, write null there or set data.blank=unanswered."
    else:
        meaning, advice = "not answered yet", 'If it means "none", write that there or set data.blank=none.'
    log.warning("%s: a blank answer, in %s, is taken as %s. %s", file, counted(empty, "row"), meaning, advice)
    return none
