"""Read rows as the first release did, for the runs that it began, so that they go on as they began.

Nothing here may change. New runs, and every other command, use `columns` and `documents`.
"""

import json
from collections.abc import Mapping
from typing import Any

from alambique.data.files.header import found, plain_name
from alambique.data.rows.cells import clean
from alambique.data.rows.documents import Document
from alambique.data.rows.messages import ROLES

CHATS = ("messages", "conversations", "conversation", "mensagens")
TEXTS = ("text", "texto", "content", "conteudo", "body", "corpo", "document", "documento")
SHAPES = (
    *((name,) for name in CHATS),
    *(("prompt", "completion"), ("instruction", "output"), ("instruction", "response")),
    *((name,) for name in TEXTS),
    *(("prompt", "response"), ("question", "answer"), ("pergunta", "resposta")),
)
DECISION = {
    "text": ("state", "text", "estado", "texto", "context", "sentence", "utterance"),
    "question": ("question", "pergunta", "query"),
    "options": ("options", "choices", "opcoes"),
    "label": ("label", "answer", "gold", "intent", "category", "class", "rotulo", "resposta", "categoria", "classe"),
    "votes": ("votes", "distribution", "votos"),
    "probabilities": ("probabilities", "probs"),
}


def is_format_1(summary: Mapping[str, Any]) -> bool:
    """Say whether a run reads its rows with this module."""
    return "reading" not in summary


def to_document(row: Any, field: str | None) -> Document:
    if not isinstance(row, dict):
        return Document(clean(row, "text"))
    cells = {plain_name(name): value for name, value in row.items()}
    used = next((shape for shape in ([(plain_name(field),)] if field else SHAPES) if cells.keys() >= set(shape)), None)
    if not used:
        raise ValueError(f'no "{field or "text"}" field {found(row)}. Fix or remove the row.')
    first = cells[used[0]]
    if len(used) == 1:
        return _chat(first) if used[0] in CHATS or isinstance(first, list) else Document(clean(first, used[0]))
    if isinstance(first, list) and isinstance(cells[used[1]], list):
        return _chat(first + cells[used[1]])
    beside = ("input", "context") if used[0] == "instruction" else ()
    prompt, answer, *inputs = (clean(cells.get(name), name) for name in (*used, *beside))
    turns = ("user", "\n\n".join(filter(None, [prompt, *inputs]))), ("assistant", answer)
    return Document("", turns, "pair" if used[1] == "completion" else "instruction") if answer else Document()


def _chat(messages: Any) -> Document:
    messages = json.loads(messages) if isinstance(messages, str) and messages.startswith("[") else messages or []
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError('a conversation must be a list of {"role": …, "content": …}.')
    turns = []
    for message in messages:
        cells = {plain_name(name): value for name, value in message.items()}
        if (role := plain_name(str(cells.get("role") or cells.get("from")))) not in ROLES:
            raise ValueError(f"unknown role {role!r:.40}. Use system, user or assistant.")
        turns.append((ROLES[role], clean(cells.get("content") or cells.get("value"), "content").strip()))
    return Document("", tuple(turns), "chat") if turns else Document()


def decision_columns(row: Mapping[str, Any], field: str | None) -> dict[str, str]:
    present = {plain_name(name): name for name in reversed(list(row))}
    known = DECISION | ({"text": (plain_name(field),)} if field else {})
    return {role: present[name] for role, names in known.items() for name in reversed(names) if name in present}
