"""Write a request's body, and learn from a server's errors and replies which options it takes."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from alambique.backends.remote import ApiFailure
from alambique.backends.reply import Reply

Message = dict[str, Any]

LEAST_ROOM, MOST_ROOM, MOST_REASONING_ROOM = 32, 8192, 32768  # These are tokens of a reply.
ROOM_FIELDS = {"max_tokens", "max_completion_tokens"}
# Ollama and OpenAI heed the first, and llama.cpp and vLLM the second.
NO_REASONING = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}}
REASONING_FIELDS = {*NO_REASONING, "reasoning", "think", "thinking", "enable_thinking"}
TOO_LARGE = re.compile(r"context[ _](length|size|window)|too large", re.I)
TOO_LONG = re.compile(rf"{TOO_LARGE.pattern}|too long|too many tokens|maximum.* length", re.I)
ABOUT_ROOM = re.compile(r"max_(new_|completion_)?tokens|in the completion|output tokens", re.I)
UNKNOWN = re.compile(r"unsupported|not (support|permit|allow)|unknown|unrecogni[sz]ed|unexpected|extra", re.I)
# An error blames an option if it holds these words. "system" stands for the system role.
BLAMES = {
    "reasoning_effort": r"reasoning|think",
    "chat_template_kwargs": r"chat_template_kwargs|enable_thinking",
    "response_format": r"response_format|json_schema|json_object|grammar",
    "temperature": r"temperature",
    "max_tokens": r"max_tokens",
    "max_completion_tokens": r"max_completion_tokens",
    "tools": r"\btool(s|_choice| use| call\w*| choice)\b",
    "system": r"system.? (role|message|prompt|instruction)|role.{0,30}system|must alternate|developer instruction",
}
ANY_OBJECT = {"type": "object"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    content: str | list[Message]  # It is a text to continue, or the messages of a chat.
    tools: Sequence[dict[str, Any]] = ()
    temperature: float = 0

    @property
    def texts(self) -> list[str]:
        return [self.content] if isinstance(self.content, str) else [each["content"] for each in self.content]

    def with_text(self, index: int, text: str) -> "Request":
        """Return the request with `text` in the message at `index`."""
        if isinstance(self.content, str):
            return replace(self, content=text)
        messages = list(self.content)
        messages[index] = messages[index] | {"content": text}
        return replace(self, content=messages)


@dataclass
class Dialect:
    """Holds what all the requests to one server have shown."""

    model: str
    fields: Mapping[str, Any]  # The user's own fields are always sent, and one that is None never is.
    unsupported: set[str] = field(default_factory=set)
    proven: set[str] = field(default_factory=set)
    reasons: bool = False
    room: int = 0  # Some reply has needed this many tokens.


class Exchange:
    """Holds one request as it is reworded, until the server takes it and the answer has room."""

    def __init__(self, dialect: Dialect, request: Request, max_tokens: int, schema: dict[str, Any] | None) -> None:
        self.request, self._dialect, self._schema = request, dialect, schema
        self._room, self._squeezed, self._grown = max(max_tokens, dialect.room), False, False
        self._blamed, self._suspected = set[str](), set[str]()
        self._suspects: Iterator[set[str]] | None = None
        self._sent = set[str]()

    @property
    def path(self) -> str:
        return "/completions" if isinstance(self.request.content, str) else "/chat/completions"

    def body(self) -> dict[str, Any]:
        """Return the body to send now, and note the options in it."""
        dialect, content = self._dialect, self.request.content
        dropped = dialect.unsupported | self._blamed | self._suspected
        options = {name: value for name, value in self._options(dropped).items() if name not in dropped}
        self._sent = options.keys() - dialect.fields.keys()
        if isinstance(content, list):
            if self.request.tools and "tools" in dropped:
                content = _with_system(content, tools_in_words(self.request.tools))
            if content[0]["role"] == "system":
                content = without_system(content) if "system" in dropped else content
                self._sent |= {"system"} - dropped
        body = {"model": dialect.model, "prompt" if isinstance(content, str) else "messages": content}
        return {name: value for name, value in (body | options | dict(dialect.fields)).items() if value is not None}

    def probe(self, request: Request, max_tokens: int) -> dict[str, Any]:
        """Return a body for another request, worded as this one is and with little room for an answer."""
        twin = copy(self)
        twin.request = request
        return {name: max_tokens if name in ROOM_FIELDS else value for name, value in twin.body().items()}

    def _options(self, dropped: set[str]) -> dict[str, Any]:
        dialect, request, is_chat = self._dialect, self.request, isinstance(self.request.content, list)
        # Greedy reasoning tends to loop, so a model that ran out of room gets the server's own temperature.
        options: dict[str, Any] = {} if self._grown and dialect.reasons else {"temperature": request.temperature}
        if not ROOM_FIELDS & dialect.fields.keys():
            # Ollama knows only max_tokens, and OpenAI's reasoning models only max_completion_tokens.
            options["max_completion_tokens" if is_chat and "max_tokens" in dropped else "max_tokens"] = self._room
        if is_chat and request.tools:
            options["tools"] = [each if "function" in each else _as_tool(each) for each in request.tools]
        elif is_chat and self._schema:
            options["response_format"] = _response_format(self._schema)
        return options | (NO_REASONING if dialect.reasons and not REASONING_FIELDS & dialect.fields.keys() else {})

    def reword(self, error: ApiFailure) -> bool:
        """Change the request in the way that an error asks for, and say whether there was one."""
        said = error.said
        if is_too_long(error) or (ABOUT_ROOM.search(said) and not UNKNOWN.search(said)):
            # The fault is this row's alone, so later rows keep their limit.
            self._room, self._squeezed = self._room // 2, True
            return bool(ABOUT_ROOM.search(said) and ROOM_FIELDS & self._sent) and self._room >= LEAST_ROOM
        if error.status not in (200, 400, 422, 500):
            return False
        named = (name for name in BLAMES if name in self._sent and name != "system" and name in said)
        implied = (name for name, words in BLAMES.items() if name in self._sent and re.search(words, said, re.I))
        if blamed := next(named, None) or next(implied, None):
            self._blamed.add(blamed)
            return True
        if error.status in (200, 500):
            return False
        self._suspects = self._suspects or self._unproven()
        self._suspected = next(self._suspects, set())
        return bool(self._suspected)

    def _unproven(self) -> Iterator[set[str]]:
        """Return the options to leave out in turn, and then together, when an error names none."""
        groups = [set(NO_REASONING), {"response_format"}, {"system"}]
        groups = [left for group in groups if (left := group & self._sent - self._dialect.proven)]
        return iter([*groups, set[str]().union(*groups)] if len(groups) > 1 else groups)

    def accept(self, reply: Reply) -> None:
        """Tell later requests what this one has shown."""
        dialect = self._dialect
        found = (self._blamed | self._suspected) - dialect.proven
        if "response_format" in found - dialect.unsupported:
            log.warning("The server takes no response_format, so answers in another shape will be set aside.")
        dialect.unsupported |= found
        dialect.proven |= self._sent
        if self._grown and reply.ended and dialect.reasons:
            dialect.room = max(dialect.room, self._room)

    def make_room(self, reply: Reply, reasoned: bool) -> bool:
        """Turn reasoning off, or else raise the limit that cut `reply`, and say whether to ask again."""
        dialect, before = self._dialect, self._sent
        if isinstance(self.request.content, str):
            return False
        dialect.reasons |= reasoned
        if reply.ended and reply.text.strip():
            return False
        self.body()
        if (self._sent - before) & NO_REASONING.keys():
            return True
        if self.request.temperature and not reasoned:  # A sample that runs on is a loop, and another costs less.
            return False
        context_is_full = not reasoned and 0 < reply.completion_tokens < self._room
        most = MOST_REASONING_ROOM if reasoned else MOST_ROOM
        if reply.ended or context_is_full or self._squeezed or self._room >= most or not ROOM_FIELDS & self._sent:
            return False
        self._room, self._grown = min(4 * self._room, most), True
        return True


def is_too_long(error: ApiFailure) -> bool:
    """Say whether an error blames the request's size. A busy server also says "too long" and "too many tokens"."""
    is_busy = error.status in (408, 429) or (error.status or 0) >= 500
    return bool((TOO_LARGE if is_busy else TOO_LONG).search(error.said))


def tools_in_words(tools: Sequence[dict[str, Any]]) -> str:
    """Return the instruction that stands in for `tools`, for a model whose template has no place for them."""
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    return (
        f"You can call these tools:\n{listed}\n"
        'Write a call as JSON only, as {"name": "...", "arguments": {...}}, and several calls as a list of those.'
    )


def _as_tool(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {key: value for key, value in function.items() if key != "type"}}


def _with_system(messages: list[Message], text: str) -> list[Message]:
    own = [message["content"] for message in messages[:1] if message["role"] == "system"]
    return [{"role": "system", "content": "\n\n".join([*own, text])}, *messages[len(own) :]]


def without_system(messages: list[Message]) -> list[Message]:
    system, first, *rest = messages
    return [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]


def _response_format(schema: dict[str, Any]) -> dict[str, Any]:
    if schema == ANY_OBJECT:
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": _is_strict(schema)}}


def _is_strict(schema: Any) -> bool:
    """Say whether OpenAI's strict mode takes this schema, which it does only if no key is optional or unlisted."""
    if not (isinstance(schema, dict) and schema):
        return False
    inner = [*schema.get("properties", {}).values(), *schema.get("anyOf", ()), *schema.get("$defs", {}).values()]
    inner += [schema["items"]] if "items" in schema else []
    closed = schema.get("type") != "object" or schema.get("additionalProperties") is False
    complete = len(schema.get("required", ())) == len(schema.get("properties", ()))
    return closed and complete and all(map(_is_strict, inner))
