"""Score the last word of a text (CALAME-PT, LAMBADA). The model must write that whole word, and no longer one."""

import re

import numpy as np

from alambique.backends.answerers import Answerer, Question, served_replies
from alambique.backends.loaded import LoadedModel
from alambique.backends.reply import Reply
from alambique.config.exams import ExamSpec
from alambique.data.files.header import Header, flag, found, likely_texts
from alambique.data.rows.source import Row, as_text, exam_rows
from alambique.evals.exam import Exam, Scores
from alambique.evals.predictions import Prediction
from alambique.files import fingerprint
from alambique.task.prompts import Prompt

TEXT = ("sentence", "context", "text", "texto", "contexto", "frase", "prompt", "passage")
WORD_FIELDS = ("lastword", "ultimapalavra", "continuation", "target", "word", "palavra", "completion", "answer")
WORD = re.compile(r"\w+(?:['’-]\w+)*")  # d'água and chamá-lo are one word each.
ENDED_WORD = re.compile(r"\w(?:[^\w'’\ufffd-]|['’-][^\w\ufffd])")
TAIL = 200


def last_word_exam(task: ExamSpec) -> Exam:
    def is_header(names: list[str]) -> bool:
        return Header(names, task.columns).offers(TEXT, "text", "prompt")

    read = exam_rows(task.data, task.columns, is_header, lambda row: (row, _split(row)), limit=task.limit)
    items = [item for _, item in read]
    most = max(len(ending.encode()) for _, ending in items) + 4

    def score(loaded: LoadedModel) -> Scores:
        vocabulary, prompts = loaded.model.vocabulary, {}
        for index, (before, ending) in enumerate(items):
            ids = vocabulary.begin + vocabulary.encode(before)
            if len(ids) + len(vocabulary.encode(ending)) <= loaded.context:
                prompts[index] = ids or [vocabulary.end]
        if not prompts:
            return graded({})

        from alambique.backends.replies import greedy_replies

        replies = greedy_replies(loaded, list(prompts.values()), most, ENDED_WORD.search)
        return graded(dict(zip(prompts, replies, strict=True)))

    def score_served(served: Answerer) -> Scores:
        questions = [Question(Prompt((("user", before),), bare=True), continues=True) for before, _ in items]
        return graded(served_replies(served, questions, most))

    def graded(replies: dict[int, Reply]) -> Scores:
        right, predictions = np.full(len(items), np.nan), []
        for index, reply in replies.items():
            row, (before, ending) = read[index]
            right[index] = correct = wrote(reply.text, ending)
            got = word[0] if (word := WORD.match(reply.text.lstrip())) else reply.text
            predictions.append(Prediction(before, ending.lstrip(), got, correct, None, row.fields))
        return Scores(right, predictions=predictions)

    return Exam([before + ending for before, ending in items], fingerprint(items), score, score_served=score_served)


def wrote(reply: str, ending: str) -> bool:
    """Say whether a reply starts with the word of `ending`, after a space if `ending` has one."""
    word = WORD.match(reply.lstrip())
    return word is not None and word[0] == ending.lstrip() and (reply[0].isspace() or not ending[0].isspace())


def _split(row: Row) -> tuple[str, str]:
    if not row.header.offers(TEXT, "text", "prompt") and not row.header.given("text", "prompt"):
        likely = [*likely_texts(row.fields), "NAME"][0]
        raise ValueError(f'no "text" or "sentence" field {found(row.fields)}. Name it with {flag("text", likely)}.')
    text = as_text(row.find("text", TEXT, "prompt"), "text").strip()
    if row.header.every(WORD_FIELDS) or row.header.given("answer", "completion"):
        given = as_text(row.find("answer", WORD_FIELDS, "completion"), "last_word").strip()
        if not WORD.search(given):
            raise ValueError("its last word is missing. Fix or remove the row.")
        text += f" {given}"
    words = list(WORD.finditer(text, max(0, len(text) - TAIL)))
    if not words or not (before := text[: words[-1].start()]).strip():
        raise ValueError("the text needs a last word and something before it. Fix or remove the row.")
    return before.rstrip(" "), " " * before.endswith(" ") + words[-1][0]
