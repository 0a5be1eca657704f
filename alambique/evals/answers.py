"""Generate an answer to each question, greedily, and match it with the expected one."""

import json
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from alambique.config.schema import Task
from alambique.data.answers import AnswerEncoder
from alambique.data.documents import CHAT_FIELDS
from alambique.evals.exam import Exam, Examinee, Marks
from alambique.evals.matching import FINAL, MATCHES, can_match, likeliest_match
from alambique.evals.overlap import telltale
from alambique.evals.prompts import Prompt, encode_prompt, has_prompt, in_template, is_pair, read_turns
from alambique.evals.rows import Row, as_text, exam_rows
from alambique.evals.shots import FEWER_SHOTS, draw_shots, fit_shots, worded
from alambique.files import fingerprint

ANSWER = ("completion", "answer", "resposta", "response", "output", "target", "solution", "gabarito")
ANY_OF = ("answers", "respostas")
REASONING_TOKENS = 256
PARAGRAPH = re.compile(r"(?<=\S)[ \t]*\n[ \t]*\n")
CUT_SHORT = "cut short at the token limit"


@dataclass(frozen=True)
class Item:
    prompt: Prompt
    answers: list[str]  # any of them is right


def answers_exam(task: Task) -> Exam:
    rows = exam_rows(task.data, _usable, "a question and an answer, a prompt and a completion, or messages")
    pool = [_item(task, row) for row in rows]
    items, shots_for = pool[: task.limit], draw_shots(task, [item.prompt.text for item in pool])
    match = task.match or likeliest_match([answer for item in pool for answer in item.answers])
    for row, item in zip(rows, items, strict=False):
        with row.blamed():
            if not all(can_match(match, answer) for answer in item.answers):
                raise ValueError(f"its answer holds no {match} value. Mend it, or match in another way.")
    one_paragraph = match == "number" or not any(PARAGRAPH.search(a.strip()) for item in pool for a in item.answers)

    def solved(item: Item) -> tuple[Prompt, str]:
        return item.prompt, PARAGRAPH.sub("\n", item.answers[0]) if one_paragraph else item.answers[0]

    def lay_out(examinee: Examinee, encoder: AnswerEncoder, item: Item, shots: list[int]) -> list[int] | None:
        ids = encode_prompt(encoder, item.prompt, [solved(pool[shot]) for shot in shots])
        # A shot is not worth the room to reason in, but an item alone needs room for its result only.
        needed = item.answers[0] if shots or match != "number" else item.answers[0].rpartition(FINAL)[2]
        return ids if len(ids) + len(encoder.vocabulary.encode(needed)) <= examinee.context else None

    def mark(examinee: Examinee) -> Marks:
        vocabulary, right = examinee.model.vocabulary, np.full(len(items), np.nan)
        encoder = AnswerEncoder(vocabulary)
        laid = [fit_shots(shots_for(i), partial(lay_out, examinee, encoder, item)) for i, item in enumerate(items)]
        prompts = {index: ids for index, (ids, _) in enumerate(laid) if ids}
        if not prompts:
            return Marks(right)

        from alambique.evals.replies import greedy_replies

        longest = max(map(len, vocabulary.encode_all([answer for item in items for answer in item.answers])))
        most = task.max_tokens or (REASONING_TOKENS if match == "number" else 2 * longest + 16)
        # Outside a chat template nothing says that the turn is over, and a base model goes on to a new question.
        rambles = one_paragraph and not any(in_template(encoder, item.prompt) for item in items)
        replies = greedy_replies(examinee, list(prompts.values()), most, PARAGRAPH.search if rambles else None)
        for index, reply in zip(prompts, replies, strict=True):
            text = PARAGRAPH.split(reply.text)[0] if rambles else reply.text
            right[index] = any(MATCHES[match](text, answer) for answer in items[index].answers)
        remarks = {FEWER_SHOTS: sum(cut for _, cut in laid), CUT_SHORT: sum(not reply.ended for reply in replies)}
        return Marks(right, figures={"match": match, "shots": task.shots or 0}, remarks=remarks)

    content = [(item.prompt.turns, item.prompt.bare, item.answers) for item in items]
    identity = fingerprint([content, match, task.shots or 0, task.max_tokens])
    return Exam([telltale(item.prompt.text, item.answers[0]) for item in items], identity, mark)


def _usable(keys: set[str]) -> bool:
    return has_prompt(keys) and bool(keys & {*CHAT_FIELDS, *ANSWER, *ANY_OF})


def _item(task: Task, row: Row) -> Item:
    with row.blamed():
        turns = read_turns(row)
        if turns[-1][0] == "assistant":
            turns, given = turns[:-1], [turns[-1][1]]
        else:
            listed = row.find(*ANY_OF)
            listed = listed.get("text") if isinstance(listed, dict) else listed  # as SQuAD has them
            given = listed if isinstance(listed, list) else [row.find(*ANSWER, *ANY_OF)]
        answers = [text for text in map(_written, given) if text.strip()]
        if not answers:
            raise ValueError("it has no expected answer. Mend or remove the row.")
    if not task.prompt:
        return Item(Prompt(turns, is_pair(row)), answers)
    asked = worded(task, Prompt(turns).text).rstrip(" ")
    gap = "" if asked[-1].isspace() else " "
    return Item(Prompt((("user", asked),), bare=True), [gap + answer.lstrip() for answer in answers])


def _written(answer: Any) -> str:
    structured = isinstance(answer, dict | list | bool)
    return as_text(json.dumps(answer, ensure_ascii=False, default=str) if structured else answer, "answer")
