"""Work out from labelled rows what an answer looks like (a label, JSON or free text), and hold replies to that."""

import json
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from alambique.task.fields import Fields, Path, parse_structure

MAX_LABELS = 1000
LABEL_CHARS = 60
MAX_ENUM = 200
ROWS_PER_ENUM_VALUE = 5
JSON_SHARE = 0.9  # Answers are JSON if this share of them parses.
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}

Schema = dict[str, Any]


@dataclass(frozen=True)
class AnswerShape:
    kind: Literal["label", "json", "text"] = "text"
    labels: tuple[str, ...] = ()
    schema: Schema | None = None

    @staticmethod
    def of(answers: Sequence[str], are_labels: bool = False, prompts: Sequence[str] = ()) -> "AnswerShape":
        """Return the shape of `answers`. Short answers that keep repeating are labels, whatever their column."""
        values = [value for value in map(parse_structure, answers) if value is not None]
        if values and len(values) >= JSON_SHARE * len(answers):
            copied = Fields.learn(zip(prompts, answers, strict=False)).copied
            return AnswerShape("json", schema=schema_of(values, copied))
        counts = Counter(answer.strip() for answer in answers)
        singles = sum(count == 1 for count in counts.values())
        repeat = singles <= 0.1 * len(answers) and all(len(label) <= LABEL_CHARS for label in counts)
        if 2 <= len(counts) <= MAX_LABELS and (are_labels or repeat):
            return AnswerShape("label", tuple(sorted(counts)))
        return AnswerShape()

    @property
    def reply_schema(self) -> Schema | None:
        """Return the schema that a server should enforce. APIs take only an object at the root."""
        if self.kind == "label":
            return _object({"label": {"type": "string", "enum": list(self.labels)}}, ["label"])
        return self.schema

    def instruction(self) -> str:
        if self.kind == "label":
            listed = json.dumps(self.labels, ensure_ascii=False)
            return f'Reply with JSON only, as {{"label": "..."}}, where the label is one of: {listed}'
        if self.kind == "json":
            return f"Reply with JSON only, in this schema: {json.dumps(self.schema, ensure_ascii=False)}"
        return "Reply with the answer only."

    def as_reply(self, answer: str) -> str:
        """Return an example's answer as the teacher is asked to write it."""
        return json.dumps({"label": answer.strip()}, ensure_ascii=False) if self.kind == "label" else answer

    def read(self, reply: str) -> str | None:
        """Return a reply as the answer to learn, always spelt in one way, or None if it has another shape."""
        if self.kind == "text":
            return reply
        value = _first_structure(reply)
        if self.kind == "json":
            fits = value is not None and _fits(value, self.schema or {})
            return json.dumps(_ordered(value, self.schema or {}), ensure_ascii=False) if fits else None
        said = str(value.get("label", "")) if isinstance(value, dict) else reply
        return (
            said.strip() if said.strip() in self.labels else {_key(each): each for each in self.labels}.get(_key(said))
        )


def _key(label: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", label.casefold()))) or label


def _first_structure(reply: str) -> Any:
    """Return the JSON in a reply, which may have a preamble or a code fence around it."""
    start = min((place for mark in "{[" if (place := reply.find(mark)) >= 0), default=0)
    return parse_structure(reply[start : max(reply.rfind("}"), reply.rfind("]")) + 1])


def _object(properties: dict[str, Schema], required: list[str]) -> Schema:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def schema_of(values: Sequence[Any], copied: frozenset[Path], path: Path = ()) -> Schema:
    """Return a JSON schema that all `values` fit.

    It lists a field's values only if no new one is to be expected, and so never for one `copied` from the prompt.
    """
    options: list[Schema] = []
    if objects := [value for value in values if isinstance(value, dict)]:
        keys = _key_order(objects)
        properties = {
            key: schema_of([each[key] for each in objects if key in each], copied, (*path, key)) for key in keys
        }
        options.append(_object(properties, [key for key in keys if all(key in each for each in objects)]))
    if lists := [value for value in values if isinstance(value, list)]:
        items = schema_of([item for each in lists for item in each], copied, (*path, "[]"))
        options.append({"type": "array", "items": items})
    types = dict.fromkeys(_TYPES[type(value)] for value in values if not isinstance(value, dict | list))
    strings = Counter(value for value in values if isinstance(value, str))
    for name in types:
        if name == "string" and path not in copied and _is_closed(strings):
            options.append({"type": name, "enum": sorted(strings)})
        elif name != "integer" or "number" not in types:
            options.append({"type": name})
    if options in ([], [{"type": "null"}]):  # The rows do not show what else may stand here.
        return {}
    return options[0] if len(options) == 1 else {"anyOf": options}


def _is_closed(strings: Counter[str]) -> bool:
    return 2 <= len(strings) <= MAX_ENUM and min(strings.values()) >= ROWS_PER_ENUM_VALUE and strings.total() >= 50


def _key_order(objects: Sequence[dict[str, Any]]) -> list[str]:
    """Return all keys in an order that suits each object, since a grammar writes keys in the schema's order."""
    keys: list[str] = []
    for order in dict.fromkeys(tuple(each) for each in sorted(objects, key=len, reverse=True)):
        for place, key in enumerate(order):
            if key not in keys:
                keys.insert(keys.index(order[place - 1]) + 1 if place else 0, key)
    return keys


def _fits(value: Any, schema: Schema) -> bool:
    """Check structure and types. A value that the examples did not show, or a null, may well be right."""
    if "anyOf" in schema:
        return any(_fits(value, option) for option in schema["anyOf"])
    kind = schema.get("type")
    if kind == "object":
        known = isinstance(value, dict) and set(schema["required"]) <= value.keys() <= schema["properties"].keys()
        return known and all(_fits(inner, schema["properties"][key]) for key, inner in value.items())
    if kind == "array":
        return isinstance(value, list) and all(_fits(item, schema["items"]) for item in value)
    found = _TYPES.get(type(value))
    return kind in (None, found) or found == "null" or {kind, found} == {"integer", "number"}


def _ordered(value: Any, schema: Schema) -> Any:
    schema = next((option for option in schema.get("anyOf", ()) if _fits(value, option)), schema)
    if isinstance(value, dict) and "properties" in schema:
        return {key: _ordered(value[key], inner) for key, inner in schema["properties"].items() if key in value}
    return [_ordered(item, schema.get("items", {})) for item in value] if isinstance(value, list) else value
