"""Say what an answer looks like (a label, JSON, tool calls or free text), and hold a teacher's replies to that.

A shape that the user declared is enforced. One that was guessed from examples only guides, since they are a sample.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from alambique.data.rows.labels import match_label
from alambique.task.fields import Fields, parse_structure
from alambique.task.matching import json_values
from alambique.task.schemas import (
    Schema,
    as_hint,
    conforms,
    in_one_spelling,
    object_schema,
    resembles,
    schema_of,
    with_every_key,
)

MAX_LABELS = 1000
LABEL_CHARS = 60
JSON_SHARE = 0.9  # Answers are JSON if this share of them parses.
NONE = '""'  # A teacher writes this for the answer "none", since an empty reply may be a failure.
_FENCED = re.compile(r"\s*```\w*\s*(.*?)```\s*", re.DOTALL)

Tool = dict[str, Any]  # It is a tool as OpenAI's API takes one, or just its function.


@dataclass(frozen=True)
class AnswerShape:
    kind: Literal["label", "json", "text"] = "text"
    labels: tuple[str, ...] = ()
    schema: Schema | None = None
    is_declared: bool = False
    descriptions: Mapping[str, str] = field(default_factory=dict)  # They are of those labels that have one.
    tools: tuple[Tool, ...] = ()  # With these, an answer is one call, a list of several, or [] for none.
    more_labels_in: str = ""  # This is a prompt that may name labels which the examples lack.

    @staticmethod
    def of(answers: Sequence[str], are_labels: bool = False, prompts: Sequence[str] = ()) -> "AnswerShape":
        """Return the shape of `answers`. Short answers that keep repeating are labels, whatever their column."""
        answers = [fenced[1] if (fenced := _FENCED.fullmatch(answer)) else answer for answer in answers]
        values = [value for value in map(parse_structure, answers) if value is not None]
        if values and len(values) >= JSON_SHARE * sum(map(bool, answers)):
            copied = Fields.learn(zip(prompts, answers, strict=False)).copied
            return AnswerShape("json", schema=schema_of(values, copied))
        counts = Counter(answer.strip() for answer in answers)
        singles = sum(count == 1 for count in counts.values())
        repeat = singles <= 0.1 * len(answers) and all(len(label) <= LABEL_CHARS for label in counts)
        if 2 <= len(counts) <= MAX_LABELS and (are_labels or repeat):
            return AnswerShape("label", tuple(sorted(counts)))
        return AnswerShape()

    @staticmethod
    def declared(
        labels: Mapping[str, str] | None = None, schema: Schema | None = None, tools: Sequence[Tool] | None = None
    ) -> "AnswerShape | None":
        """Return the shape that --labels (each with a description, or ""), --schema or --tools gives, if any."""
        if labels:
            described = {name: text for name, text in labels.items() if text}
            return AnswerShape("label", tuple(labels), is_declared=True, descriptions=described)
        if tools:
            call = {"anyOf": [_call_schema(function_of(tool)) for tool in tools]}
            calls = {"anyOf": [*call["anyOf"], {"type": "array", "items": call}]}
            return AnswerShape("json", schema=calls, is_declared=True, tools=tuple(tools))
        if schema and schema.get("type", "string") == "string" and "enum" in schema:
            return AnswerShape.declared(dict.fromkeys(map(str, schema["enum"]), ""))
        return AnswerShape("json", schema=schema, is_declared=True) if schema else None

    @property
    def reply_schema(self) -> Schema | None:
        """Return the schema that a server should enforce. A grammar changes answers, so a guess is not made one."""
        if self.kind == "label":  # APIs take only an object at the root.
            listed = {} if self.more_labels_in else {"enum": list(self.labels)}
            return object_schema({"label": {"type": "string"} | listed})
        if self.schema is None or self.tools:
            return None
        if self.is_declared:
            return with_every_key(self.schema)
        return {"type": "object"} if self.schema.get("type") == "object" else None

    def instruction(self) -> str:
        meanings = "".join(f"\n- {name}: {text}" for name, text in self.descriptions.items())
        if self.kind == "label":
            among = "one that is named above, such as" if self.more_labels_in else "one of"
            listed = _text(self.labels) + meanings
            return f'Reply with JSON only, as {{"label": "..."}}, where the label is {among}: {listed}'
        if self.kind == "text":
            return "Reply with the answer only."
        if self.is_declared:
            return f"Reply with JSON only, in this schema: {_text(self.reply_schema)}{meanings}"
        return (
            f"Reply with JSON only. The examples have this schema: {_text(as_hint(self.schema or {}))}\n"
            "Never invent a value: where the message gives none, leave the key out or write null, as the examples do."
        )

    def as_reply(self, answer: str) -> str:
        """Return an example's answer as the teacher is asked to write it."""
        return _text({"label": answer.strip()}) if self.kind == "label" else answer or NONE

    def read(self, reply: str) -> str | None:
        """Return a reply as the answer to learn, always spelt in one way, or None if it has another shape."""
        if self.tools:
            return read_calls(reply, self.tools, self.is_declared)
        if self.kind != "json":
            return self._label(reply) if self.kind == "label" else reply
        schema, fits = self.schema or {}, conforms if self.is_declared else resembles
        values = (in_one_spelling(value, schema) for value in _structures(reply))
        found = {_text(value) for value in values if fits(value, schema)}
        return found.pop() if len(found) == 1 else None  # Of two answers, neither is known to be the one meant.

    def _label(self, reply: str) -> str | None:
        said = reply.strip()
        objects = [value for value in _structures(reply) if isinstance(value, dict) and "label" in value]
        if said not in self.labels and len(objects) == 1:
            said = value.strip() if isinstance(value := objects[0]["label"], str) else _text(value)
        if (label := match_label(said, self.labels)) is not None:
            return label
        named = re.search(rf"(?<![\w+#-]){re.escape(said)}(?![\w+#-])", self.more_labels_in, re.IGNORECASE)
        return named[0] if named and 0 < len(said) <= LABEL_CHARS else None


def function_of(tool: Tool) -> Tool:
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def read_calls(reply: str, tools: Sequence[Tool], checks_arguments: bool) -> str | None:
    """Return the calls in a reply as the answer to learn, or None if one is broken. Plain words call nothing."""
    functions, values = {function_of(tool).get("name"): function_of(tool) for tool in tools}, _structures(reply)
    if not values and ("{" in reply or any(f"{name}(" in reply for name in functions)):
        return None
    calls = []
    for call in (each for value in values for each in (value if isinstance(value, list) else [value])):
        call = function_of(call) if isinstance(call, dict) else {}
        arguments = call.get("arguments", call.get("parameters", {}))  # Llama 3 writes the second.
        arguments = parse_structure(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(name := call.get("name"), str) and name in functions and isinstance(arguments, dict)):
            return None
        schema = functions[name].get("parameters") or {}
        if checks_arguments and not conforms(arguments := in_one_spelling(arguments, schema), schema):
            return None
        calls.append({"name": name, "arguments": arguments})
    return _text(calls[0] if len(calls) == 1 else calls) if len(calls) >= reply.count("<tool_call>") else None


def _call_schema(function: Tool) -> Schema:
    name = {"type": "string", "enum": [function["name"]]}
    return object_schema({"name": name, "arguments": function.get("parameters") or {"type": "object"}})


def _structures(reply: str) -> list[Any]:
    """Return the objects and lists in a reply, or none if one is too deep or holds a NaN, which JSON has not."""
    values = list(json_values(reply))
    try:
        return values if parse_structure(json.dumps(values, allow_nan=False)) else []
    except (ValueError, RecursionError):
        return []


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def in_plain_words(label: str) -> str:
    """Return a name such as RateBook or rate_book as "rate book"."""
    return " ".join(re.split(r"_+|(?<=[a-z])(?=[A-Z])", label)).strip().lower()
