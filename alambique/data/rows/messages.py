"""Read messages as OpenAI, ShareGPT, Anthropic and TRL lay them out, into the one form that chat templates take."""

from collections.abc import Iterator
from typing import Any

from alambique.data.files.header import plain_name
from alambique.data.rows.cells import clean, is_blank, structure, truth, written
from alambique.formatting import first_few

Message = dict[str, Any]  # It has a role, a content that is text, and whatever else the row gave it.

ROLES = {
    **dict.fromkeys(("user", "human", "usuario", "humano", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "assistente", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("system", "sistema", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
    "ferramenta": "tool",
}
ROLE_KEYS = ("role", "from", "papel")
CONTENT_KEYS = ("content", "value", "conteudo", "text", "texto", "parts")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "raciocinio")
LEARN_KEYS = ("weight", "train", "training", "loss", "loss_mask", "step_loss_mask", "learn")
TEXT_PARTS = ("text", "input_text", "output_text")
NOT_LEARNED = {"weight": 0}
LEARNED_BLANK = {"weight": 1}  # It marks an empty answer that means "none".


def as_messages(cell: Any) -> list[Message] | None:
    """Return the messages that a cell holds, or None if it holds something else."""
    if isinstance(cell, str) and not (cell.startswith("[{") and ("role" in cell or "from" in cell)):
        return None
    value = structure(cell)
    value = [value] if isinstance(value, dict) else value
    return read_messages(value) if isinstance(value, list) and value and _is_message(value[0]) else None


def _is_message(value: Any) -> bool:
    cells = {plain_name(str(key)): cell for key, cell in value.items()} if isinstance(value, dict) else {}
    speaks = any(plain_name(str(cells[key])) in ROLES for key in ROLE_KEYS if key in cells)
    return speaks and not cells.keys().isdisjoint((*CONTENT_KEYS, "tool_calls"))


def read_messages(cell: Any) -> list[Message]:
    value = structure(cell)
    if is_blank(value):
        return []
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise ValueError('a conversation must be a list of {"role": …, "content": …}.')
    return [message for given in value for message in _read(given)]


def read_history(cell: Any) -> list[Message] | None:
    """Return earlier turns, given as messages or as [question, answer] pairs, or None if the cell is neither."""
    value = structure(cell)
    if isinstance(value, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        roles = ("user", "assistant")
        return read_messages([{"role": r, "content": c} for pair in value for r, c in zip(roles, pair, strict=True)])
    return as_messages(value)


def is_learned(message: Message) -> bool:
    said = message["content"] or message.get("tool_calls") or message.get("reasoning_content")
    return message["role"] == "assistant" and bool(message.get("weight", said))


def unlearned(messages: list[Message]) -> list[Message]:
    return [message | NOT_LEARNED if message["role"] == "assistant" else message for message in messages]


def _read(given: dict[Any, Any]) -> Iterator[Message]:
    cells = {plain_name(str(key)): value for key, value in given.items()}
    has_content = not cells.keys().isdisjoint(CONTENT_KEYS)
    speaker, content, reasoning = (_pop(cells, keys) for keys in (ROLE_KEYS, CONTENT_KEYS, REASONING_KEYS))
    if (role := ROLES.get(plain_name(str(speaker)))) is None:
        raise ValueError(f"unknown role {speaker!r:.40}. Use system, user, assistant or tool.")
    calls = _pop(cells, ("tool_calls", "function_call"))
    if plain_name(speaker).endswith("_call") and not calls:
        calls, content = content, None
    if not (has_content or calls or reasoning):
        raise ValueError(f'a message has no "content" (found: {first_few(list(map(str, given)))}).')
    marks = [cells.pop(key, None) for key in LEARN_KEYS]
    skipped = any(mark in (0, "0") or truth(mark) is False for mark in marks) or truth(cells.pop("masked", None))
    calls = structure(calls) or []
    calls, thoughts, texts = list(calls) if isinstance(calls, list) else [calls], [reasoning], []
    # What a tool returns may be any list, such as one of files, so only typed text makes it a list of parts.
    for kind, part in _parts(content) if role != "tool" or are_parts(content) else [("text", {"text": content})]:
        if kind in TEXT_PARTS:
            texts.append(part.get("text", part.get("content")))
        elif kind in REASONING_KEYS:
            thoughts.append(part.get(kind) or part.get("text"))
        elif kind == "tool_use":
            calls.append(part)
        elif kind == "tool_result":
            yield from _read({"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")})
            role = "" if role == "user" else role
        else:
            raise ValueError(f'a message has a part of type "{kind:.40}", and only text is learned. Remove the part.')
    text = clean("".join(t if isinstance(t, str) else written(t, "content") for t in texts), "content").strip()
    if not (role or text):
        return
    # Parquet gives each message the keys of all messages, with None for those that it lacks.
    others = {str(key): value for key, value in given.items() if plain_name(str(key)) in cells and value is not None}
    message = {"role": role or "user", "content": text} | others
    if thought := "".join(written(each, "reasoning") for each in thoughts).strip():
        message["reasoning_content"] = thought
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    yield message | NOT_LEARNED if skipped and role == "assistant" else message


def _pop(cells: dict[str, Any], keys: tuple[str, ...]) -> Any:
    values = [cells.pop(key) for key in keys if key in cells]
    return next((value for value in values if value is not None and value != ""), None)


def _parts(content: Any) -> list[tuple[str, dict[str, Any]]]:
    """Return the (type, part) pairs of a content. One that is not a list of parts is a single text."""
    if isinstance(content, list) and all(_is_part(part) for part in content):
        return [(str(part.get("type") or "text"), part) for part in content]
    return [("text", {"text": content})]


def are_parts(cell: Any) -> bool:
    """Say whether a cell is a content given as parts, one of them a typed text, and not some other list."""
    return isinstance(cell, list) and all(map(_is_part, cell)) and any(part.get("type") in TEXT_PARTS for part in cell)


def _is_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    kind = str(part.get("type"))
    media = any(word in kind for word in ("image", "audio", "video", "file", "document", "refusal", "redacted"))
    return media or kind in (*TEXT_PARTS, *REASONING_KEYS, "tool_use", "tool_result") or part.keys() == {"text"}


def _call(call: Any) -> dict[str, Any]:
    """Return a tool call with its arguments as an object, since templates would escape a string a second time."""
    call = structure(call)
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f'the tool call {call!r:.60} has no name. Write it as {{"name": …, "arguments": {{…}}}}.')
    arguments = structure(_pop(dict(function), ("arguments", "parameters", "input"))) or {}
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
