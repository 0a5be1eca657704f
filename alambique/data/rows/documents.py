"""Lay a row out as a document: plain text, a prompt with its completion, or a conversation.

Training, `eval`, `vocab` and `label` all go through `to_document` or `to_question`, so they see the same prompt.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from alambique.data.files.header import Named, Usage, field_key, flag
from alambique.data.rows.cells import clean, is_blank, shallow, structure, truth, written
from alambique.data.rows.columns import ANY_OF, CHOSEN, ORIGIN, TEXT, Kind, Shape, shape_of
from alambique.data.rows.messages import (
    LEARNED_BLANK,
    Message,
    are_parts,
    as_messages,
    is_learned,
    read_history,
    read_messages,
    unlearned,
)
from alambique.data.rows.tools import SharedTools
from alambique.errors import RowError

Turn = tuple[str, str]  # It holds a role and a content.

# These are the marks of ChatML, Llama, Phi, Gemma, Mistral, DeepSeek and gpt-oss, and a final end token.
MARKER = re.compile(
    r"<[|｜](?:im_start|im_end|start_header_id|eot_id|user|assistant|system|User|Assistant|message)[|｜]>"
    r"|<start_of_turn>|\[/?INST\]|(?:<\|end_?of_?text\|>|</s>)(?=\s*\Z)"
)


@dataclass(frozen=True, slots=True)
class Document:
    """Holds a text, or turns. A `pair` is never put in a chat template, and an `instruction` is if there is one."""

    text: str = ""
    turns: tuple[Turn, ...] = ()
    kind: Kind = "text"
    # This is JSON, or empty: what else each message holds, and the template's variables, such as `tools`.
    extras: str = ""

    @staticmethod
    def of(messages: Sequence[Message], kind: Kind, variables: dict[str, Any] | None = None) -> "Document":
        details = [{key: value for key, value in m.items() if key not in ("role", "content")} for m in messages]
        if variables and len(variables) == 1 and isinstance(tools := variables.get("tools"), SharedTools):
            extras = _with_shared_tools(written(shallow(details), "a message"), tools)
        else:
            extras = written(shallow([details, variables or {}]), "a message") if variables or any(details) else ""
        return Document("", tuple((message["role"], message["content"]) for message in messages), kind, extras)

    @property
    def messages(self) -> list[Message]:
        details = json.loads(self.extras)[0] if self.extras else [{}] * len(self.turns)
        return [{"role": role, "content": text} | more for (role, text), more in zip(self.turns, details, strict=True)]

    @property
    def variables(self) -> dict[str, Any]:
        return json.loads(self.extras)[1] if self.extras else {}

    @property
    def parts(self) -> list[str]:
        return [content for _, content in self.turns] or [self.text]

    @property
    def size(self) -> int:
        return sum(len(content) for _, content in self.turns) + len(self.extras) if self.turns else len(self.text)

    @property
    def has_answer(self) -> bool:
        return any(map(is_learned, self.messages))

    def to_row(self) -> dict[str, Any]:
        """Return a row that reads back as this document, or as the same conversation if it has more than two turns."""
        if self.kind == "chat" or self.extras or len(self.turns) > 2:
            return {"messages": self.messages} | ({"chat_template_kwargs": self.variables} if self.variables else {})
        fields = {"text": ["text"], "pair": ["prompt", "completion"], "instruction": ["instruction", "output"]}
        return dict(zip(fields[self.kind], self.parts, strict=True))

    def digest(self) -> int:
        """Return 64 bits of a hash. Among a billion documents, one false duplicate has a chance of 3%."""
        content = json.dumps(self.turns) + self.extras if self.turns else self.text
        return int.from_bytes(hashlib.sha256(content.encode()).digest()[:8])


@lru_cache(maxsize=256)
def _with_shared_tools(details: str, tools: SharedTools) -> str:
    return written(shallow([json.loads(details), {"tools": tools}]), "a message")


class EmptyPrompt(ValueError):
    """The row asks nothing."""


class Unwanted(Exception):
    """The row is marked as one not to learn."""


@contextmanager
def without_recipe(takes_columns: bool = True) -> Iterator[None]:
    """Take the advice to use --set out of errors, for commands that have no such flag, and --column if they lack it."""
    try:
        yield
    except RowError as error:
        problem = re.sub("--set data.field=.*?, or with ", "", str(error))
        if not takes_columns and (advice := re.search(r"[^.]* --column ", problem)):
            problem = f'{problem[: advice.start()]} Rename the field to "text".'
        raise RowError(problem, error.file) from error


def to_document(
    row: Any, field: str | None, named: Named | None = None, usage: Usage | None = None, learn_blank: bool = False
) -> Document:
    """Return a row as training sees it. An empty row has size 0, and a ValueError gives a bad row's cause and fix.

    A blank answer is learned, as an end token alone, with `learn_blank` or if the row says where it came from.
    """
    if isinstance(row, str):
        return Document(clean(row, "text"))
    if not isinstance(row, dict):
        raise ValueError(f'expected an object such as {{"text": "…"}}, found {row!r:.40}.')
    cells = _Cells(row, shape_of(row, named, field), usage)
    if cells.shape.kind == "text":
        text = cells.take("text")
        if isinstance(text, list):
            return Document.of(messages, "chat") if (messages := read_messages(text)) else Document()
        return Document(clean(text, cells.shape.columns["text"]))
    if _is_unwanted(cells, named or {}):
        raise Unwanted
    messages, kind, _ = _conversation(cells)
    if messages and not field and (learn_blank or not is_blank(row.get(ORIGIN))) and blank_answer(row, named or {}):
        asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        messages = [*unlearned(asked), {"role": "assistant", "content": ""} | LEARNED_BLANK]
    if not messages or (kind != "chat" and not is_learned(messages[-1])):
        return Document()
    if kind == "instruction" and not any(message["content"] for message in messages[:-1]):
        return Document()  # Its question is missing. An empty prompt of a pair asks for the completion alone.
    return Document.of(messages, kind, _variables(cells))


def to_question(row: dict[str, Any], named: Named | None, usage: Usage | None = None) -> tuple[Document, list[str]]:
    """Return what a row asks, laid out as in training, and the answers that it accepts, which may be none."""
    cells = _Cells(row, shape_of(row, named, asking=True), usage)
    messages, kind, others = _conversation(cells)
    answers = []
    if messages and messages[-1]["role"] == "assistant":
        last = messages.pop()
        calls = [call["function"] for call in last.get("tool_calls", ())]
        answers = [written(calls[0] if len(calls) == 1 else calls or None, "tool_calls") or last["content"], *others]
    if not any(message["role"] == "user" and message["content"] for message in messages):
        raise EmptyPrompt("its prompt is empty. Fix or remove the row.")
    asked = [{key: value for key, value in message.items() if key != "weight"} for message in messages]
    return Document.of(asked, kind, _variables(cells)), [answer for answer in answers if answer.strip()]


def marker_in(document: Document) -> str | None:
    """Return the first mark of a chat template in a document, which shows that it was rendered beforehand."""
    candidates = (part for part in document.parts if "<" in part or "INST]" in part)
    return next((found[0] for part in candidates if (found := MARKER.search(part))), None)


def is_unwanted(row: dict[str, Any], named: Named | None, usage: Usage | None = None) -> bool:
    return _is_unwanted(_Cells(row, shape_of(row, named, asking=True), usage), named or {})


class _Cells:
    """Gives a row's cells by role, and records which of them were used."""

    def __init__(self, row: dict[str, Any], shape: Shape, usage: Usage | None) -> None:
        self.row, self.shape, self._usage = row, shape, usage
        if usage:
            usage.see(row)

    def peek(self, role: str) -> Any:
        return self.row[self.shape.columns[role]] if role in self.shape.columns else None

    def take(self, role: str) -> Any:
        if role in self.shape.columns:
            self.use(self.shape.columns[role], "completion" if role == "fallback" else role)
        return self.peek(role)

    def use(self, name: str, role: str) -> None:
        if self._usage:
            self._usage.roles.setdefault(name, role)


def _is_unwanted(cells: _Cells, named: Named) -> bool:
    mark, name = cells.peek("label"), cells.shape.columns.get("label", "")
    numbered = mark in (0, 1, "0", "1", "0.0", "1.0") and not isinstance(mark, bool)
    is_class = field_key(name) == "label" or "label" in named
    if is_class and mark is not None and not _has_answer(cells):
        return False  # With no other answer to judge, the label is the answer.
    if field_key(name) == "label" and "label" not in named:
        answer = cells.shape.columns.get("completion", "")
        if named.keys() & {"completion", "answer"} or str(mark).lower() in ("yes", "no", "sim", "não", "nao"):
            return False
        if numbered and field_key(answer) == "completion" and not float(mark):
            raise ValueError(
                f'"{name}" is 0, which may be a class or may mark an answer as bad. To leave such rows out, add '
                f"{flag('label', name)}. To learn every row, add {flag('completion', answer)}."
            )
        if numbered:
            return False
    if not numbered and truth(mark) is None:
        return False
    cells.take("label")
    return not float(mark) if numbered else not truth(mark)


def _has_answer(cells: _Cells) -> bool:
    """Say whether a row has a column for its answer, or messages that end with one."""
    if "completion" in cells.shape.columns:  # The label may be one field of that answer, and so no verdict on it.
        return not (isinstance(answer := cells.peek("completion"), dict) and cells.shape.columns.get("label") in answer)
    asked = read_messages(cells.peek("messages")) or as_messages(cells.peek("prompt"))
    return bool(asked and asked[-1]["role"] == "assistant")


def blank_answer(row: dict[str, Any], named: Named | None) -> bool:
    """Say whether a row has a place for its answer, and leaves it empty."""
    cells = _Cells(row, shape_of(row, named, asking=True), None)
    if "completion" in cells.shape.columns:
        return is_blank(cells.peek("completion")) and is_blank(cells.peek("fallback"))
    return _has_answer(cells) and not to_question(row, named)[1]


def _conversation(cells: _Cells) -> tuple[list[Message], Kind, list[str]]:
    """Return a row's messages with its answer last, its kind, and any other answers that are also right."""
    kind = cells.shape.kind
    if kind == "chat":
        asked = read_messages(cells.take("messages"))
    elif listed := as_messages(cells.take("prompt")):
        asked, kind = listed, "chat"
    elif are_parts(cells.peek("prompt")):
        asked = read_messages([{"role": "user", "content": cells.peek("prompt")}])
    else:
        asked = [{"role": "user", "content": written(cells.peek("prompt"), cells.shape.columns["prompt"])}]
    answer: list[Message] = []
    others: list[str] = []
    if not (cells.shape.kind == "chat" and asked and asked[-1]["role"] == "assistant"):
        answer, others, spoken = _answer(cells)
        kind = "chat" if spoken else kind
        if any(message["role"] == "user" for message in answer):  # A preference row repeats its prompt.
            last = max(index for index, message in enumerate(answer) if message["role"] == "user")
            asked, answer = answer[: last + 1], answer[last + 1 :]
        asked = unlearned(asked) if answer else asked
    messages = [*_before(cells, asked), *answer]
    if messages and messages[-1]["role"] == "assistant" and "reasoning_content" not in messages[-1]:
        thought = written(cells.peek("reasoning"), "reasoning").strip()
        if thought and "</think>" not in messages[-1]["content"] and is_learned(messages[-1]):
            cells.take("reasoning")
            messages[-1]["reasoning_content"] = thought.removeprefix("<think>").removesuffix("</think>").strip()
    if kind == "pair" and (len(messages) - len(answer) > 1 or _variables(cells)):
        kind = "instruction"  # Only a template can lay out a system message, earlier turns or tools.
    return messages, kind, others


def _answer(cells: _Cells) -> tuple[list[Message], list[str], bool]:
    """Return the answer's messages, other right answers, and whether the row gave the answer as messages."""
    role = "fallback" if is_blank(cells.take("completion")) and "fallback" in cells.shape.columns else "completion"
    value, name = cells.take(role), cells.shape.columns.get(role, "")
    if messages := as_messages(value):
        return messages, [], True
    if field_key(name) in CHOSEN and cells.shape.columns.keys() == {"completion"}:
        raise ValueError(f'"{name}" needs a prompt beside it, or must be messages. As text, add {flag("text", name)}.')
    values = [value]
    if field_key(name) in ANY_OF:
        value = structure(value)
        value = value.get("text") if isinstance(value, dict) else value  # SQuAD has them so.
        values = value if isinstance(value, list) else [value]
    texts = [text for each in values if (text := written(each, name))]
    return [{"role": "assistant", "content": text} for text in texts[:1]], texts[1:], False


def _before(cells: _Cells, asked: list[Message]) -> list[Message]:
    """Return the prompt's messages, with the row's context, history and system message put in."""
    first = next((message for message in asked if message["role"] == "user"), None)
    earlier = read_history(cells.peek("history"))
    if earlier is not None:
        cells.take("history")
    contexts = []
    for name in cells.shape.contexts:
        value = cells.row[name]
        if first is None or (field_key(name) in TEXT and first["content"] in written(value, name)):
            continue  # A text that holds the question is the whole row, already rendered.
        cells.use(name, "context")
        if field_key(cells.shape.columns.get("prompt", "prompt")) == "prompt" and _holds(first["content"], value):
            continue  # A finished prompt often has its parts in columns beside it.
        if turns := as_messages(value):
            earlier = [*(earlier or ()), *turns]
        else:
            passages = value if isinstance(value, list) and all(isinstance(each, str) for each in value) else [value]
            contexts += [written(passage, name) for passage in passages]
    if first and any(contexts):
        parts = [first["content"], *contexts] if cells.shape.context_last else [*contexts, first["content"]]
        first["content"] = "\n\n".join(filter(None, parts))
    own = 1 if asked and asked[0]["role"] == "system" else 0
    messages = [*asked[:own], *unlearned(earlier or []), *asked[own:]]
    if messages and (system := written(cells.take("system"), "system").strip()):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif system not in messages[0]["content"]:
            messages[0]["content"] = f"{system}\n\n{messages[0]['content']}".strip()
    return messages


def _holds(prompt: str, context: Any) -> bool:
    return isinstance(context, str) and " " in context.strip() and clean(context, "context").strip() in prompt


def _variables(cells: _Cells) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if isinstance(given := structure(cells.peek("template")), dict):
        cells.take("template")
        variables |= {key: value for key, value in given.items() if value not in (None, "", [])}
    if isinstance(tools := structure(cells.peek("tools")), list | dict):
        if not isinstance(tools, SharedTools):
            tools = [structure(tool) for tool in (tools if isinstance(tools, list) else [tools])]
        if all(isinstance(tool, dict) for tool in tools):
            cells.take("tools")
            variables |= {"tools": tools} if tools else {}
    return variables
