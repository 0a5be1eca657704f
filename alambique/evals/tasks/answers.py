"""Generate an answer to each question, greedily, and match it with the expected one."""

import re
from functools import partial
from typing import Any

import numpy as np

from alambique.backends.answerers import Answerer, Question, local_answerer, local_model, served_replies
from alambique.backends.loaded import LoadedModel
from alambique.backends.reply import Reply
from alambique.config.exams import ExamSpec
from alambique.data.tokens.chat import AnswerEncoder
from alambique.evals.exam import Exam, Scores
from alambique.evals.overlap import telltale
from alambique.evals.predictions import Prediction
from alambique.evals.tasks.answer_rows import Item, read_items
from alambique.evals.tasks.shots import FEWER_SHOTS, draw_shots, fit_shots
from alambique.files import fingerprint
from alambique.task.matching import FINAL, MATCHES, can_match, likeliest_match
from alambique.task.metrics import chrf_of, grade, metric_for
from alambique.task.prompts import Prompt, encode_prompt, in_template

REASONING_TOKENS = 256
SERVED_TOKENS = 512
REFUSED = "refused by the server, counted as wrong"
PARAGRAPH = re.compile(r"(?<=\S)[ \t]*\n[ \t]*\n")
CUT_SHORT = "cut short at the token limit"


def answers_exam(task: ExamSpec) -> Exam:
    pool = read_items(task)
    items, shots_for = pool[: task.limit], draw_shots(task, [item.prompt.text for item in pool])
    match = task.match or likeliest_match([answer for item in pool for answer in item.answers])
    for item in items:
        with item.row.blamed():
            if not all(can_match(match, answer) for answer in item.answers):
                raise ValueError(f"its answer holds no {match} value. Fix it, or match in another way.")
    one_paragraph = match == "number" or not any(PARAGRAPH.search(a.strip()) for item in pool for a in item.answers)

    def solved(item: Item) -> tuple[Prompt, str]:
        return item.prompt, PARAGRAPH.sub("\n", item.answers[0]) if one_paragraph else item.answers[0]

    def lay_out(loaded: LoadedModel, encoder: AnswerEncoder, item: Item, shots: list[int]) -> list[int] | None:
        ids = encode_prompt(encoder, item.prompt, [solved(pool[shot]) for shot in shots])
        # A shot is not worth the room to reason in, but an item alone needs room for its result only.
        needed = item.answers[0] if shots or match != "number" else item.answers[0].rpartition(FINAL)[2]
        return ids if len(ids) + len(encoder.vocabulary.encode(needed)) <= loaded.context else None

    def score(loaded: LoadedModel) -> Scores:
        if loaded.model.reads_fields:
            return score_served(local_answerer(loaded.model, loaded.device_name))
        vocabulary = loaded.model.vocabulary
        encoder = AnswerEncoder(vocabulary)
        laid = [fit_shots(shots_for(i), partial(lay_out, loaded, encoder, item)) for i, item in enumerate(items)]
        prompts = {index: ids for index, (ids, _) in enumerate(laid) if ids}
        if not prompts:
            return Scores(np.full(len(items), np.nan))

        from alambique.backends.replies import greedy_replies

        longest = max(map(len, vocabulary.encode_all([answer for item in items for answer in item.answers])))
        most = task.max_tokens or (REASONING_TOKENS if match == "number" else 2 * longest + 16)
        # Outside a chat template nothing says that the turn is over, and a base model goes on to a new question.
        rambles = one_paragraph and not any(in_template(encoder, item.prompt) for item in items)
        replies = greedy_replies(loaded, list(prompts.values()), most, PARAGRAPH.search if rambles else None)
        return graded(dict(zip(prompts, replies, strict=True)), rambles, {FEWER_SHOTS: sum(cut for _, cut in laid)})

    def score_served(served: Answerer) -> Scores:
        questions = [Question(item.prompt, [solved(pool[n]) for n in shots_for(i)]) for i, item in enumerate(items)]
        longest = max(len(answer.encode()) for item in items for answer in item.answers)
        replies = served_replies(served, questions, task.max_tokens or max(SERVED_TOKENS, longest + 16))
        refused = {REFUSED: sum(bool(reply.refusal) for reply in replies.values())}
        return graded(replies, one_paragraph and not served.chats and not local_model(served), refused)

    def graded(replies: dict[int, Reply], rambles: bool, remarks: dict[str, int]) -> Scores:
        right, predictions = np.full(len(items), np.nan), []
        for index, reply in replies.items():
            item, text = items[index], PARAGRAPH.split(reply.text)[0] if rambles else reply.text
            right[index] = correct = any(MATCHES[match](text, answer) for answer in item.answers)
            predictions.append(
                Prediction(item.prompt.text, item.answers[0], text, correct, reply.confidence, item.row.fields)
            )
        figures: dict[str, Any] = {"match": match, "shots": task.shots or 0}
        if match == "exact" and predictions:
            figures["chrf"] = float(np.mean(chrf_of([p.got for p in predictions], [p.expected for p in predictions])))
        if match == "json" and predictions and metric_for("json", [item.answers[0] for item in pool]) == "f1":
            figures["f1"] = grade("json", [p.got for p in predictions], [p.expected for p in predictions], "f1").mean
        remarks[CUT_SHORT] = sum(not reply.ended for reply in replies.values())
        return Scores(right, figures=figures, remarks=remarks, predictions=predictions)

    content = [
        (item.prompt.turns, item.prompt.bare, item.answers, *filter(None, [item.prompt.extras])) for item in items
    ]
    identity = fingerprint([content, match, task.shots or 0, task.max_tokens])
    return Exam(
        [telltale(item.prompt.text, item.answers[0]) for item in items], identity, score, score_served=score_served
    )
