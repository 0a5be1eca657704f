"""Read Label Studio's exports: JSON, with a record for each task, and JSON-MIN or CSV, with one for each annotation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from alambique.data.annotations.offsets import is_span, spans_in
from alambique.data.annotations.records import Annotation, Reader
from alambique.data.files.header import field_key, likely_texts
from alambique.data.rows.cells import is_blank, structure, written
from alambique.data.rows.columns import ANSWER, CLASS, LABEL, TEXT

BOOKKEEPING = ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement")
CHOSEN_KEYS = ("choices", "taxonomy", "rating", "number", "datetime", "text")


def recognise(head: Sequence[Any]) -> Reader | None:
    if not isinstance(first := head[0], dict):
        return None
    if isinstance(first.get("data"), dict) and first.keys() & {"annotations", "completions", "predictions"}:
        return _task
    if {"annotator", "annotation_id"} <= first.keys() and (outputs := _outputs(head)):
        return partial(_minimal, outputs)
    return None


def _task(task: Any) -> list[Annotation]:
    """Read a task's annotations, or only its ground truth. A model's predictions and drafts are no answers."""
    given = sorted(task.get("annotations") or task.get("completions") or [], key=lambda a: str(a.get("updated_at")))
    if not given:
        return [_annotation(task["data"], [], None, answered=False)]
    done = [each for each in given if not (each.get("was_cancelled") or each.get("skipped"))]
    done = [each for each in done if each.get("ground_truth")] or done
    identity = object()
    return [_annotation(task["data"], each.get("result") or [], identity) for each in done]


def _annotation(data: dict[str, Any], results: list[Any], task: Any, answered: bool = True) -> Annotation:
    results = [result for result in results if "value" in result]  # A relation between spans has none.
    # A result names the tag that shows the text, which is usually called after its column.
    names = [*(result.get("to_name") for result in results), *(name for name in data if field_key(name) in TEXT)]
    texts = likely_texts(data)
    marked = [result["value"] for result in results if is_span(result["value"])]
    names += texts[:1] if marked or len(texts) == 1 else []
    source = next((name for name in names if isinstance(data.get(name), str)), None)
    fields = ({"text": data[source]} if source else {}) | {name: cell for name, cell in data.items() if name != "text"}
    annotation = Annotation(fields, spans=spans_in(marked, fields["text"]) if marked else None)
    annotation.answered, annotation.task = answered, task
    for result in results:
        value = result["value"]
        if "start" in value:
            continue  # It is a span, or a remark on one.
        if not (key := next((key for key in CHOSEN_KEYS if key in value), None)):
            raise ValueError(f"a result holds {value!r:.60}, and only choices, text and spans of text are read.")
        chosen = value[key] if isinstance(value[key], list) else [value[key]]
        labels = [" > ".join(each) if isinstance(each, list) else written(each, key) for each in chosen]
        annotation.choices.setdefault(result["from_name"], []).extend(labels)
        annotation.is_prose |= key == "text"
    return annotation


def _outputs(head: Sequence[Any]) -> list[str]:
    """Return the columns that hold the annotations, which the export writes between `id` and `annotator`."""
    found: list[str] = []
    for record in (record for record in head if isinstance(record, dict) and not is_blank(record.get("annotation_id"))):
        names = list(record)
        own = [name for name in names if name not in BOOKKEEPING and field_key(name) not in TEXT]
        start, stop = (names.index(name) if name in names else 0 for name in ("id", "annotator"))
        if 0 < start < stop:
            found += [name for name in names[start + 1 : stop] if name not in BOOKKEEPING]
            continue
        # The input had an `id` of its own, or the columns were sorted, so their order says less.
        own = [
            name for name in own if [name] != likely_texts(record)[:1] or len(own) < len(set(names) - {*BOOKKEEPING})
        ]
        plain = [name for name in own if field_key(name) in (*LABEL, *CLASS, *ANSWER) or _is_result(record[name])]
        found += plain or (own if len(own) == 1 else [])
    return list(dict.fromkeys(found))


def _is_result(cell: Any) -> bool:
    values = cell if isinstance(cell := structure(cell), list) else [cell]
    return any(isinstance(value, dict) and (is_span(value) or value.keys() & {*CHOSEN_KEYS}) for value in values)


def _minimal(outputs: list[str], record: Any) -> list[Annotation]:
    results = []
    for name in outputs:
        cell = structure(record.get(name))
        for value in cell if isinstance(cell, list) else [] if is_blank(cell) else [cell]:
            is_typed = field_key(name) in ANSWER  # A single choice and a typed text look the same here.
            value = value if isinstance(value, dict) else {"text" if is_typed else "choices": value}
            results.append({"from_name": name, "value": value})
    data = {name: cell for name, cell in record.items() if name not in (*outputs, *BOOKKEEPING[1:])}
    task = repr(sorted(data.items()))
    return [_annotation(data, results, task, answered=not is_blank(record.get("annotation_id")))]
