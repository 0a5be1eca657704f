"""Read texts with spans given by their offsets, and with their classes: doccano, spaCy, Prodigy and Rasa's JSON."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from alambique.data.annotations.records import Annotation, Reader
from alambique.data.files.header import Header
from alambique.data.rows.cells import structure, written
from alambique.data.rows.columns import ANSWER, LABEL, SPANS
from alambique.data.rows.spans import Span, checked_spans, cuts_a_word

SPAN_COLUMNS = ("entities", "ents", "spans", "label", "labels", "annotations")
TEXT_COLUMNS = ("text", "data", "texto", "sentence", "content")  # doccano once called it `data`.
STARTS, ENDS = ("start", "start_offset"), ("end", "end_offset")
TYPES = ("label", "labels", "entity", "type", "entity_group")
PRODIGY_KEYS = ("_input_hash", "_task_hash", "_view_id", "spans", "accept")
VERDICTS = ("accept", "reject", "ignore")


def _first(record: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _listed(cell: Any) -> list[Any]:
    cell = structure(cell)
    if isinstance(cell, dict) and all(isinstance(group, list) for group in cell.values()):  # spaCy groups its spans.
        return [span for group in cell.values() for span in group]
    return cell if isinstance(cell, list) else []


def is_span(span: Any) -> bool:
    if isinstance(span, dict):
        return all(_first(span, keys) is not None for keys in (STARTS, ENDS, TYPES))
    return isinstance(span, list | tuple) and len(span) >= 3 and type(span[0]) is type(span[1]) is int


def spans_in(cell: Any, text: str) -> tuple[Span, ...]:
    """Return the spans of a list of [start, end, type], or of objects that name those three."""
    spans = []
    for span in _listed(cell):
        if not is_span(span):
            raise ValueError(f"the span {span!r:.60} lacks its start, its end or its type. Fix or remove it.")
        if isinstance(span, dict):
            start, end, kinds = (_first(span, keys) for keys in (STARTS, ENDS, TYPES))
        else:
            start, end, kinds = span[:3]
        start, end = _in_characters(text, start, end, span.get("text") if isinstance(span, dict) else None)
        spans += [(kind, start, end) for kind in (kinds if isinstance(kinds, list) else [kinds])]
    return checked_spans(spans, text)


def _in_characters(text: str, start: Any, end: Any, words: Any) -> tuple[Any, Any]:
    """Return a span's offsets in characters. A browser counts an emoji twice, which shifts the spans after it.

    The span's own `words` settle which was meant, and without them the edges of the text's words do.
    """
    if not (type(start) is type(end) is int):
        return start, end
    readings = [(start, end)]
    if not text.isascii():
        units = text.encode("utf-16-le", "surrogatepass")
        first, last = (len(units[: 2 * at].decode("utf-16-le", "replace")) for at in (start, end))
        readings += [(first, last)] if 2 * end <= len(units) else []
    if not (isinstance(words, str) and words.strip()):
        whole = (each for each in readings if each[1] <= len(text) and not cuts_a_word(text, *each))
        return next(whole, readings[0])
    for first, last in readings:
        if text[first:last].replace("\\n", " ").split() == words.replace("\\n", " ").split():
            return first, last
    raise ValueError(f"the span {start} to {end} covers {text[start:end]!r:.40}, not {words!r:.40}. Fix its offsets.")


def _flat(record: Any) -> dict[str, Any]:
    """Return a record as one object. spaCy's training data pairs a text with its annotations."""
    if isinstance(record, list) and len(record) == 2 and isinstance(record[0], str) and isinstance(record[1], dict):
        return {"text": record[0]} | record[1]
    return record if isinstance(record, dict) else {}


def _text(record: dict[str, Any]) -> str:
    if not isinstance(text := _first(record, TEXT_COLUMNS), str):
        raise ValueError('it has no "text", unlike the other rows. Fix or remove it.')
    return text


def recognise(head: Sequence[Any]) -> Reader | None:
    records = [_flat(record) for record in head]
    first = next((record for record in records if isinstance(_first(record, TEXT_COLUMNS), str)), None)
    if first is None or SPANS in first:
        return None
    if all(record.get("answer") in VERDICTS for record in records) and any(key in first for key in PRODIGY_KEYS):
        return partial(_prodigy, len({str(record.get("label")) for record in records}) == 1)
    header = Header(first)
    if header.every(ANSWER) or any(not isinstance(structure(first[name]), list) for name in header.every(LABEL)):
        return None  # The rows have an answer of their own, and any spans only describe them.
    holding = (name for name in SPAN_COLUMNS if any(is_span(s) for r in records for s in _listed(r.get(name))[:1]))
    empty = (name for name in SPAN_COLUMNS[:3] if all(record.get(name) == [] for record in records))
    spans = next(holding, None) or next(empty, None)
    classes = [name for name in ("cats", "intent") if any(record.get(name) for record in records)]
    is_doccano = "Comments" in first or first.keys() >= {"id", "data", "label"}
    classes += ["label"] if "label" in first and spans != "label" and (spans or is_doccano) else []
    if not (spans or "cats" in classes or (is_doccano and classes)):
        return None
    # doccano exports what was typed in a sequence-to-sequence project just as it does classes.
    values = [value for record in records for value in _listed(record.get("label")) if isinstance(value, str)]
    is_prose = is_doccano and 2 * len({value for value in values if " " in value}) > len(values)
    return partial(_annotations, spans, classes, is_prose)


def _annotations(spans: str | None, classes: list[str], is_prose: bool, given: Any) -> list[Annotation]:
    record = _flat(given)
    text = _text(record)
    fields = {name: cell for name, cell in record.items() if name not in (spans, *classes, *TEXT_COLUMNS)}
    choices = {name: _classes(record.get(name)) for name in classes}
    found = spans_in(record.get(spans), text) if spans else None
    return [Annotation({"text": text} | fields, choices, found, is_prose)]


def _classes(cell: Any) -> list[str]:
    if isinstance(cell, dict):  # spaCy scores every class.
        cell = [name for name, score in cell.items() if isinstance(score, int | float) and score >= 0.5]
    return [label for each in (cell if isinstance(cell, list) else [cell]) if (label := written(each, "label"))]


def _prodigy(one_question: bool, given: Any) -> list[Annotation]:
    """Read a task that was accepted. Where one label was put to every text, a rejection is an answer too."""
    record = _flat(given)
    text, verdict = _text(record), record.get("answer")
    if record.get("_view_id") == "ner":
        raise ValueError("it judges one suggested span, and says nothing of the text's others. Use ner.silver-to-gold.")
    annotation = Annotation({"text": text}, task=text if "accept" in record or "label" not in record else None)
    if "accept" in record:
        annotation.choices["label"] = _classes(record["accept"])
    elif "label" in record and one_question and verdict != "ignore":
        annotation.choices["label"], annotation.task = [written(verdict == "accept", "answer")], text
        return [annotation]
    elif "label" in record:
        annotation.choices["label"] = _classes(record["label"])
    if "spans" in record or not annotation.choices:
        annotation.spans = spans_in(record.get("spans"), text)
    return [annotation] if verdict == "accept" else []
