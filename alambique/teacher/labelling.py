"""Run `alambique label`: have a teacher answer the rows of a file, and write them as training reads them."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from alambique.backends.answerers import decides, open_answerer
from alambique.data.files.data_file import is_unicode
from alambique.data.files.header import plain_name
from alambique.errors import AlambiqueError, InputError
from alambique.files import fingerprint, write_text
from alambique.formatting import counted
from alambique.task.example import Example, read_rows_by_flag
from alambique.task.metrics import grade, score_in_words, summarise
from alambique.teacher.journal import open_journal
from alambique.teacher.labeller import Labeller, Reading, TeacherPrompt

CHECKED_EXAMPLES = 50
PROBED_ROWS = 16  # Without examples to check, the estimate comes from this many rows.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TeacherOptions:
    spec: str
    system: str | None = None
    api_model: str | None = None
    device: str = "auto"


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
    rows, shown = read_rows_by_flag({"--data": data, "--examples": examples}, columns).values()
    shown = shown or [row for row in rows if row.answer is not None]
    if all(row.answer is not None for row in rows):
        raise InputError(f"{data[0]}: every row has an answer already. Remove that column for the teacher to answer.")
    with open_labeller(options, shown, out) as teaching:
        checked = check_teacher(teaching, shown)
        return label_rows(teaching, rows[:limit], shown, out)[1] | {"examples": checked}


@contextmanager
def open_labeller(options: TeacherOptions, examples: Sequence[Example], out: Path) -> Iterator[Labeller]:
    """Yield the teacher, briefed and at work on the file `out`."""
    if not is_unicode(options.system or ""):
        raise InputError("--system is not valid UTF-8. Set the terminal's encoding to UTF-8.")
    labels = sorted({row.answer or "" for row in examples})
    with closing(open_answerer(options.spec, options.api_model, options.device, labels)) as teacher:
        told = TeacherPrompt(teacher, examples, options.system)
        shots = [(row.prompt.text, row.answer) for row in told.shots]
        settings = {
            "teacher": teacher.identity,
            "--system": options.system,
            "--examples": fingerprint([shots, told.system]) if teacher.chats else None,
        }
        with open_journal(out, settings) as journal:
            yield Labeller(teacher, told, journal)


def check_teacher(teaching: Labeller, examples: Sequence[Example]) -> dict[str, Any] | None:
    """Score the teacher on examples that it was not shown, before the other rows are paid for."""
    told = teaching.prompt
    shown = {row.prompt.text for row in told.shots}
    unseen = (row for row in examples if row.prompt.text not in shown)
    if not (rows := sorted(unseen, key=lambda row: fingerprint(row.prompt.text))[:CHECKED_EXAMPLES]):
        return None
    taught = teaching.ask([row.prompt for row in rows])
    if len(rows) >= 5:
        _check_some_usable(taught)
    result = summarise(*grade(told.shape.kind, [each.answer for each in taught], [row.answer or "" for row in rows]))
    log.info(
        "On %s that it was not shown, the teacher scores %s.", counted(len(rows), "example"), score_in_words(result)
    )
    if result["score"] < 0.5:
        log.warning("A student will learn those errors. A larger teacher or a clearer --system may do better.")
    return result | {"shown": len(shown)}


def label_rows(
    teaching: Labeller, rows: Sequence[Example], examples: Sequence[Example], out: Path
) -> tuple[list[Example], dict[str, Any]]:
    """Write `rows` with their answers, and return those that have one and the counts. A row keeps its own answer."""
    prompts = [row.prompt for row in rows if row.answer is None]
    if teaching.rows_per_second is None:
        teaching.ask(prompts[:PROBED_ROWS])
    if left := len(teaching.unanswered(prompts)):
        log.info("%s", teaching.estimate(left))
    taught = teaching.ask(prompts)
    _check_some_usable(taught)
    own = [row for row in (*examples, *rows) if row.answer is not None]
    are_labels = decides(teaching.teacher) or any(row.answer_role == "label" for row in own)
    field: Any = "label" if are_labels else "completion"
    replies, answered, kept, set_aside = iter(taught), list[Example](), list[str](), list[str]()
    for row in rows:
        reply = None if row.answer is not None else next(replies)
        fields = {name: value for name, value in row.row.fields.items() if plain_name(name) != field}
        if reply and reply.fault:
            said = reply.reply.refusal or reply.reply.text
            set_aside.append(_line(fields | {"set_aside": reply.fault, "reply": said}))
        else:
            answered.append(replace(row, answer=reply.answer, answer_role=field) if reply else row)
            kept.append(_line(fields | {field: answered[-1].answer}))
    teaching.journal.write_output("".join(kept))
    rejects = out.with_name(f"{out.name}.set-aside")  # No reader of data takes a file with this ending.
    write_text(rejects, "".join(set_aside)) if set_aside else rejects.unlink(missing_ok=True)
    return answered, {
        "out": str(out),
        "teacher": teaching.teacher.name,
        "rows": len(rows),
        "written": len(kept),
        "already_answered": len(rows) - len(prompts),
        "set_aside": dict(Counter(each.fault for each in taught if each.fault)),
        "set_aside_file": str(rejects) if set_aside else None,
        "asked": teaching.asked,
        "prompt_tokens": teaching.prompt_tokens,
        "completion_tokens": teaching.completion_tokens,
        "seconds": round(teaching.seconds, 3),
        "rows_per_second": teaching.rows_per_second,
    }


def _check_some_usable(taught: Sequence[Reading]) -> None:
    if taught and all(each.fault for each in taught):
        first = taught[0]
        raise AlambiqueError(
            f"none of the teacher's {len(taught):,} replies can be used. The first is {first.fault}: "
            f"{first.reply.refusal or first.reply.text!r:.200}. "
            "Choose another teacher, or explain the task with --system."
        )


def _line(row: dict[str, Any]) -> str:
    line = json.dumps(row, ensure_ascii=False, default=str)
    return (line if is_unicode(line) else json.dumps(row, default=str)) + "\n"
