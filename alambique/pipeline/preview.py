"""Show, before the first step, which column took which role and one row as the model will see it."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, islice
from typing import Any

from alambique.data.files.header import Named
from alambique.data.rows.corpus import Corpus
from alambique.data.rows.documents import Document
from alambique.data.tokens.chat import AnswerEncoder, Encoded, whole_answers
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import InputError
from alambique.formatting import first_few

CHECKED_EXAMPLES = 200
SHOWN_CHARS = 240  # This much of each stretch is shown.

Stretch = tuple[str, bool]  # It holds a text, and whether it is learned.

log = logging.getLogger(__name__)


def preview_documents(corpus: Corpus, vocabulary: Vocabulary, context: int, longer: str) -> dict[str, Any]:
    """Show a source's first row that has something to learn, and refuse a source whose first rows have nothing."""
    encoder, shown, read = AnswerEncoder(vocabulary), None, 0
    for document in islice(corpus.sample(Counter()), CHECKED_EXAMPLES):
        read += 1
        if document.turns or not shown:
            ids, learn = _encoded(encoder, document, context)
            shown = shown or (_stretches(vocabulary, ids, learn) if any(learn[1:]) else None)
    if not shown and read == CHECKED_EXAMPLES:
        log.warning("Source %s: none of its first %d rows has a whole answer within data.context.", corpus.name, read)
    elif not shown:
        cause = f"within {context} tokens. {longer}" if _has_answers(corpus) else "to learn. Add answers."
        raise InputError(f"source {corpus.name} has nothing to train on: none of its {read} rows has an answer {cause}")
    if vocabulary.chat_template and (ignored := sorted(encoder.template.spelled_out)):
        log.warning(
            "Source %s: the chat template has no place for %s, so they are written into the messages' text, in tags "
            "such as <tool_call> and <think>. Prompt the tuned model in the same way.",
            *(corpus.name, first_few(ignored)),
        )
    if encoder.drops_reasoning:
        log.warning("Source %s: the chat template drops the answers' reasoning, so that is not learned.", corpus.name)
    return preview(corpus, shown or [])


def preview(corpus: Corpus, stretches: Sequence[Stretch]) -> dict[str, Any]:
    """Log a source's columns and its example, and return both."""
    usage = corpus.usage
    usage.check(f"source {corpus.name}", _named(corpus))
    if usage.roles:
        log.info("Columns of source %s: %s.", corpus.name, usage)
    if stretches:
        marked = "".join(f"[[{_line(text)}]]" if learned else _line(text) for text, learned in stretches)
        log.info("A row as the model sees it, with what it learns in [[ ]]:\n  %s", marked)
    example = [{"text": text, "learned": learned} for text, learned in stretches]
    return {"source": corpus.name, "columns": usage.roles, "unused": usage.unused, "example": example}


def report_validation(corpora: Sequence[Corpus]) -> None:
    for corpus in corpora:
        corpus.usage.report(f"the validation set {corpus.name}", _named(corpus))


def _named(corpus: Corpus) -> Named | None:
    return None if corpus.reading.field else corpus.reading.columns


def _has_answers(corpus: Corpus) -> bool:
    return any(document.has_answer for document in corpus.sample(Counter()))


def _encoded(encoder: AnswerEncoder, document: Document, context: int) -> Encoded:
    if document.turns:
        return whole_answers(encoder.encode(document), context)
    vocabulary = encoder.vocabulary
    ids = [*vocabulary.encode(document.text[: 100 * SHOWN_CHARS]), vocabulary.end]
    start = vocabulary.document_start
    return (start + ids)[: context + 1], ([False] * len(start) + [True] * len(ids))[: context + 1]


def _stretches(vocabulary: Vocabulary, ids: Sequence[Any], learn: Sequence[Any]) -> list[Stretch]:
    runs = groupby(zip(ids, learn, strict=True), lambda pair: pair[1])
    return [(vocabulary.backend.decode([token for token, _ in run], False), learned) for learned, run in runs]


def _line(text: str) -> str:
    half = SHOWN_CHARS // 2
    text = text if len(text) <= SHOWN_CHARS else f"{text[:half]} … {text[-half:]}"
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
