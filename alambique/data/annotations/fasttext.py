"""Read fastText's lines, in which each word that starts with __label__ is a label and the rest is the text."""

import re
from collections.abc import Sequence
from typing import Any

from alambique.data.annotations.records import Annotation, Reader

LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")


def recognise(head: Sequence[Any]) -> Reader | None:
    labelled = sum(isinstance(line, str) and bool(LABEL.search(line)) for line in head)
    starts = isinstance(head[0], str) and LABEL.match(head[0])
    return _line if starts or 2 * labelled > len(head) else None


def _line(line: Any) -> list[Annotation]:
    labels, text = LABEL.findall(line), LABEL.sub("", line).strip()
    # fastText's own sample data puts a comma after the label.
    return [Annotation({"text": text.removeprefix(", ")}, {"label": labels}, answered=bool(labels))]
