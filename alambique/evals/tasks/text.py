"""Score bits per byte, nats / (ln 2 · UTF-8 bytes), which compares models whatever their tokenizers."""

import logging
import math
from collections import Counter
from contextlib import suppress
from itertools import chain, islice

import numpy as np

from alambique.backends.loaded import MAX_WINDOW, LoadedModel
from alambique.data.files.finding import find_files
from alambique.data.files.header import Named, Usage
from alambique.data.rows.documents import Document, without_recipe
from alambique.data.rows.readers import Reading, read_file
from alambique.data.tokens.windows import scoring_set
from alambique.errors import AlambiqueError, InputError
from alambique.evals.exam import Exam, Scores
from alambique.files import fingerprint

MAX_CHARS = 200_000_000

log = logging.getLogger(__name__)


def read_documents(
    spec: str,
    limit: int | None = None,
    field: str | None = None,
    columns: Named | None = None,
    trained: Named | None = None,
) -> list[Document]:
    """Return a file's documents, none dropped as short or as a duplicate.

    `field` and `trained` are what a run was trained with. They apply if this file has those columns too.
    """
    if not columns and (field or trained):
        with suppress(InputError):
            return _read(spec, limit, Reading(field, columns=trained))
    return _read(spec, limit, Reading(columns=columns))


def _read(spec: str, limit: int | None, reading: Reading) -> list[Document]:
    documents, size, usage = [], 0, Usage()
    streams = (read_file(file, reading, Counter(), usage) for file in find_files(spec, "test"))
    with without_recipe():
        for document in islice(chain.from_iterable(streams), limit):
            if (size := size + document.size) > MAX_CHARS:
                raise InputError(f"{spec}: over 200 million characters, the limit for scoring. Use --limit N.")
            documents.append(document)
    if not documents:
        raise InputError(f"{spec}: no text to score.")
    usage.report(spec, None if reading.field else reading.columns)
    return documents


def count_words(documents: list[Document]) -> int:
    """Count what stands between spaces, punctuation included, as fertility does."""
    return sum(len(part.split()) for document in documents for part in document.parts)


def text_exam(name: str, documents: list[Document]) -> Exam:
    documents = [d for d in documents if not d.turns or d.has_answer]
    if not documents:
        raise InputError(f"{name}: nothing to score (no text, and no answer in its conversations).")

    def score(loaded: LoadedModel) -> Scores:
        model = loaded.model
        scored = scoring_set(documents, model.vocabulary, min(loaded.context, MAX_WINDOW))
        if len(scored.bytes) < len(documents):
            raise InputError(f"{name}: the tokenizer of {model.name} gives no token for a document. Remove that one.")
        if scored.unknown:
            log.warning("%s: %d tokens are <unk> to %s, which flatters its score.", name, scored.unknown, model.name)

        from alambique.trainer.scoring import document_nats

        nats = document_nats(loaded.network, scored, loaded.device, loaded.batch_tokens)
        if not np.isfinite(nats).all():
            raise AlambiqueError(f"{model.name} gives losses that are not finite. Its weights are damaged.")
        tokens = sum(scored.targets)
        figures = {"loss": float(nats.sum()) / tokens, "tokens": tokens, "bytes": sum(scored.bytes)}
        if not any(document.turns for document in documents):
            figures["fertility"] = tokens / max(count_words(documents), 1)
        return Scores(nats / math.log(2), np.array(scored.bytes), figures=figures)

    chats = any(document.kind == "chat" for document in documents)
    texts = ["\n".join(document.parts) for document in documents]
    return Exam(texts, fingerprint([document.digest() for document in documents]), score, needs_template=chats)
