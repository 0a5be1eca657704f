"""Render a chat template as transformers does, and find what the assistant writes in the rendered text.

Templates split and rewrite what a message holds, so a mark put into it would not come out whole. An answer is found
by rendering the conversation again with a placeholder for it, and comparing the two texts.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from alambique.data.rows.messages import Message, is_learned
from alambique.errors import InputError

PLACEHOLDER = "\ufdd0"  # Unicode reserves this noncharacter for a program's inner use.
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
TEMPLATE_DATE = datetime(2025, 1, 1)  # A template that prints today's date would change the tokens on resuming.
MAX_COMPARED = 1000  # Comparing turn by turn takes time that grows with the square of a conversation's length.
PROBE = "Zq7probe"
ASKED: Message = {"role": "user", "content": "a"}
ANSWERED: Message = {"role": "assistant", "content": "b"}
TOOLS_INTRODUCTION = "You may call these tools, by writing a name and arguments as JSON in <tool_call></tool_call>:"

Span = tuple[int, int]
Variables = dict[str, Any]


class ChatTemplate:
    def __init__(self, source: str, tokens: dict[str, str]) -> None:
        def refuse(message: str) -> NoReturn:
            raise TemplateError(message)

        # These are the settings that transformers renders with. Importing it would bring torch along.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = _to_json
        jinja.globals |= {"raise_exception": refuse, "strftime_now": TEMPLATE_DATE.strftime}
        source = GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
        try:
            self._template, self._tokens = jinja.from_string(source), tokens
        except TemplateError as error:
            raise InputError(f"the model's chat template is not valid ({error}). Restore its files.") from error
        self.spelled_out: set[str] = set()  # It names what the template ignores, and `fitted` wrote into a content.

    def render(self, messages: Sequence[Message], variables: Variables, reply_follows: bool = False) -> str:
        given = {"tools": None} | variables | self._tokens
        try:
            return self._template.render(given | {"messages": messages, "add_generation_prompt": reply_follows})
        except (TemplateError, TypeError, ValueError) as error:
            start = "".join(filter(str.isprintable, messages[0]["content"][:60]))
            raise InputError(f"the chat template refuses the conversation that starts {start!r}: {error}") from error

    def answer_spans(self, messages: Sequence[Message], variables: Variables) -> tuple[str, list[Span]]:
        """Return the rendered conversation, and where each learned turn starts and stops, without its end token."""
        text = self.render(messages, variables)
        learned = [index for index, message in enumerate(messages) if is_learned(message)]
        # Most templates copy each content as it is, and then one more rendering places all the answers.
        skeleton = [_blanked(message) if is_learned(message) else message for message in messages]
        first, *gaps = self.render(skeleton, variables).split(PLACEHOLDER)
        pieces, spans, position = [first], [], len(first)
        for index, gap in zip(learned, gaps, strict=False):
            answer = messages[index]["content"]
            spans.append((position, position + len(answer)))
            pieces += [answer, gap]
            position += len(answer) + len(gap)
        copied = len(gaps) == len(learned) and "".join(pieces) == text
        if copied and all(text.endswith(self._header, 0, start) for start, _ in spans):
            return text, spans
        if len(messages) > MAX_COMPARED:
            raise InputError(f"a conversation has over {MAX_COMPARED:,} messages, this template's limit. Split it.")
        return text, [span for index in learned if (span := self._span(text, messages, index, variables))]

    def _span(self, text: str, messages: Sequence[Message], index: int, variables: Variables) -> Span | None:
        through = text if index + 1 == len(messages) else self.render(messages[: index + 1], variables)
        # Some templates write a turn in another way once others follow it, as Qwen3's drops earlier reasoning.
        whole, later = (through, []) if text.startswith(through) else (text, messages[index + 1 :])
        other = self.render([*messages[:index], _blanked(messages[index]), *later], variables)
        start = _shared(whole, other)
        stop = len(whole) - _shared(whole[start:][::-1], other[start:][::-1])
        if self._header and index:
            # The model writes all that follows its prompt, such as the <think> that a template adds.
            prompt = self.render(messages[:index], variables, reply_follows=True)
            start = len(prompt) if whole.startswith(prompt) and len(prompt) <= start else start
        return (start, stop) if PLACEHOLDER in other else None

    @cached_property
    def _header(self) -> str:
        """Return what the template adds to ask for a reply."""
        closed, opened = self._try([ASKED]), self._try([ASKED], reply_follows=True)
        return opened[_shared(closed, opened) :]

    def fitted(self, messages: Sequence[Message], variables: Variables) -> list[Message]:
        """Return the messages with reasoning and tools where this template reads them, or else written out as text."""
        fitted = [self._fit(message) for message in messages]
        if (tools := variables.get("tools")) and not self._reads_tools:
            self.spelled_out.add("tools")
            system = [fitted.pop(0)["content"]] if fitted[0]["role"] == "system" else []
            fitted.insert(0, {"role": "system", "content": "\n\n".join([*system, written_tools(tools)])})
        return fitted

    def _fit(self, message: Message) -> Message:
        if message["role"] == "tool" and not self._reads_replies:
            self.spelled_out.add("tool replies")
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        message = dict(message)
        if calls := message.pop("tool_calls", None):
            if self._arguments_as is None:
                self.spelled_out.add("tool_calls")
                message["content"] = written_out({"content": message["content"], "tool_calls": calls})
            else:
                message["tool_calls"] = [_with_arguments(call, self._arguments_as) for call in calls]
        if thought := message.pop("reasoning_content", None):
            if self._reasoning_key:
                message[self._reasoning_key] = thought
                message["reasoning_content"] = thought
            else:
                self.spelled_out.add("reasoning")
                message["content"] = written_out({"content": message["content"], "reasoning_content": thought})
        return message

    def _try(self, messages: Sequence[Message], reply_follows: bool = False, **variables: Any) -> str:
        try:
            return self.render(messages, variables, reply_follows)
        except InputError:
            return ""

    @cached_property
    def _reasoning_key(self) -> str | None:
        keys = ("reasoning_content", "thinking", "reasoning")
        return next((key for key in keys if PROBE in self._try([ASKED, ANSWERED | {key: PROBE}])), None)

    @cached_property
    def _reads_tools(self) -> bool:
        function = {"name": PROBE, "description": "a", "parameters": {"type": "object", "properties": {}}}
        return PROBE in self._try([ASKED, ANSWERED], tools=[{"type": "function", "function": function}])

    @cached_property
    def _arguments_as(self) -> type | None:
        """Return how the template takes a call's arguments, or None if it ignores calls."""
        return next((kind for kind in (dict, str) if PROBE in self._try([ASKED, _probe_call(kind)])), None)

    @cached_property
    def _reads_replies(self) -> bool:
        reply = {"role": "tool", "content": PROBE * 2, "name": PROBE, "tool_call_id": "call00001"}
        return PROBE * 2 in self._try([ASKED, _probe_call(self._arguments_as or dict), reply])


def written_out(message: Message) -> str:
    """Return a message's content with its reasoning and tool calls, in the tags that Qwen and SmolLM3 use."""
    calls = [f"<tool_call>\n{_to_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
    thought = f"<think>\n{message['reasoning_content']}\n</think>\n\n" if message.get("reasoning_content") else ""
    return thought + "\n".join(filter(None, [message["content"], *calls]))


def written_tools(tools: Sequence[Any]) -> str:
    return "\n".join([TOOLS_INTRODUCTION, "<tools>", *map(_to_json, tools), "</tools>"])


def _shared(one: str, other: str) -> int:
    """Return how many characters two texts share at their start."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda last: not one.startswith(other[: last + 1]))


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _blanked(message: Message) -> Message:
    kept = {key: value for key, value in message.items() if key in ("role", "name")}
    return kept | {"content": PLACEHOLDER}


def _with_arguments(call: dict[str, Any], kind: type) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    arguments = _to_json(arguments) if kind is str and not isinstance(arguments, str) else arguments
    return call | {"function": call["function"] | {"arguments": arguments}}


def _probe_call(kind: type) -> Message:
    call = {"id": "call00001", "type": "function", "function": {"name": PROBE, "arguments": {"a": 1}}}
    return {"role": "assistant", "content": "", "tool_calls": [_with_arguments(call, kind)]}
