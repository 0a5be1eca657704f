"""`alambique tokenizer`: train one on a bounded sample of the user's text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alambique.data.corpus import Corpus
from alambique.data.documents import without_recipe
from alambique.data.finding import find_files
from alambique.data.readers import Reading
from alambique.data.split import check_heads
from alambique.data.tokenizer import save_tokenizer, train_tokenizer
from alambique.files import atomic_folder, check_new_folder


def make_tokenizer(data: Sequence[str], vocab_size: int, out: Path) -> dict[str, Any]:
    check_new_folder(out)
    corpus = Corpus("corpus", [file for spec in data for file in find_files(spec)], Reading())
    with without_recipe():
        check_heads(corpus)
        documents = next(corpus.blocks({})).documents
    tokenizer = train_tokenizer((part for document in documents for part in document.parts), vocab_size)
    with atomic_folder(out) as folder:
        save_tokenizer(tokenizer, folder)
    return {"out": str(out), "vocab_size": tokenizer.get_vocab_size(), "documents": len(documents)}
