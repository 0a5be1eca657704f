"""Map a row's columns to roles, for every command. Names are English or Portuguese, and `--column` overrides them.

Within each list of names, an earlier one wins. A ValueError says what is missing or ambiguous, and which flag to add.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, Literal

from alambique.data.files.header import (
    IDENTIFIER,
    Header,
    Named,
    ambiguous,
    field_key,
    flag,
    found,
    header_of,
    likely_texts,
    possible_texts,
)

Kind = Literal["text", "pair", "instruction", "chat"]

TEXT = ("text", "texto", "content", "conteudo", "body", "corpo", "document", "documento")
MESSAGES = ("messages", "conversations", "conversation", "mensagens", "conversa")
INSTRUCTION = ("instruction", "instrucao")
QUESTION = ("question", "pergunta", "enunciado", "questao", "problem", "problema", "query")
INPUT = ("input", "entrada", "inputs")
PROMPT = ("prompt", *INSTRUCTION, *QUESTION, *INPUT)
CHOSEN = ("chosen", "escolhida", "chosenresponse")
ANY_OF = ("answers", "respostas")
ANSWER = (
    *("completion", "answer", "resposta", "response", "output", "saida", "target", "targets"),
    *("solution", "solucao", "gabarito", *CHOSEN, *ANY_OF),
)
CONTEXT = ("context", "contexto", "passage", "trecho")
LABEL = ("label", "rotulo", "gold", "labels", "rotulos")
CLASS = ("intent", "intencao", "category", "categoria", "class", "classe")
OPTIONS = ("options", "choices", "opcoes", "alternatives", "alternativas", "endings")
BESIDE_A_PROMPT = {
    "system": ("system", "sistema", "systemprompt", "systemmessage"),
    "history": ("history", "historico", "chathistory"),
    "reasoning": ("reasoning", "reasoningcontent", "thinking", "raciocinio", "thought", "cot", "complexcot"),
    "tools": ("tools", "functions", "ferramentas"),
    "template": ("chattemplatekwargs",),
    "label": ("ktotag", "weight", "train", "label"),  # It may mark the row as not to be learned.
}
ORIGIN, SPANS = "answer_origin", "answer_spans"  # These describe an answer, and are never an input or an answer.
IDENTIFIERS = ("id", "idx", "index", "uuid", "url", "language", "lang", "idioma")
# SHAPES win over a column of plain text, and LATER_SHAPES lose to one.
SHAPES = (("prompt", "completion"), ("instruction", "output"), ("instruction", "response"))
LATER_SHAPES = (("prompt", "response"), ("question", "answer"), ("pergunta", "resposta"))
# A decision's state is its text. Rows that `label` wrote keep their input's names, so any prompt's name will do last.
STATE = ("state", "text", "texto", "context", "sentence", "utterance", "estado")
LATER_STATE = (*TEXT, "prompt", *INPUT, *CONTEXT, *MESSAGES)
BESIDE_A_STATE = {
    "options": OPTIONS,
    "votes": ("votes", "distribution", "votos"),
    "probabilities": ("probabilities", "probs"),
}
NEVER_A_TEXT = frozenset(
    chain(ANSWER, LABEL, CLASS, CONTEXT, IDENTIFIERS, *BESIDE_A_PROMPT.values(), *BESIDE_A_STATE.values())
) | {field_key(ORIGIN), field_key(SPANS)}
NO_TEXT = 'Put the text in a column called "text".'


@dataclass(frozen=True)
class Shape:
    """Says how a row becomes a document. `columns` maps a role to its column."""

    kind: Kind
    columns: dict[str, str]
    contexts: tuple[str, ...] = ()
    context_last: bool = False  # Alpaca puts its input after the instruction.


def shape_of(row: Mapping[str, Any], named: Named | None, field: str | None = None, asking: bool = False) -> Shape:
    """Return the shape of a row. With `asking` it is never plain text, and it may lack an answer."""
    pairs = tuple(named.items()) if named else ()
    if shape := _shape(tuple(row), pairs, field, asking):
        return shape
    header = header_of(tuple(row), pairs)
    if not field and (asking or header.has("completion") or header.given("completion", "answer")):
        if len(texts := _unknown_texts(row, header)) > 1:
            raise ambiguous("text", texts)
        if texts and (shape := _shape(tuple(row), (*pairs, ("text", texts[0])), None, True)):
            return shape
    raise ValueError(_no_shape(row, header, asking))


def _unknown_texts(row: Mapping[str, Any], header: Header) -> list[str]:
    """Return the columns that could hold the text of a row that has no known name for it, the likeliest first."""
    others = header.every(dict.fromkeys(key for key in map(field_key, row) if key not in NEVER_A_TEXT))
    return (
        others
        if len(others) == 1 and not IDENTIFIER.search(others[0])
        else likely_texts({name: row[name] for name in others})
    )


def is_header(names: Sequence[str], named: Named | None, field: str | None = None, asking: bool = False) -> bool:
    try:
        return _shape(tuple(names), tuple(named.items()) if named else (), field, asking) is not None
    except ValueError:
        return False


@lru_cache(maxsize=1024)
def _shape(names: tuple[str, ...], pairs: tuple[tuple[str, str], ...], field: str | None, asking: bool) -> Shape | None:
    if field:
        role = "messages" if field_key(field) in MESSAGES else "text"
        header = Header(names, {role: field})
        column = str(header.given(role))
        return _with_prompt(header, "chat", column, None) if role == "messages" else Shape("text", {"text": column})
    header = Header(names, dict(pairs))
    asked = header.given("messages", "prompt", "question")
    # Rows that `label` wrote have their answer in `completion`, whatever column held the examples' answers.
    answer = header.given("completion", "answer", required=not (asking or header.has("completion")))
    answered = bool(header.named.keys() & {"completion", "answer"})
    if not asked and (text := header.given("text")):
        if not (asking or answered or (header.has("completion") and not header.has("prompt"))):
            return Shape("text", {"text": text})
        asked = text
    if not (asked or (answered and header.every(PROMPT))) and (messages := header.first("messages", MESSAGES)):
        return _with_prompt(header, "chat", messages, answer or header.first("completion", ("completion", *CHOSEN)))
    if not (asked or answered):
        text = None if asking else header.first("text", TEXT)
        shapes = SHAPES if text or header.has("completion") else (*SHAPES, *LATER_SHAPES)
        if shape := next((shape for shape in shapes if header.has(*shape)), None):
            asked, answer = header.first("prompt", shape[:1]), header.first("completion", ("completion", shape[1]))
        elif text and not header.has("completion"):
            return Shape("text", {"text": text})
    asked = asked or header.first("prompt", (*PROMPT, *TEXT))
    if "messages" in header.named:
        return _with_prompt(header, "chat", str(asked), answer or header.first("completion", ("completion", *CHOSEN)))
    answer = answer or header.first("completion", ANSWER)
    if not asked and (chosen := header.first("completion", CHOSEN)):
        return Shape("chat", {"completion": chosen})  # The chosen answer comes with its whole conversation.
    if not (asked and (answer or asking)):
        return None
    return _with_prompt(header, _kind(header, asked, answer), asked, answer)


def _kind(header: Header, asked: str, answer: str | None) -> Kind:
    """Return `pair` for a prompt or a text with a completion, as the columns are called or were named."""
    roles = {header.given(role, required=False): role for role in header.named}
    completes = header.has("completion") or bool(answer and roles.get(answer) == "completion")
    return "pair" if completes and roles.get(asked, field_key(asked)) in ("prompt", *TEXT) else "instruction"


def _with_prompt(header: Header, kind: Kind, asked: str, answer: str | None) -> Shape:
    key = field_key(asked)
    columns = {"messages" if kind == "chat" else "prompt": asked, "completion": answer}
    columns |= {role: header.pick(role, keys, required=False) for role, keys in BESIDE_A_PROMPT.items()}
    if answer and field_key(answer) != "completion":
        columns["fallback"] = header.first("completion", ["completion"])
    if key in TEXT and "label" not in header.named:
        columns["label"] = None  # Beside a text, a label is its class.
    if "context" in header.named:
        contexts = list(filter(None, [header.given("context", required=False)]))
    else:
        contexts = header.every(CONTEXT if kind == "chat" or key in INPUT else (*INPUT, *CONTEXT))
        contexts = contexts or (header.every(TEXT)[:1] if key in QUESTION else [])
    if header.named.keys() & {"prompt", "question"} and "text" in header.named:
        contexts.append(str(header.given("text")))
    filled = {role: name for role, name in columns.items() if name}
    return Shape(kind, filled, tuple(name for name in contexts if name != asked), key in INSTRUCTION)


def _no_shape(row: Mapping[str, Any], header: Header, asking: bool) -> str:
    others = {name: cell for name, cell in row.items() if field_key(name) not in LABEL}
    if not (texts := likely_texts(others) or possible_texts(others)):
        return f'no "{"prompt" if asking else "text"}" field {found(row)}, and no other holds words. {NO_TEXT}'
    setting = "" if asking else f"--set data.field={shlex.quote(texts[0][:40])}, or with "
    plain = f"Name the field with {setting}{flag('text', texts[0])}."
    partners = dict((*SHAPES, *LATER_SHAPES, ("input", "output"))[::-1])
    partners |= {answer: asked for asked, answer in partners.items()}
    if half := next((key for key in partners if header.has(key)), None):
        plain = (
            f'For answers, "{half}" needs "{partners[half]}" beside it. For plain text, add {flag("text", texts[0])}.'
        )
    if len(texts) > 1 and not asking:
        asked, answer = (name for name in row if name in texts[:2])
        plain += (
            f" To learn one column as the answer to another, add {flag('question', asked)} {flag('answer', answer)}."
        )
    return f'no "{"prompt" if asking else "text"}" field {found(row)}. {plain}'


def decision_columns(row: Mapping[str, Any], named: Named | None = None, scored: bool = False) -> dict[str, str]:
    """Return the column of each role of a decision. A `fallback` holds the label where the named column has none.

    A row that is `scored` must have a label, so any answer's name will do last, as it does for `distill`.
    """
    header = Header(row, named)
    columns = {role: header.pick(role, keys) for role, keys in BESIDE_A_STATE.items()}
    state, context = header.given("text", "prompt", "messages"), header.given("context")
    if not (state or context) and header.has("state") and (texts := header.every(("text", "texto"))):
        raise ambiguous("text", [texts[0], *header.every(["state"])])  # Beside a text, it may be Texas.
    state = state or header.first("text", STATE)
    question = header.pick("question", ("question", "pergunta", "query") if state else (*QUESTION, *INSTRUCTION))
    state = state or header.first("text", LATER_STATE)
    roles = "label", "answer", "completion"
    label = header.given(*roles, required=not header.has("label") and not columns["probabilities"])
    label = label or header.first("label", LABEL) or _class_column(header, bool(question), bool(columns["options"]))
    if scored and not (label or columns["votes"] or columns["probabilities"]):
        label = header.first("label", ANSWER)
    if not (state or context or question):
        texts = _unknown_texts(row, header)
        if len(texts) != 1:
            raise ValueError(f'no "text", "state" or "question" field {found(row)}. {_flags(row, texts, label)}')
        state = texts[0]
    if state and "text" not in header.named and not (question or columns["options"]):
        _check_not_a_place(row, state, {*columns.values(), label})
    columns |= {"text": state, "context": context, "question": question, "label": label}
    columns["fallback"] = header.first("label", ["label"]) if header.named.keys() & set(roles) else None
    return {role: name for role, name in columns.items() if name}


def _check_not_a_place(row: Mapping[str, Any], state: str, taken: set[str | None]) -> None:
    """Refuse a column called `state` that holds a word or two, such as "São Paulo", beside one of sentences."""
    if field_key(state) in ("state", "estado") and isinstance(row[state], str) and len(row[state].split()) < 5:
        longer = (name for name in likely_texts(row) if len(row[name]) > len(row[state]) and " " in row[name].strip())
        if text := next((name for name in longer if name not in taken), None):
            raise ambiguous("text", [text, state])


def is_decision_header(names: Sequence[str], named: Named | None) -> bool:
    return Header(names, named).offers((*STATE, *LATER_STATE, *QUESTION, *INSTRUCTION), "text", "prompt", "question")


def _class_column(header: Header, asks: bool, offers: bool) -> str | None:
    """Return the label's column where none is called `label`. An answer is the label if the row offers options."""
    answers, classes = header.every(("answer", "resposta", "gabarito")), header.every(CLASS)
    candidates = (answers or classes) if offers else [*answers, *classes] if asks else (classes or answers)
    if len(candidates) > 1:
        raise ambiguous("label", candidates)
    return candidates[0] if candidates else None


def _flags(row: Mapping[str, Any], texts: list[str], label: str | None) -> str:
    if not texts:
        return NO_TEXT
    text, *others = texts
    if label or not others:
        both = f" To read both as one input, add {flag('text', text)} {flag('text', others[0])}." if others else ""
        return f"Name it with {' or '.join(flag('text', name) for name in [text, *others[:3]])}.{both}"
    return f"Name the columns, as in {flag('text', text)} {flag('label', max(others, key=list(row).index))}."
