"""Learn what all calls of a log share, so that a student trains on the rest, and recognise it in a request.

The system prompt is the user's secret, so a frame holds digests of it and never its text.
"""

import json
import logging
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from alambique.data.files.header import field_key
from alambique.data.rows.columns import PROMPT, TEXT
from alambique.data.rows.joining import ANSWER_ROLES
from alambique.data.rows.logs import MARK
from alambique.data.rows.messages import Message
from alambique.data.rows.source import Row
from alambique.data.rows.spans import Span
from alambique.data.tokens.chat import without_template
from alambique.digests import read_record, write_record
from alambique.errors import InputError
from alambique.files import check_format
from alambique.formatting import counted
from alambique.task.calls import Asked, call_of, calls_in, fenced_json, is_call, tools_digest
from alambique.task.example import Example
from alambique.task.fields import parse_structure
from alambique.task.grouping import NEARLY_ALL, REPEATED, Group, group_by_task
from alambique.task.patterns import DAY, MOMENT, Pattern, Tokens, digest, template_of
from alambique.task.prompts import Prompt

FRAME_FILE, FORMAT = "frame.json", 1
SAMPLED_CALLS = 2000  # The frame is learned from this many calls, and then checked against all.
STRAY_SHARE = 0.05  # A log is taken for one task if the others have at most this share of its calls.
LISTED_TASKS = 10
MAX_PROMPT_CHARS = 200_000
LEFT_OUT = "Left out %s of another task (%s)."

log = logging.getLogger(__name__)


class OtherTask(ValueError):
    """A request is not of the student's task. The message says what differs."""


@dataclass(frozen=True)
class Frame:
    system: Pattern | None = None  # Without one, a request's system prompt is ignored.
    tools: str | None = None  # This is a digest, as are `schema` and each of `shots`.
    schema: str | None = None
    shots: tuple[str, ...] = ()  # These turns open every conversation.
    template: Pattern | None = None
    conversations: bool = False  # Some calls had earlier turns, which the student reads.
    reads_all: bool = False  # The calls share no system prompt or tools, so the student reads those too.
    needs_tools: bool = True  # It is false if the tools were given beside rows that have none.
    replies: Literal["text", "fenced", "calls"] = "text"
    no_call: str | None = None  # This is the reply that calls no tool, if it was always the same.
    columns: tuple[tuple[str, str], ...] = ()  # These are the roles and columns that a table's input was read from.

    def save(self, folder: Path) -> None:
        write_record(folder / FRAME_FILE, json.loads(json.dumps({"format": FORMAT} | asdict(self))))

    @staticmethod
    def load(folder: Path) -> "Frame":
        """Return the frame that `folder` holds, or an empty one."""
        if not (path := folder / FRAME_FILE).is_file():
            return Frame()
        stored = read_record(path)
        check_format(stored.get("format"), FORMAT, path)
        try:
            return TypeAdapter(Frame).validate_python(stored)
        except ValidationError as error:
            raise InputError(f"{path}: {error.errors()[0]['loc'][0]} is damaged. Restore the file.") from error

    def read_request(self, asked: Asked, tools: Any = None) -> str:
        """Return the student's input for a request, or raise OtherTask."""
        if not asked.turns or asked.turns[-1]["role"] != "user":
            raise OtherTask("its last message is not the user's")
        if self.reads_all:
            system = [{"role": "system", "content": asked.system}] if asked.system else []
            return without_template([*system, *asked.turns], {"tools": tools})
        if asked.tools != self.tools and (asked.tools or self.needs_tools):
            raise OtherTask("it offers other tools" if asked.tools else "it offers no tools")
        if self.schema and asked.schema not in (self.schema, None):
            raise OtherTask("it asks for another schema")
        if max(len(asked.system) if self.system else 0, len(asked.turns[-1]["content"])) > MAX_PROMPT_CHARS:
            raise OtherTask(f"it has a message of over {MAX_PROMPT_CHARS:,} characters")
        varying = _read_system(self.system, asked.system) if self.system else []
        if varying is None:
            raise OtherTask("it has another system prompt" if asked.system else "it has no system prompt")
        *earlier, last = asked.turns
        if _digests(earlier[: len(self.shots)]) != self.shots:
            raise OtherTask("it opens with other turns")
        if (earlier := earlier[len(self.shots) :]) and not self.conversations:
            raise OtherTask("it has earlier turns")
        if (own := self.template.read(Tokens(last["content"])) if self.template else [last["content"]]) is None:
            raise OtherTask("its message is not in the template that the task's had")
        return "\n\n".join(filter(None, [*varying, without_template(earlier, {}), *own]))

    def read_example(self, example: Example) -> tuple[str, str | None]:
        """Return the student's input and answer for an example, or raise OtherTask. A plain text is of any task."""
        if is_call(example):
            asked, reply = call_of(example)
            tools = example.prompt.variables.get("tools") if self.reads_all else None
            return self.read_request(asked, tools), None if reply is None else self.read_reply(reply)
        return self.read_text(example.prompt.text), example.answer

    def read_text(self, text: str) -> str:
        """Return the student's input for a plain text, which may or may not be in the template."""
        return "\n\n".join((self.template and self.template.read(Tokens(text))) or [text])

    def read_reply(self, reply: str) -> str:
        """Return a reply as the answer that the student learns. Tool calls come spelled as JSON."""
        if self.replies == "calls":
            return reply if calls_in(parse_structure(reply)) else "[]"
        return fenced_json(reply) or reply

    def apply(self, examples: Sequence[Example]) -> list[Example]:
        """Return the examples as the student learns them, without other tasks' calls. Of repeats, the last stays."""
        if self.template is None and not any(map(is_call, examples)):
            return list(examples)
        kept, others = dict[str | int, Example](), Counter[str]()
        for number, example in enumerate(examples):
            try:
                text, answer = self.read_example(example)
            except OtherTask as cause:
                others[str(cause)] += 1
                continue
            key = text if is_call(example) and example.origin == "teacher" and answer is not None else number
            kept[key] = _bare(example, text, answer, self._spans_in(example, text))
        for difference, count in others.most_common():
            log.warning(LEFT_OUT, counted(count, "call"), difference)
        if repeats := len(examples) - others.total() - len(kept):
            log.info("Left out %s.", counted(repeats, "repeated call"))
        return list(kept.values())

    def _spans_in(self, example: Example, text: str) -> tuple[Span, ...]:
        """Return an example's spans as places in `text`, which ends with what the template leaves of its last turn."""
        whole = example.prompt.turns[-1][1]
        pieces = (example.spans and self.template and self.template.read(Tokens(whole))) or [whole]
        moved = []
        for kind, start, end in example.spans:
            for index, piece in enumerate(pieces):
                tail, at = "\n\n".join(pieces[index:]), whole.find(piece, max(end - len(piece), 0), start + len(piece))
                if at >= 0 and text.endswith(tail):
                    shift = len(text) - len(tail) - at
                    moved.append((kind, start + shift, end + shift))
                    break
        return tuple(moved)


def depends_on_today(asked: Asked, text: str, answer: str) -> bool:
    """Say whether an answer holds a day that may follow from the prompt's date, which the student does not read."""
    if all(day in text for day in DAY.findall(answer)):
        return False
    return any(day not in text for prompt in (asked.system, asked.turns[-1]["content"]) for day in DAY.findall(prompt))


@lru_cache(maxsize=256)
def _read_system(pattern: Pattern, system: str) -> list[str] | None:
    return pattern.read(Tokens(system))


def _digests(turns: Sequence[Message]) -> tuple[str, ...]:
    return tuple(digest([turn["role"], without_template([turn], {})]) for turn in turns)


def _bare(example: Example, text: str, answer: str | None, spans: tuple[Span, ...]) -> Example:
    """Return the example without its system prompt, which must reach no file that is made from it."""
    row = example.row
    if is_call(example):
        fields = {"prompt": text, example.answer_role: answer} | {
            k: row.fields[k] for k in ("id", MARK) if k in row.fields
        }
        row = Row(row.file, row.place, fields)
    return replace(example, row=row, prompt=Prompt((("user", text),), bare=True), answer=answer, spans=spans)


def learn_frame(examples: Sequence[Example], task: str | None = None, tools: Any = None) -> tuple[Frame, list[Example]]:
    """Return what the examples share, and the examples without it.

    `task` is the value of --task, and `tools` the list of --tools, for rows that hold none themselves.
    """
    chats = list(filter(is_call, examples))
    if task and not chats:
        raise InputError("--task picks a task in a log of calls, and these rows are no such log. Leave it out.")
    frame = Frame(columns=_input_columns(examples[0].row) if examples else ())
    if chats:
        sample = chats if len(chats) <= SAMPLED_CALLS else random.Random(0).sample(chats, SAMPLED_CALLS)
        calls = [call for call in map(call_of, sample) if call[0].turns[-1]["role"] == "user"]
        if not calls:
            raise InputError(f"{chats[0].row.file}: no conversation has a reply to a message of the user.")
        group = _choose(group_by_task(calls), task, str(chats[0].row.file))
        frame = _with_replies(_frame_of(group) if group else Frame(reads_all=True), group or Group(calls, None))
        if not (frame.system or frame.reads_all):
            examples = _without_system_prompts(examples)
    if tools and not (frame.tools or frame.reads_all):
        frame = replace(frame, tools=tools_digest(tools), needs_tools=False, replies="calls")
    return frame, frame.apply(examples)


def _input_columns(row: Row) -> tuple[tuple[str, str], ...]:
    """Return the columns that were named for the input, or else the one that was guessed to hold it."""
    if named := tuple((role, name) for role, name in row.named.items() if role not in ANSWER_ROLES):
        return named
    read = [name for name, role in row.usage.roles.items() if role in ("prompt", "context")]
    return (("text", read[0]),) if len(read) == 1 and field_key(read[0]) not in (*PROMPT, *TEXT) else ()


def _without_system_prompts(examples: Sequence[Example]) -> list[Example]:
    """Drop the calls that have a system prompt. In one log with calls that have none, they are of another task."""
    kept = [example for example in examples if all(role != "system" for role, _ in example.prompt.turns)]
    if len(kept) < len(examples):
        log.warning(LEFT_OUT, counted(len(examples) - len(kept), "call"), "it has a system prompt")
    return kept


def _choose(groups: list[Group], task: str | None, place: str) -> Group | None:
    """Return the task to learn, or None if the calls are to be learned whole."""
    total = sum(len(group.calls) for group in groups)
    if task == "all":
        return None
    if task in [str(number) for number in range(1, len(groups) + 1)]:
        return groups[int(task or 1) - 1]
    if task is None and len(groups[0].calls) >= (1 - STRAY_SHARE) * total:
        return groups[0]
    if task is None and sum(len(group.calls) for group in groups if len(group.calls) >= REPEATED) < total / 2:
        return None
    lines = [f"  --task {n}  {len(group.calls) / total:4.0%}  {_describe(group)}" for n, group in enumerate(groups, 1)]
    raise InputError(
        "\n".join([
            f"{place} holds calls of {counted(len(groups), 'task')}, and a student learns one. Pick it with:",
            *lines[:LISTED_TASKS],
            "With --task all, one student reads every call whole, with its system prompt and tools.",
        ])
    )  # fmt: skip


def _describe(group: Group) -> str:
    asked, answer = group.calls[0]
    shown = {"system": asked.system, "user": asked.turns[-1]["content"], "reply": answer}
    parts = [f"{name} {' '.join(text.split())[:60]!r}" for name, text in shown.items() if text]
    return ", ".join([*(["with tools"] if asked.tools else []), *parts])


def _frame_of(group: Group) -> Frame:
    first, shots, template = group.calls[0][0], tuple[str, ...](), None
    texts = list(dict.fromkeys(asked.turns[-1]["content"] for asked, _ in group.calls))
    if len(texts) >= REPEATED:
        openings = zip(*(_digests(asked.turns[:-1]) for asked, _ in group.calls), strict=False)
        shared = [set(turns) for turns in openings]
        count = next((n for n, turns in enumerate(shared) if len(turns) > 1), len(shared))
        shots = _digests(first.turns[:count])
        template = template_of(list(map(Tokens, texts)), any(MOMENT.search(reply or "") for _, reply in group.calls))
    conversations = any(len(asked.turns) > len(shots) + 1 for asked, _ in group.calls)
    return Frame(group.system, first.tools, first.schema, shots, template, conversations)


def _with_replies(frame: Frame, group: Group) -> Frame:
    replies = [reply for _, reply in group.calls if reply is not None]
    said = Counter("" if reply == "[]" else reply for reply in replies if not calls_in(parse_structure(reply)))
    if any(asked.tools for asked, _ in group.calls) and said.total() < len(replies):
        usual = [reply for reply, count in said.items() if count >= max(NEARLY_ALL * said.total(), 2)]
        return replace(frame, replies="calls", no_call=usual[0] if usual else None)
    fenced = sum(fenced_json(reply) is not None for reply in replies)
    return replace(frame, replies="fenced" if fenced > len(replies) / 2 else "text")
