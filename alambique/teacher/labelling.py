"""Run `alambique label`: have a teacher answer the rows of a file, and write them as training reads them."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from alambique.backends.answerers import decides, open_answerer
from alambique.backends.requests import Budget, Sending
from alambique.data.files.data_file import is_unicode
from alambique.data.files.header import plain_name
from alambique.data.rows.columns import ORIGIN
from alambique.errors import InputError
from alambique.files import fingerprint, write_text
from alambique.formatting import counted
from alambique.task.example import Example, read_rows_by_flag
from alambique.task.prompts import Prompt
from alambique.task.schemas import Schema
from alambique.task.spec import AnswerShape, Tool
from alambique.teacher.checking import check_teacher, try_nearest_shots
from alambique.teacher.journal import open_journal
from alambique.teacher.labeller import FIRST_BATCH, NOT_ASKED, Labeller, check_some_usable
from alambique.teacher.prompt import Reading, TeacherPrompt
from alambique.teacher.provenance import with_journal_origins
from alambique.teacher.set_aside import report_set_aside

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TeacherOptions:
    spec: str
    system: str | None = None
    api_model: str | None = None
    device: str = "auto"
    labels: Mapping[str, str] | None = None  # It maps each label to its description, which may be empty.
    schema: Schema | None = None
    tools: Sequence[Tool] | None = None
    max_requests: int | None = None  # It counts all the runs on one output.
    concurrency: int | None = None
    request: Mapping[str, Any] = field(default_factory=dict)
    write: int | None = None  # `distill` has so many inputs written. By default that depends on how many there are.

    @property
    def declared(self) -> AnswerShape | None:
        return AnswerShape.declared(self.labels, self.schema, self.tools)


def label(
    options: TeacherOptions,
    data: Sequence[str],
    out: Path,
    examples: Sequence[str],
    limit: int | None,
    columns: Mapping[str, str] | None,
) -> dict[str, Any]:
    if out.suffix.lower() != ".jsonl":
        raise InputError(f"--out {out}: the answers are written as JSON lines. Give a name that ends in .jsonl.")
    rows, shown = map(
        with_journal_origins, read_rows_by_flag({"--data": data, "--examples": examples}, columns).values()
    )
    shown = shown or [row for row in rows if row.answer is not None]
    if all(row.answer is not None for row in rows):
        raise InputError(f"{data[0]}: every row has an answer already. Remove that column for the teacher to answer.")
    with open_labeller(options, shown, out) as labeller:
        checked = check_teacher(labeller, shown)
        return label_rows(labeller, rows[:limit], shown, out)[1] | {"examples": checked}


@contextmanager
def open_labeller(options: TeacherOptions, examples: Sequence[Example], out: Path) -> Iterator[Labeller]:
    """Yield the teacher, with its prompt and the journal of the file `out`."""
    if not is_unicode(options.system or ""):
        raise InputError("--system is not valid UTF-8. Set the terminal's encoding to UTF-8.")
    declared, budget = options.declared, Budget(options.max_requests)
    labels = (declared and declared.labels) or sorted({row.answer or "" for row in examples})
    sending = Sending(options.concurrency, options.request, budget, makes_room=True)
    with closing(open_answerer(options.spec, options.api_model, options.device, labels, sending)) as teacher:
        prompt = TeacherPrompt(teacher, examples, options.system, declared)
        shots = [(row.prompt.text, row.answer) for row in prompt.shots]
        shaping = {"--labels": options.labels, "--schema": options.schema, "--tools": options.tools}
        settings = {
            "teacher": teacher.identity,
            "--system": options.system,
            **{flag: fingerprint(value) if value else None for flag, value in shaping.items()},
            "--examples": fingerprint([shots, sorted(prompt.shape.labels)]) if teacher.chats else None,
        }
        with open_journal(out, settings, dict(options.request)) as journal:
            budget.sent = journal.sent
            labeller = Labeller(teacher, prompt, journal, budget)
            try_nearest_shots(labeller, examples)
            yield labeller


def label_rows(
    labeller: Labeller, rows: Sequence[Example], examples: Sequence[Example], out: Path
) -> tuple[list[Example], dict[str, Any]]:
    """Write `rows` with their answers, and return those that have one and the counts. A row keeps its own answer."""
    say_cost(labeller, prompts := [row.prompt for row in rows if row.answer is None])
    check_some_usable(readings := labeller.ask(prompts))
    own, shape = [row for row in (*examples, *rows) if row.answer is not None], labeller.prompt.shape
    are_labels = decides(labeller.teacher) or (shape.is_declared and shape.labels)
    role: Any = "label" if are_labels or any(row.answer_role == "label" for row in own) else "completion"
    replies, answered, lost = iter(readings), list[Example](), list[tuple[Example, Reading]]()
    for row in rows:
        if row.answer is not None:
            answered.append(replace(row, answer=labeller.prompt.spelt(row)) if shape.is_declared else row)
        elif not (reading := next(replies)).fault:
            answered.append(replace(row, answer=reading.answer, answer_role=role, origin="teacher"))
        elif reading is not NOT_ASKED:
            lost.append((row, reading))
    labeller.journal.write_output("".join(_line(row, role, {role: row.answer, ORIGIN: row.origin}) for row in answered))
    rejects = out.with_name(f"{out.name}.set-aside")  # No reader of data takes a file with this ending.
    causes = [(row, {"set_aside": each.fault, "reply": each.reply.refusal or each.reply.text}) for row, each in lost]
    write_text(rejects, "".join(_line(row, role, why) for row, why in causes)) if lost else rejects.unlink(True)
    if not_asked := sum(each is NOT_ASKED for each in readings):
        log.warning(
            "--max-requests was reached, with %s not asked about. Raise it to go on.", counted(not_asked, "row")
        )
    return answered, {
        "out": str(out),
        "teacher": labeller.teacher.name,
        "rows": len(rows),
        "written": len(answered),
        "already_answered": len(rows) - len(readings),
        "set_aside": dict(Counter(each.fault for _, each in lost)),
        "set_aside_file": str(rejects) if lost else None,
        "labels_lost": report_set_aside(lost, answered, examples, shape.labels),
        "not_asked": not_asked,
        "asked": labeller.asked,
        "requests": labeller.budget.sent,
        "prompt_tokens": labeller.prompt_tokens,
        "completion_tokens": labeller.completion_tokens,
        "seconds": round(labeller.seconds, 3),
        "rows_per_second": labeller.rows_per_second,
    }


def say_cost(labeller: Labeller, prompts: Sequence[Prompt]) -> None:
    """Say what it will take to ask about the prompts, as far as the budget reaches."""
    if labeller.rows_per_second is None:  # Nothing has been asked yet, so the first rows give the estimate.
        labeller.check_batch(labeller.ask(prompts[:FIRST_BATCH]))
    left = len(labeller.unanswered(prompts))
    if left := left if labeller.budget.left is None else min(left, labeller.budget.left):
        log.info("%s to label%s.", counted(left, "row"), labeller.cost(left))


def _line(row: Example, role: str, added: dict[str, Any]) -> str:
    fields = {name: value for name, value in row.row.fields.items() if plain_name(name) != role and name != ORIGIN}
    line = json.dumps(fields | added, ensure_ascii=False, default=str)
    return (line if is_unicode(line) else json.dumps(fields | added, default=str)) + "\n"
