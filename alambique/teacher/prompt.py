"""Word what a teacher is told before each row, and sort its replies into answers and rejects."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from alambique.backends.answerers import Answerer, Question
from alambique.backends.reasoning import without_reasoning
from alambique.backends.reply import Reply
from alambique.data.files.data_file import is_unicode
from alambique.data.rows.documents import Document
from alambique.data.rows.labels import match_label
from alambique.formatting import first_few
from alambique.task.description import shape_of
from alambique.task.example import Example
from alambique.task.fields import parse_structure
from alambique.task.prompts import Prompt
from alambique.task.spec import NONE, AnswerShape, Tool, read_calls
from alambique.teacher.shots import NearestShots, fixed_shots

MAX_TOKENS = 2048  # A server is asked again with more, if an answer is cut off.
EXAMPLES_FOR_ALL_LABELS = 100  # Fewer examples than this may well lack a label.
NO_THINKING = {"enable_thinking": False}  # This is for the chat template of a model that runs here.
CALL_TOOLS = "Call the tools that the message needs, with only the arguments that it gives. If it needs none, reply []."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    answer: str | None  # It is None if the reply was set aside.
    reply: Reply
    fault: str | None = None


def _agreed(rows: Sequence[Example], declared: AnswerShape) -> AnswerShape:
    """Return the shape that was `declared`, which the rows must agree with."""
    if declared.labels and rows and all(isinstance(parse_structure(row.answer or ""), list) for row in rows):
        several = {"type": "array", "items": {"type": "string", "enum": list(declared.labels)}}
        return replace(declared, kind="json", labels=(), schema=several)
    if declared.labels and any(row.answer == "" for row in rows):
        declared = replace(declared, labels=(*declared.labels, ""))
    for answer, row in {row.answer or "": row for row in rows if declared.labels}.items():
        with row.row.blamed():
            if match_label(answer, declared.labels) is None:
                listed = first_few([f"{label!r:.40}" for label in declared.labels], 8)
                raise ValueError(f"{answer!r:.60} is not among --labels ({listed}). Add it there, or fix the row.")
    return declared


def own_answers(rows: Sequence[Example]) -> list[Example]:
    """Return the rows that the user answered. A teacher that is shown or scored on a teacher's would be flattered."""
    return [row for row in rows if row.answer is not None and row.origin in ("given", "corrected")]


class TeacherPrompt:
    """Holds what the teacher is told before each row. One that takes no instructions gets the row alone."""

    def __init__(
        self, teacher: Answerer, examples: Sequence[Example], system: str | None, declared: AnswerShape | None = None
    ) -> None:
        self.shape = _agreed(examples, declared) if declared else shape_of(examples)
        self.system, self._chats = system, teacher.chats
        self._has_shape = bool(examples or declared)
        self._takes_none = not self.shape.labels and any(row.answer == "" for row in examples)
        if self.shape.labels and not declared and _may_lack_labels(examples):
            told = [system or "", *(text for role, text in examples[0].prompt.turns if role == "system")]
            self.shape = replace(self.shape, more_labels_in="\n".join(told).strip())
        self.shots = fixed_shots(own_answers(examples), self.shape.kind) if self._chats else []
        self._solved = self._as_turns(self.shots)
        self.nearest: NearestShots | None = None  # If it is set, it takes the place of `shots`.
        longest = max((len((row.answer or "").encode()) for row in examples), default=0)
        self.max_tokens = MAX_TOKENS if self._chats or not longest else min(2 * longest + 16, MAX_TOKENS)
        if system and not self._chats:
            log.warning("%s was not trained to take instructions, so --system is not used.", teacher.name)

    @property
    def shown(self) -> Sequence[Example]:
        """Return every example that the teacher may have seen, and so may not be scored on."""
        return [*self.shots, *(self.nearest.examples if self.nearest else ())]

    def _as_turns(self, shots: Sequence[Example]) -> list[tuple[Prompt, str]]:
        return [(replace(row.prompt, bare=False), self.shape.as_reply(self.spelt(row))) for row in shots]

    def spelt(self, row: Example) -> str:
        """Return a row's own answer, with a label as --labels spells it."""
        answer = row.answer or ""
        return match_label(answer, self.shape.labels) or answer if self.shape.is_declared else answer

    def tools_for(self, prompt: Prompt | None) -> Sequence[Tool]:
        """Return the tools that the answer calls, which are none if the examples are answered in words."""
        is_call = self.shape.tools or not self._has_shape or (self.shape.kind == "json" and not self.shape.is_declared)
        return ((prompt and prompt.variables.get("tools")) or self.shape.tools) if is_call else ()

    def question(self, prompt: Prompt) -> Question:
        if not self._chats:
            return Question(prompt)
        own, tools = [text for role, text in prompt.turns[:1] if role == "system"], self.tools_for(prompt)
        task = self.system or ("Answer each message as the examples do." if self.shots else "")
        form = CALL_TOOLS if tools else self.shape.instruction() if self._has_shape else ""
        none = f"Where there is no answer, reply {NONE}." if self._takes_none and not tools else ""
        system = "\n\n".join(dict.fromkeys(filter(None, [*own, task, form, none])))
        messages = [*([{"role": "system", "content": system}] if system else []), *prompt.messages[len(own) :]]
        variables = NO_THINKING | prompt.variables | ({"tools": list(tools)} if tools else {})
        solved = self._as_turns(self.nearest.before(prompt)) if self.nearest else self._solved
        return Question(Prompt.of(Document.of(messages, "chat", variables)), solved)

    def read(self, reply: Reply, prompt: Prompt | None = None) -> Reading:
        text = without_reasoning(reply.text, prompt.text if prompt else "").strip() if self._chats else reply.text
        if reply.refusal or not reply.ended or not text.strip():
            return Reading(None, reply, "refused" if reply.refusal else "empty" if reply.ended else "cut off")
        if self._takes_none and text == NONE:
            return Reading("", reply)
        tools = self.tools_for(prompt)
        answer = read_calls(text, tools, tools == self.shape.tools) if tools else self.shape.read(text)
        if answer is None or not is_unicode(answer) or "\ufffd" in answer:
            return Reading(None, reply, "not one of the labels" if self.shape.labels else "in another shape")
        return Reading(answer, reply)


def _may_lack_labels(examples: Sequence[Example]) -> bool:
    return len(examples) < EXAMPLES_FOR_ALL_LABELS or 1 in Counter(row.answer for row in examples).values()
