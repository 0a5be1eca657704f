"""Have the teacher write inputs for a task that has too few, and keep those whose answer it confirms.

A request writes several inputs for one label, tool or field. Each is then asked about afresh, as any other row is, so
a kept row costs a little over one request.
"""

import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import zip_longest

from alambique.backends.requests import Budget
from alambique.data.files.data_file import DataFile
from alambique.data.rows.documents import Document
from alambique.data.rows.source import Row
from alambique.errors import InputError
from alambique.files import fingerprint
from alambique.formatting import counted
from alambique.task.example import Example
from alambique.task.metrics import grade
from alambique.task.prompts import Prompt
from alambique.task.split import near_copy_groups
from alambique.teacher.choosing import Fit, scores_of
from alambique.teacher.labeller import NOT_ASKED, Labeller
from alambique.teacher.shots import input_of
from alambique.teacher.writing_prompt import Draft, WritingPrompt

REQUESTS_PER_ROUND = 16
AGREEMENT = 0.7  # Free text must reach this chrF against the answer that it was written for. Others must be equal.
FRUITLESS_REQUESTS = 24  # The writing ends when so many requests in a row add no row.
FEWEST_TO_AIM = 40  # With fewer rows, a student's mistakes say little.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Written:
    rows: list[Example]  # Their origin is "written".
    dropped: dict[str, int]  # It counts the other inputs, by cause.
    requests: int  # These are the questions that the rows rest on, whether paid for now or in an earlier run.


def write_inputs(
    labeller: Labeller,
    count: int,
    like: Sequence[Example],
    avoid: Sequence[Example] = (),
    fit: Fit | None = None,
    most_requests: int | None = None,
) -> Written:
    """Return up to `count` new rows, none a near-copy of another or of a row of `like` or `avoid`.

    The teacher is shown rows of `like`, with or without answers, so those must not be dev or test rows. With `fit`,
    the second half is aimed at what a student gets wrong. `most_requests` is a limit within the labeller's budget.
    """
    if not labeller.teacher.chats:
        raise InputError(f"{labeller.teacher.name} was not trained to take instructions, so it cannot write inputs.")
    writer = _Writer(labeller, like, avoid, most_requests)
    each = writer.prompt.per_request
    reached = min(count, writer.most // (1 + each) * each)
    expected = reached + -(-reached // each)
    cost = f"{counted(expected, 'request')} if none is dropped{labeller.cost(expected)}"
    limit = "" if writer.most == sys.maxsize else f" It stops at {counted(writer.most, 'request')}."
    log.info("The teacher writes up to %s. That takes %s.%s", counted(reached, "input"), cost, limit)
    with _limited(labeller.budget, writer.sent_before + writer.most):
        if fit and count >= 2 * FEWEST_TO_AIM:
            writer.write_up_to(count // 2)
            writer.aim(fit)
        writer.write_up_to(count)
    dropped = ", ".join(f"{number:,} {cause}" for cause, number in writer.dropped.most_common())
    outcome = f"Kept {len(writer.kept):,} of the {counted(count, 'written row')} wanted."
    log.log(
        logging.INFO if len(writer.kept) == count else logging.WARNING,
        "%s%s",
        outcome,
        dropped and f" Dropped: {dropped}.",
    )
    return Written(writer.kept, dict(writer.dropped), writer.requests)


@contextmanager
def _limited(budget: Budget, limit: int) -> Iterator[None]:
    before, budget.limit = budget.limit, limit
    try:
        yield
    finally:
        budget.limit = before


class _Writer:
    """Holds the rows so far. All its choices are seeded or journalled, so a rerun asks the same questions."""

    def __init__(self, labeller: Labeller, like: Sequence[Example], avoid: Sequence[Example], most: int | None) -> None:
        self._labeller, self._kind, self._like = labeller, labeller.prompt.shape.kind, like
        self.prompt = WritingPrompt(labeller.prompt, like)
        self._seen = [input_of(row.prompt) for row in (*like, *avoid)]
        self._seed = fingerprint(self._seen)[:16]
        budget = labeller.budget
        self.sent_before = labeller.journal.remembered(f"sent before {self._seed}", lambda: budget.sent)
        left = sys.maxsize if budget.limit is None else max(budget.limit - self.sent_before, 0)
        self.most = left if most is None else min(most, left)
        self._queue, self._hard = list[Draft](), dict[str, list[str]]()
        self._asked, self._kept_for = Counter[str](), list[str]()
        self.kept, self.dropped, self.requests = list[Example](), Counter[str](), 0

    def write_up_to(self, count: int) -> None:
        fruitless, each = 0, self.prompt.per_request
        while (wanted := count - len(self.kept)) > 0 and fruitless < FRUITLESS_REQUESTS and self.requests < self.most:
            if not self._queue:
                requests = min(-(-wanted // each), REQUESTS_PER_ROUND, (self.most - self.requests) // (1 + each))
                if not self._draft(requests):
                    return
                fruitless += requests
            before = len(self.kept)
            if not self._confirm(min(wanted, self.most - self.requests)):
                return
            fruitless = 0 if len(self.kept) > before else fruitless

    def aim(self, fit: Fit) -> None:
        """Find the written rows that a student gets wrong when it has learned the others."""
        if len(self.kept) < FEWEST_TO_AIM:
            return
        tried, known = self.kept[::3], [row for row in self._like if row.answer is not None]

        def mistakes() -> list[int]:
            predict = fit([*known, *(row for place, row in enumerate(self.kept) if place % 3)])
            scores = scores_of(predict, tried, self._kind)
            return [3 * place for place, score in enumerate(scores) if score < AGREEMENT]

        name = f"mistakes {fingerprint([row.prompt.text for row in self.kept])[:16]}"
        for place in self._labeller.journal.remembered(name, mistakes):
            self._hard.setdefault(self._kept_for[place], []).append(input_of(self.kept[place].prompt))

    def _draft(self, requests: int) -> bool:
        """Queue the inputs of so many more requests, and say whether the budget allowed any."""
        prompt, targets, questions, kept = self.prompt, [], [], Counter(self._kept_for)
        # Half of the requests are spread evenly, and half follow the student's mistakes.
        per_mistake = len(prompt.targets) / max(sum(map(len, self._hard.values())), 1)
        weights = {each: 1 + per_mistake * len(self._hard.get(each, ())) for each in prompt.targets}
        for _ in range(requests):
            # Requests count too, so that a target whose rows are never confirmed does not take them all.
            target = min(
                weights, key=lambda each: (kept[each] + prompt.per_request * self._asked[each]) / weights[each]
            )
            self._asked[target] += 1
            targets.append(target)
            questions.append(prompt.question(target, self._asked[target], self._seed, self._hard.get(target, [])))
        replies = self._labeller.ask_freely(questions, prompt.schema, prompt.max_tokens)
        asked = [
            (target, reply) for target, reply in zip(targets, replies, strict=True) if reply is not NOT_ASKED.reply
        ]
        self.requests += len(asked)
        batches = [list(prompt.read(target, reply)) for target, reply in asked]
        self.dropped.update("unusable replies" for batch in batches if not batch)
        drafts = [draft for taken in zip_longest(*batches) for draft in taken if draft]
        groups = near_copy_groups([*self._seen, *(draft.text for draft in drafts)])
        taken = set(groups[: len(self._seen)])
        for draft, group in zip(drafts, groups[len(self._seen) :], strict=True):
            if group in taken:
                self.dropped["near-copies"] += 1
            else:
                taken.add(group)
                self._queue.append(draft)
                self._seen.append(draft.text)
        return bool(asked)

    def _confirm(self, count: int) -> bool:
        """Ask afresh about the first of the queue, and say whether the budget allowed all of that."""
        drafts, self._queue = self._queue[:count], self._queue[count:]
        rows = [self._example(draft.text) for draft in drafts]
        readings = self._labeller.ask([row.prompt for row in rows], expects_faults=True)
        for draft, row, reading in zip(drafts, rows, readings, strict=True):
            if reading is NOT_ASKED:
                continue
            self.requests += 1
            if reading.fault or grade(self._kind, [reading.answer], [draft.answer]).right[0] < AGREEMENT:
                self.dropped["not confirmed"] += 1
            else:
                self.kept.append(replace(row, answer=reading.answer))
                self._kept_for.append(draft.target)
        return not any(reading is NOT_ASKED for reading in readings)

    def _example(self, text: str) -> Example:
        """Return a row with the system turn and the tools of the user's own rows."""
        model, out = self.prompt.model, self._labeller.journal.out
        system = [message for message in model.messages[:1] if message["role"] == "system"]
        asked = Document.of([*system, {"role": "user", "content": text}], "chat", model.variables)
        fields = asked.to_row() if system or asked.extras else {"prompt" if model.bare else "instruction": text}
        row = Row(DataFile(out, out.name), f"written row {fingerprint(text)[:8]}", fields)
        prompt = replace(Prompt.of(asked), bare=model.bare)
        return Example(row, prompt, None, "label" if self._kind == "label" else "completion", "written")
