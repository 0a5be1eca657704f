"""Train a tokenizer on a bounded sample of the user's text, and choose its size by fertility."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from alambique.data.files.finding import find_files
from alambique.data.files.header import Named
from alambique.data.rows.corpus import Corpus
from alambique.data.rows.documents import Document, without_recipe
from alambique.data.rows.readers import Reading
from alambique.data.rows.split import check_heads
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.data.tokens.train_tokenizer import save_tokenizer, shrunk, tokenizer_files, train_tokenizer
from alambique.errors import InputError
from alambique.evals.tasks.text import count_words, read_documents
from alambique.files import atomic_folder, check_new_folder


def make_tokenizer(
    data: Sequence[str],
    sizes: Sequence[int],
    valid: Sequence[tuple[str, float | None]],
    out: Path,
    columns: Named | None = None,
) -> dict[str, Any]:
    """Write the smallest of `sizes` that keeps each `valid` text within its limit. With none such, `out` is None."""
    check_new_folder(out)
    names = [os.path.basename(os.path.abspath(spec)) for spec, _ in valid]
    names = names if len(set(names)) == len(names) else [f"{n}. {name}" for n, name in enumerate(names, 1)]
    texts = [read_documents(spec, trained=columns) for spec, _ in valid]
    corpus = Corpus("corpus", [file for spec in data for file in find_files(spec)], Reading(columns=columns))
    with without_recipe():
        check_heads(corpus)
        corpus.usage.report("--data", columns)
        documents = next(corpus.blocks({document.digest(): None for text in texts for document in text})).documents
    if not documents:
        raise InputError("all of --data is also in --valid, which is kept out of training. Give other text.")
    largest = train_tokenizer((part for document in documents for part in document.parts), max(sizes))
    measured, chosen = [], None
    for size in sorted({min(size, largest.get_vocab_size()) for size in sizes}):
        tokenizer = shrunk(largest, size)
        found = [_fertility(tokenizer, text) for text in texts]
        fits = all(limit is None or value <= limit for value, (_, limit) in zip(found, valid, strict=True))
        measured.append({"vocab_size": size, "fertility": dict(zip(names, found, strict=True)), "fits": fits})
        chosen = tokenizer if fits and chosen is None else chosen
    result = {"out": None, "vocab_size": None, "documents": len(documents), "sizes": measured}
    if chosen is None:
        return result
    with atomic_folder(out) as folder:
        save_tokenizer(chosen, folder)
    return result | {"out": str(out), "vocab_size": chosen.get_vocab_size()}


def _fertility(tokenizer: Tokenizer, documents: list[Document]) -> float:
    encoded = Vocabulary(tokenizer_files(tokenizer), "the tokenizer").encode_all(
        [p for d in documents for p in d.parts]
    )
    return sum(map(len, encoded)) / max(count_words(documents), 1)
