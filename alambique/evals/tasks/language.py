"""Score reply language: the share of greedy replies that py3langid finds to be in the language expected."""

import re
from collections import Counter
from functools import partial
from itertools import takewhile

import numpy as np

from alambique.backends.answerers import Answerer, Question, served_replies
from alambique.backends.loaded import LoadedModel
from alambique.backends.reply import Reply
from alambique.config.exams import ExamSpec
from alambique.data.files.header import plain_name
from alambique.data.rows.columns import is_header
from alambique.data.rows.documents import Document, to_question
from alambique.data.rows.source import Row, exam_rows
from alambique.data.tokens.chat import AnswerEncoder
from alambique.evals.exam import Exam, Scores
from alambique.evals.predictions import Prediction
from alambique.files import fingerprint
from alambique.task.prompts import Prompt, encode_prompt

EXPECTED_FIELDS = ("language", "lang", "expectedlanguage", "idioma", "lingua")
NAMES = {"portuguese": "pt", "portugues": "pt", "english": "en", "ingles": "en", "spanish": "es", "espanhol": "es"}
# Among all of its languages, a short Portuguese reply is too often taken for Galician or the like.
RIVALS = ("pt", "en", "es", "fr", "de", "it", "ru", "zh", "ja", "ko", "ar", "hi")
REPLY_TOKENS = 64
FEWEST_REPLY_TOKENS = 8
FEWEST_LETTERS = 3  # They must differ, since a collapsed model that writes "aaaa" speaks no language.
NO_WORDS = "none"


def language_exam(task: ExamSpec) -> Exam:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    header, known = partial(is_header, named=task.columns, asking=True), set(identifier.labels)
    read = exam_rows(
        task.data, task.columns, header, lambda row: (row, _item(row, task.language, known)), None, task.limit
    )
    rows, items, most = [row for row, _ in read], [item for _, item in read], task.max_tokens or REPLY_TOKENS
    identifier.set_languages({*RIVALS, *(language for _, language in items)})

    def identify(text: str) -> str:
        (language, best), (_, second), *_ = identifier.rank(text)
        return language if best > second and len(set(filter(str.isalpha, text))) >= FEWEST_LETTERS else NO_WORDS

    def score(loaded: LoadedModel) -> Scores:
        encoder = AnswerEncoder(loaded.model.vocabulary)
        encoded = enumerate(encode_prompt(encoder, prompt) for prompt, _ in items)
        prompts = {index: ids for index, ids in encoded if len(ids) + FEWEST_REPLY_TOKENS <= loaded.context}
        if not prompts:
            return graded({})

        from alambique.backends.replies import greedy_replies

        return graded(dict(zip(prompts, greedy_replies(loaded, list(prompts.values()), most), strict=True)))

    def score_served(served: Answerer) -> Scores:
        return graded(served_replies(served, [Question(prompt) for prompt, _ in items], most))

    def graded(replies: dict[int, Reply]) -> Scores:
        right, predictions = np.full(len(items), np.nan), []
        for index, reply in replies.items():
            (prompt, language), found = items[index], identify(reply.text)
            right[index] = found == language
            fields = {"reply": reply.text, **rows[index].fields}
            predictions.append(Prediction(prompt.text, language, found, found == language, None, fields))
        languages = Counter(each.got for each in predictions)
        return Scores(right, figures={"languages": dict(languages.most_common())}, predictions=predictions)

    content = [(prompt.turns, prompt.bare, language) for prompt, language in items]
    identity = fingerprint([content, task.max_tokens])
    return Exam([prompt.text for prompt, _ in items], identity, score, score_served=score_served)


def _item(row: Row, default: str | None, known: set[str]) -> tuple[Prompt, str]:
    """Return a row's prompt and language. A conversation is cut before its first reply, which shows the language."""
    stated = row.find("language", EXPECTED_FIELDS) or default
    asked, _ = to_question(row.fields, row.named, row.usage)
    if not stated:
        raise ValueError('no language is expected. Add a "language" field, or name one for all (--language pt).')
    code = re.split("[-_]", plain_name(str(stated)))[0]
    if (code := NAMES.get(code, code)) not in known:
        raise ValueError(f"unknown language {stated!r:.40}. Give an ISO 639-1 code, such as pt or en.")
    messages = asked.messages
    first = next(index for index, (role, content) in enumerate(asked.turns) if role == "user" and content)
    opening = [*messages[:first], *takewhile(lambda message: message["role"] != "assistant", messages[first:])]
    return Prompt.of(Document.of(opening, asked.kind, asked.variables)), code
