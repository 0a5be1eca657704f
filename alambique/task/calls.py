"""Take a call to a chat API apart: its system prompt, tools and turns, and the form of its reply."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from alambique.data.rows.logs import MARK
from alambique.data.rows.messages import Message
from alambique.task.example import Example
from alambique.task.fields import parse_structure
from alambique.task.patterns import MOMENT, digest

FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class Asked:
    system: str
    turns: Sequence[Message]
    tools: str | None  # This is a digest, as is `schema`.
    schema: str | None

    @staticmethod
    def of(messages: Sequence[Message], tools: Any = None, response_format: Any = None) -> "Asked":
        system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
        turns = [message for message in messages if message["role"] != "system"]
        schema = schema_in(response_format)
        return Asked(system.strip(), turns, tools_digest(tools), _digest(json.dumps([schema])) if schema else None)


def schema_in(response_format: Any) -> dict[str, Any] | None:
    inner = response_format.get("json_schema", response_format) if isinstance(response_format, dict) else None
    return schema if isinstance(inner, dict) and isinstance(schema := inner.get("schema"), dict) else None


def tools_digest(tools: Any) -> str | None:
    """Return a digest of the tools that is the same in any order, and with or without OpenAI's wrapper."""
    return _digest(json.dumps(tools if isinstance(tools, list) else [tools], default=str)) if tools else None


@lru_cache(maxsize=16)
def _digest(spelled: str) -> str:
    # Parquet and some loggers add keys that hold null.
    items = json.loads(spelled, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if v is not None})
    bare = (item.get("function", item) if isinstance(item, dict) else item for item in items)
    return digest(sorted(MOMENT.sub("", json.dumps(item, sort_keys=True, ensure_ascii=False)) for item in bare))


def is_call(example: Example) -> bool:
    """Say whether an example is a conversation, and not the student's input by itself."""
    return len(example.prompt.turns) > 1 or bool(example.prompt.extras) or "messages" in example.row.fields


def is_from_serve(example: Example) -> bool:
    """Say whether an example comes from the log of `serve`, which holds mostly what a student was unsure of."""
    return isinstance(example.row.fields.get(MARK), dict)


def call_of(example: Example) -> tuple[Asked, str | None]:
    """Return what an example asks, and its answer.

    A conversation that goes on past a tool's result is cut back to the call, since that is what a student can learn.
    """
    extras, tools = _without_tools(example.prompt.extras)
    messages, answer = replace(example.prompt, extras=extras).messages, example.answer
    last = max(index for index, message in enumerate(messages) if message["role"] == "user")
    if calls := next((message["tool_calls"] for message in messages[last:] if message.get("tool_calls")), None):
        messages, answer = messages[: last + 1], spell_calls(calls)
    return replace(Asked.of(messages, None, example.row.fields.get("response_format")), tools=tools), answer


@lru_cache(maxsize=256)
def _without_tools(extras: str) -> tuple[str, str | None]:
    """Return a prompt's extras without its tools, and their digest. Most rows of a log have the same."""
    if not extras:
        return "", None
    details, variables = json.loads(extras)
    return json.dumps([details, {}]), tools_digest(variables.get("tools"))


def spell_calls(tool_calls: Sequence[dict[str, Any]]) -> str:
    calls = [call["function"] for call in tool_calls]
    return json.dumps(calls[0] if len(calls) == 1 else calls, ensure_ascii=False)


def calls_in(value: Any) -> list[dict[str, Any]] | None:
    """Return the tool calls that a value is, which may be none, or None if it is something else."""
    calls = value if isinstance(value, list) else [value]
    fit = (
        isinstance(c, dict) and isinstance(c.get("name"), str) and isinstance(c.get("arguments"), dict) for c in calls
    )
    return calls if all(fit) else None


def fenced_json(reply: str) -> str | None:
    found = FENCED.fullmatch(reply.strip())
    return found[1].strip() if found and parse_structure(found[1]) is not None else None
