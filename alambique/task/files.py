"""Write examples so that `train`, `eval` and `distill` read them back as they were, origins included."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from alambique.data.rows.documents import Document
from alambique.files import atomic_file
from alambique.task.description import Task
from alambique.task.example import Example, read_rows_by_flag


def write_examples(path: Path, examples: Iterable[Example], task: Task) -> None:
    with atomic_file(path) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(_row(example, task), ensure_ascii=False) + "\n" for example in examples)


def read_own_examples(path: Path) -> list[Example]:
    """Return the examples of a file that `write_examples` wrote, or none if there is no such file."""
    return (
        read_rows_by_flag({"--data": [str(path)]}, None, "auto", False)["--data"]
        if path.exists() and path.stat().st_size
        else []
    )


def _row(example: Example, task: Task) -> dict[str, Any]:
    prompt, answer = example.prompt, example.answer
    row: dict[str, Any]
    if answer is None:
        return {"text": prompt.text}
    if task.kind in ("label", "labels"):
        row = {"text": prompt.text, "label": task.value_of(answer)}
    elif prompt.bare:
        row = {"prompt": prompt.text, "completion": answer}
    else:
        row = Document.of(
            [*prompt.messages, {"role": "assistant", "content": answer}], "instruction", prompt.variables
        ).to_row()
    return row | {"answer_origin": example.origin} | ({"answer_spans": example.spans} if example.spans else {})
