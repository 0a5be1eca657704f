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
from alambique.files import fingerprint
from alambique.formatting import first_few
from alambique.task.description import shape_of
from alambique.task.example import Example
from alambique.task.fields import leaves, parse_structure
from alambique.task.prompts import Prompt
from alambique.task.spec import NONE, AnswerShape, Tool, read_calls

SHOTS = {"label": 16, "json": 8, "text": 6}
SHOT_CHARS = 6000  # Every request pays for the shots again.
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


def input_of(prompt: Prompt) -> str:
    """Return what the prompt says, without the system turn and the tools that many rows share."""
    return "\n\n".join(text for role, text in prompt.turns if role != "system")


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
        self.shots = _choose_shots(own_answers(examples), self.shape) if self._chats else []
        self._solved = [(replace(row.prompt, bare=False), self.shape.as_reply(self.spelt(row))) for row in self.shots]
        longest = max((len((row.answer or "").encode()) for row in examples), default=0)
        self.max_tokens = MAX_TOKENS if self._chats or not longest else min(2 * longest + 16, MAX_TOKENS)
        if system and not self._chats:
            log.warning("%s was not trained to take instructions, so --system is not used.", teacher.name)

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
        return Question(Prompt.of(Document.of(messages, "chat", variables)), self._solved)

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


def _choose_shots(examples: Sequence[Example], shape: AnswerShape) -> list[Example]:
    """Choose up to half of the examples, each showing as much as it can that the ones before did not."""
    waiting = sorted(examples, key=lambda row: fingerprint(row.prompt.text))[:1000]
    answers = [row.answer or "" for row in waiting]
    shown = [{answer} | {(leaf.path, repr(leaf.value)) for leaf in leaves(answer)} for answer in answers]
    worth, chosen, room = Counter(part for parts in shown for part in parts), list[int](), SHOT_CHARS
    while len(chosen) < min(SHOTS[shape.kind], (len(waiting) + 1) // 2):
        best = max(
            (i for i in range(len(waiting)) if i not in chosen), key=lambda i: sum(map(worth.__getitem__, shown[i]))
        )
        if (room := room - len(input_of(waiting[best].prompt)) - len(answers[best])) < 0 and chosen:
            break
        chosen.append(best)
        for part in shown[best]:
            del worth[part]
    return [waiting[index] for index in chosen]
