"""Put rows to a teacher through a journal, within a budget of requests, and stop if its replies are of no use."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence

from alambique.backends.answerers import Answerer, Question, Schema, ServedModel
from alambique.backends.reply import Reply
from alambique.backends.requests import Budget
from alambique.errors import AlambiqueError
from alambique.files import fingerprint
from alambique.formatting import counted, duration
from alambique.task.example import Example
from alambique.task.prompts import Prompt
from alambique.teacher.journal import Journal
from alambique.teacher.prompt import Reading, TeacherPrompt

PROGRESS_SECONDS = 10
FEWEST_TO_TIME = 8
FIRST_BATCH, LARGEST_BATCH = 16, 1024  # Replies are checked after each batch, so a useless teacher costs little.
NOT_ASKED = Reading(None, Reply("", True, refusal="--max-requests was reached.", failed=True), "not asked")
ADVICE = {
    "cut off": "Give it more room with --request max_tokens=N, or a teacher that does not reason.",
    "refused": "Fix that, or choose another teacher.",
}

log = logging.getLogger(__name__)


class Labeller:
    """Puts prompts to a teacher through a journal, so that each is paid for once."""

    def __init__(self, teacher: Answerer, prompt: TeacherPrompt, journal: Journal, budget: Budget) -> None:
        self.teacher, self.prompt, self.journal, self.budget = teacher, prompt, journal, budget
        self.asked = self.prompt_tokens = self.completion_tokens = 0
        self.seconds, self._shown_at = 0.0, time.monotonic()
        self._failed: dict[str, Reply] = {}  # A server's errors may pass, so they last only as long as this run.

    @property
    def rows_per_second(self) -> float | None:
        return self.journal.rate

    def unanswered(self, prompts: Sequence[Prompt]) -> dict[str, Prompt]:
        return {key: prompt for prompt in prompts if self._reply(key := key_of(prompt)) is None}

    def with_replies(self, rows: Sequence[Example]) -> list[Example]:
        """Return the rows that need no request: those that have an answer, or that were asked about."""
        return [row for row in rows if row.answer is not None or self._reply(key_of(row.prompt))]

    def cost(self, requests: int) -> str:
        """Say what so many more requests will take, from the replies so far, as a phrase that may be empty."""
        replies, rate = self.journal.replies.values(), self.rows_per_second
        tokens = requests * sum(each.prompt_tokens + each.completion_tokens for each in replies) // max(len(replies), 1)
        costs = [duration(requests / rate) if rate else "", f"{tokens:,} tokens" if tokens else ""]
        return f", in about {' and '.join(filter(None, costs))}" if any(costs) else ""

    def ask(self, prompts: Sequence[Prompt], expects_faults: bool = False) -> list[Reading]:
        """Return a reading for each prompt. One that the budget did not reach is NOT_ASKED."""
        missing = self.unanswered(prompts)
        keys, done = list(missing), 0
        for batch in _batches(keys):
            questions = {key: self.prompt.question(missing[key]) for key in batch}
            self._send(questions, self.prompt.shape.reply_schema, self.prompt.max_tokens, len(keys) - done)
            if (done := done + len(batch)) < len(keys) and not expects_faults:
                self.check_batch([self._reading(missing[key]) for key in batch])
        return list(map(self._reading, prompts))

    def ask_freely(self, questions: Sequence[Question], schema: Schema | None, max_tokens: int) -> list[Reply]:
        """Return the replies to questions that are not rows of the task. They are journalled all the same."""
        keys = [key_of(question.prompt) for question in questions]
        missing = {key: question for key, question in zip(keys, questions, strict=True) if self._reply(key) is None}
        self._send(missing, schema, max_tokens, len(missing))
        return [self._reply(key) or NOT_ASKED.reply for key in keys]

    def _reply(self, key: str) -> Reply | None:
        return self.journal.replies.get(key) or self._failed.get(key)

    def _reading(self, prompt: Prompt) -> Reading:
        reply = self._reply(key_of(prompt))
        return self.prompt.read(reply, prompt) if reply else NOT_ASKED

    def check_batch(self, readings: list[Reading]) -> None:
        """Raise if all these replies were paid for, and none can be used."""
        # Rows that fail on every run must not stop every run, so they count only while the journal holds nothing.
        paid = [each for each in readings if not each.reply.failed or each.reply.prompt_tokens]
        if len(paid) == len(readings) and not (self.journal.replies and any(each.reply.failed for each in paid)):
            check_some_usable(paid)

    def _send(self, questions: Mapping[str, Question], schema: Schema | None, max_tokens: int, left: int) -> None:
        """Ask as many questions as the budget allows. `left` counts these and those that will follow."""
        if not (keys := list(questions)[: self.budget.left]):
            return
        self.teacher.prepare()
        started, before = time.monotonic(), self.seconds
        try:
            replies = self.teacher.answer([questions[key] for key in keys], max_tokens, schema)
            for done, (index, reply) in enumerate(replies, 1):
                self._keep(keys[index], reply)
                self.seconds = before + time.monotonic() - started
                self._show_progress(left - done)
        finally:
            self.journal.note_sent(self.budget.sent)
        if self.asked >= FEWEST_TO_TIME or (self.asked and not self.journal.rate):
            self.journal.note_rate(self.asked / max(self.seconds, 1e-9))

    def _keep(self, key: str, reply: Reply) -> None:
        if not isinstance(self.teacher, ServedModel):  # That one counts its own requests, since it retries.
            self.budget.spend()
        if reply.failed:
            self._failed[key] = reply
        else:
            self.journal.add(key, reply, self.budget.sent)
        self.asked += 1
        self.prompt_tokens += reply.prompt_tokens
        self.completion_tokens += reply.completion_tokens

    def _show_progress(self, left: int) -> None:
        if (now := time.monotonic()) - self._shown_at > PROGRESS_SECONDS:
            self._shown_at, rate = now, self.asked / max(self.seconds, 1e-9)
            left = left if self.budget.left is None else min(left, self.budget.left)
            tokens = self.prompt_tokens + self.completion_tokens
            so_far = f"{counted(self.asked, 'answer')}  {rate:,.1f} a second  {tokens:,} tokens"
            log.info("%s", f"{so_far}  {left:,} to go in {duration(left / rate)}")


def check_some_usable(readings: Sequence[Reading]) -> None:
    """Raise if the teacher was asked, and gave no answer at all."""
    asked = [each for each in readings if each is not NOT_ASKED]
    if asked and all(each.fault for each in asked):
        first = asked[0]
        advice = ADVICE.get(first.fault or "", "Choose another teacher, or explain the task with --system.")
        raise AlambiqueError(
            f"none of the teacher's {len(asked):,} replies can be used. The first is {first.fault}: "
            f"{first.reply.refusal or first.reply.text!r:.300}. {advice}"
        )


def key_of(prompt: Prompt) -> str:
    """Return the name of a prompt's reply in the journal."""
    tools = prompt.variables.get("tools")
    return fingerprint([prompt.messages, tools] if tools else prompt.messages)[:32]


def _batches(keys: list[str]) -> Iterator[list[str]]:
    start, size = 0, FIRST_BATCH
    while start < len(keys):
        yield keys[start : start + size]
        start, size = start + size, min(4 * size, LARGEST_BATCH)
