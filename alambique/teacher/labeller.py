"""Brief a teacher with instructions and examples, put rows to it, and sort its replies into answers and rejects."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from alambique.backends.answerers import Answerer, Question
from alambique.backends.reply import Reply
from alambique.data.files.data_file import is_unicode
from alambique.files import fingerprint
from alambique.formatting import counted, duration
from alambique.task.example import Example
from alambique.task.fields import leaves
from alambique.task.prompts import Prompt
from alambique.task.spec import AnswerShape
from alambique.teacher.journal import Journal

SHOTS = {"label": 16, "json": 8, "text": 6}
SHOT_CHARS = 6000  # Every request pays for the shots again.
MAX_TOKENS = 2048  # A teacher that reasons spends most of these before it answers.
PROGRESS_SECONDS = 10
FEWEST_TO_TIME = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    answer: str | None  # It is None if the reply was set aside.
    reply: Reply
    fault: str | None = None


def shape_of(rows: Sequence[Example]) -> AnswerShape:
    are_labels = any(row.answer_role == "label" for row in rows)
    return AnswerShape.of([row.answer or "" for row in rows], are_labels, [row.prompt.text for row in rows])


class TeacherPrompt:
    """Holds what the teacher is told before each row. One that takes no instructions gets the row alone."""

    def __init__(self, teacher: Answerer, examples: Sequence[Example], system: str | None) -> None:
        answers = [row.answer or "" for row in examples]
        self.shape = shape_of(examples)
        self._chats = teacher.chats
        self.shots = _choose_shots(examples, self.shape) if self._chats else []
        parts = [system or ("Answer each message as the examples do." if self.shots else "")]
        self.system = "\n\n".join(filter(None, [*parts, self.shape.instruction() if examples else ""]))
        self._solved = [(replace(row.prompt, bare=False), self.shape.as_reply(row.answer or "")) for row in self.shots]
        longest = max((len(answer.encode()) for answer in answers), default=0)
        self.max_tokens = MAX_TOKENS if self._chats or not longest else min(2 * longest + 16, MAX_TOKENS)
        if system and not self._chats:
            log.warning("%s was not trained to take instructions, so --system is not used.", teacher.name)

    def question(self, prompt: Prompt) -> Question:
        if not self._chats:
            return Question(prompt)
        own = [text for role, text in prompt.turns[:1] if role == "system"]
        system = "\n\n".join(filter(None, [*own, self.system]))
        turns = (("system", system), *prompt.turns[len(own) :]) if system else prompt.turns
        return Question(replace(prompt, turns=turns, bare=False), self._solved)

    def read(self, reply: Reply) -> Reading:
        text = reply.text.rpartition("</think>")[2].strip() if self._chats else reply.text
        if reply.refusal or not reply.ended or not text.strip():
            return Reading(None, reply, "refused" if reply.refusal else "empty" if reply.ended else "cut off")
        answer = self.shape.read(text)
        if answer is None or not is_unicode(answer) or "\ufffd" in answer:
            return Reading(None, reply, "not one of the labels" if self.shape.labels else "in another shape")
        return Reading(answer, reply)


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
        if (room := room - len(waiting[best].prompt.text) - len(answers[best])) < 0 and chosen:
            break
        chosen.append(best)
        for part in shown[best]:
            del worth[part]
    return [waiting[index] for index in chosen]


class Labeller:
    """Puts prompts to a teacher through a journal, so that each is paid for once."""

    def __init__(self, teacher: Answerer, prompt: TeacherPrompt, journal: Journal) -> None:
        self.teacher, self.prompt, self.journal = teacher, prompt, journal
        self.asked = self.prompt_tokens = self.completion_tokens = 0
        self.seconds = 0.0

    @property
    def rows_per_second(self) -> float | None:
        return self.journal.rate

    def unanswered(self, prompts: Sequence[Prompt]) -> dict[str, Prompt]:
        return {key: prompt for prompt in prompts if (key := _key(prompt)) not in self.journal.replies}

    def estimate(self, rows: int) -> str:
        """Say what `rows` more rows will take, from the replies so far."""
        replies, rate = self.journal.replies.values(), self.rows_per_second
        tokens = rows * sum(each.prompt_tokens + each.completion_tokens for each in replies) // max(len(replies), 1)
        costs = [duration(rows / rate) if rate else "", f"{tokens:,} tokens" if tokens else ""]
        return f"{counted(rows, 'row')} to label" + (
            f", in about {' and '.join(filter(None, costs))}." if any(costs) else "."
        )

    def ask(self, prompts: Sequence[Prompt]) -> list[Reading]:
        if missing := self.unanswered(prompts):
            self.teacher.prepare()
            self._ask(missing)
        return [self.prompt.read(self.journal.replies[_key(prompt)]) for prompt in prompts]

    def _ask(self, missing: dict[str, Prompt]) -> None:
        told, keys, held = self.prompt, list(missing), dict[str, Reply]()
        questions = list(map(told.question, missing.values()))
        started = shown_at = time.monotonic()
        replies = self.teacher.answer(questions, told.max_tokens, told.shape.reply_schema)
        for done, (index, reply) in enumerate(replies, 1):
            # Refusals before the first answer may come from a wrong setting, and must not stick to their rows.
            held[keys[index]] = reply
            while held and (not reply.refusal or self.journal.replies or done == len(keys) == 1):
                self.journal.add(*held.popitem())
            self.asked += 1
            self.prompt_tokens += reply.prompt_tokens
            self.completion_tokens += reply.completion_tokens
            if (now := time.monotonic()) - shown_at > PROGRESS_SECONDS and done >= FEWEST_TO_TIME:
                rate, shown_at = done / (now - started), now
                tokens, left = self.prompt_tokens + self.completion_tokens, duration((len(keys) - done) / rate)
                log.info("%s", f"{done:,} of {len(keys):,} rows  {rate:,.1f} rows/s  {tokens:,} tokens  {left} left")
        self.journal.replies |= held
        self.seconds += time.monotonic() - started
        if self.asked >= FEWEST_TO_TIME or not self.journal.rate:
            self.journal.note_rate(self.asked / max(self.seconds, 1e-9))


def _key(prompt: Prompt) -> str:
    return fingerprint(prompt.messages)[:32]
