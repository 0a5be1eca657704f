"""Word the requests for new inputs, varied by label, tool or field, length and style, and read their replies."""

import json
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from alambique.backends.answerers import Question
from alambique.backends.dialect import ANY_OBJECT, tools_in_words
from alambique.backends.reasoning import without_reasoning
from alambique.backends.reply import Reply
from alambique.data.files.data_file import is_unicode
from alambique.data.rows.documents import Document
from alambique.formatting import counted
from alambique.task.example import Example
from alambique.task.matching import first_json
from alambique.task.prompts import Prompt
from alambique.task.schemas import Schema, object_schema
from alambique.task.spec import function_of, in_plain_words
from alambique.teacher.prompt import NO_THINKING, TeacherPrompt
from alambique.teacher.shots import input_of

INPUTS_PER_REQUEST, BYTES_PER_REQUEST = 8, 3000
USUAL_BYTES, SPARE_TOKENS = 300, 32
SHOWN, SHOWN_FOR_STYLE, SHOWN_CHARS = 5, 2, 1500
TEMPERATURE = 0.9
LENGTHS = ("about as long as the real ones", "shorter than most real ones", "longer than most real ones")
STYLES = (
    "in the style of the real ones", "in plain, everyday words", "terse, as if typed in a hurry", "polite and formal",
    "with specific names, places and numbers", "in words that the real ones do not use", "indirect, but clear",
)  # fmt: skip


@dataclass(frozen=True)
class Draft:
    target: str
    text: str
    answer: str  # The input was written to have this answer.


class WritingPrompt:
    """Holds what the teacher is told of the task, and of the rows that it is to write more of."""

    def __init__(self, task: TeacherPrompt, like: Sequence[Example]) -> None:
        self._task, self._like, self._labels = task, like, task.shape.labels
        self.model = like[0].prompt if like else Prompt((("user", ""),), bare=True)  # New rows are laid out as it is.
        self.targets = _targets(task, self.model)
        length = median([len((input_of(row.prompt) + (row.answer or "")).encode()) for row in like] or [USUAL_BYTES])
        self.per_request = max(1, min(INPUTS_PER_REQUEST, int(BYTES_PER_REQUEST / length)))
        # A token for each byte is ample. A small teacher that repeats itself would use up any larger limit.
        self.max_tokens = int(self.per_request * (length + SPARE_TOKENS))

    @property
    def schema(self) -> Schema:
        texts = {
            "type": "array",
            "items": {"type": "string"},
            "minItems": self.per_request,
            "maxItems": self.per_request,
        }
        return object_schema({"inputs": texts}) if self._labels else ANY_OBJECT

    def question(self, target: str, number: int, seed: str, hard: Sequence[str]) -> Question:
        """Return the `number`th request for a target. `hard` are inputs of it that a student gets wrong."""
        rng, task = random.Random(f"{seed} {target} {number}"), self._task
        same = [row for row in self._like if not self._labels or task.spelt(row) == target]
        # A small teacher copies what it is shown, so rows of other labels serve only where this one has none.
        shown = rng.sample(pool := same or list(self._like), min(SHOWN if same else SHOWN_FOR_STYLE, len(pool)))
        tools = task.tools_for(self.model)
        form = tools_in_words(tools) if tools else "" if task.shape.kind != "json" else task.shape.instruction()
        layout = '{"inputs": ["..."]}' if self._labels else '{"rows": [{"input": "...", "answer": ...}]}'
        parts = [
            "You write inputs to train a model on a task.",
            _section("The task", [*(text for role, text in self.model.turns if role == "system"), task.system or ""]),
            _section("The labels", [", ".join(self._labels)]),
            _section("How that model is told to answer", [form]),
            _section("Real inputs" if same else "Real inputs, whose labels may differ", map(self._shown, shown)),
            _section("The model gets inputs like these wrong", map(_quoted, rng.sample(hard, min(SHOWN, len(hard))))),
            f"This is set {number}. Write {counted(self.per_request, 'new input')}{self.targets[target]}. "
            f"Make them {rng.choice(LENGTHS)}, {rng.choice(STYLES)}, and unlike each other. "
            f"Write in the language of the {'real inputs' if shown else 'task'}.",
            # A small teacher that has just read every label writes one input for each.
            f"Every one of them must be a case of: {in_plain_words(target)}." if self._labels else "",
            f"Reply with JSON only, as {layout}",
        ]
        message = {"role": "user", "content": "\n\n".join(filter(None, parts))}
        return Question(Prompt.of(Document.of([message], "chat", NO_THINKING)), temperature=TEMPERATURE)

    def _shown(self, row: Example) -> str:
        text = _quoted(input_of(row.prompt))
        return text if self._labels or row.answer is None else f"{text} -> {row.answer:.{SHOWN_CHARS}}"

    def read(self, target: str, reply: Reply) -> Iterator[Draft]:
        value = first_json(without_reasoning(reply.text)) if reply.ended and not reply.refusal else None
        lists = (each for each in (value.values() if isinstance(value, dict) else [value]) if isinstance(each, list))
        for item in next(lists, [])[: self.per_request]:
            text, said = (item.get("input"), item.get("answer", "")) if isinstance(item, dict) else (item, "")
            said = said if isinstance(said, str) else json.dumps(said, ensure_ascii=False)
            answer = target if self._labels else self._task.read(Reply(said, True), self.model).answer
            is_text = (
                isinstance(text, str) and any(map(str.isalnum, text)) and is_unicode(text) and "\ufffd" not in text
            )
            if is_text and answer is not None:
                yield Draft(target, str(text).strip(), answer)


def _targets(prompt: TeacherPrompt, model: Prompt) -> dict[str, str]:
    """Return what the inputs are varied by, each with the words that ask for it."""
    shape = prompt.shape
    if shape.labels:
        meanings = {label: f" ({text})" for label, text in shape.descriptions.items()}
        return {label: f" whose label is {_quoted(label)}{meanings.get(label, '')}" for label in shape.labels}
    if tools := prompt.tools_for(model):
        names = [function_of(tool)["name"] for tool in tools]
        return {name: f" that need the tool {name}" for name in names} | {"": " that need no tool"}
    schema: dict[str, Any] = shape.schema or {}
    fields = schema.get("properties", {})
    targets = {"": ""} | {name: f" whose answer has a value for {_quoted(name)}" for name in fields}
    for name, inner in fields.items():
        for value in inner.get("enum", ()) if isinstance(inner, dict) else ():
            targets[f"{name}={value}"] = f" whose answer has {_quoted(value)} for {_quoted(name)}"
    return targets


def _section(title: str, lines: Iterable[str]) -> str:
    body = "\n".join(filter(None, lines))
    return body and f"{title}:\n{body}"


def _quoted(value: Any) -> str:
    return json.dumps(value[:SHOWN_CHARS] if isinstance(value, str) else value, ensure_ascii=False)
