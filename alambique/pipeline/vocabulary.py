"""Train the tokenizer of a run that was given none, on a bounded sample of its text."""

import logging
from collections.abc import Iterator, Mapping

from tokenizers import Tokenizer

from alambique.data.rows.corpus import BLOCK_CHARS, Corpus
from alambique.data.rows.documents import Document
from alambique.data.rows.split import Split
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.data.tokens.train_tokenizer import tokenizer_files, train_tokenizer
from alambique.digests import cached_record
from alambique.errors import InputError
from alambique.files import cache_folder, fingerprint, locked
from alambique.pipeline.inputs import Inputs
from alambique.task.swapped_rows import is_single_turn, last_pair
from alambique.task.tokenizer import train_task_tokenizer

log = logging.getLogger(__name__)


def trained_vocabulary(inputs: Inputs, weights: Mapping[str, float], split: Split, size: int) -> Vocabulary:
    """Return a tokenizer of `size` tokens. It is cached, so that the runs of a sweep share it."""
    training = inputs.training
    shares = [weights[corpus.name] / sum(weights.values()) for corpus in training]
    key = fingerprint([1, size, shares, sorted(split.held_out), [corpus.fingerprint for corpus in training]])
    if inputs.recipe.tokenizer.task:
        key = fingerprint([key, "task", 2])
    cached = cache_folder() / "tokenizers" / f"{key[:32]}.json"

    def train() -> dict[str, str]:
        log.info("Training a tokenizer of %s tokens.", f"{size:,}")
        sample = (each for pair in zip(training, shares, strict=True) for each in _sample(*pair, split))
        return tokenizer_files(_train(sample, size, inputs.recipe.tokenizer.task))

    with locked(cached.with_suffix(".lock")):
        return Vocabulary(cached_record(cached, train), str(cached))


def _train(documents: Iterator[Document], size: int, for_task: bool) -> Tokenizer:
    if not for_task:
        return train_tokenizer((part for document in documents for part in document.parts), size)
    if not (pairs := [last_pair(document) for document in documents if is_single_turn(document)]):
        raise InputError("tokenizer.task needs prompts with their answers, and the data is plain text. Label it first.")
    return train_task_tokenizer(pairs, size)


def _sample(corpus: Corpus, share: float, split: Split) -> Iterator[Document]:
    room = BLOCK_CHARS * share
    for document in next(corpus.blocks(split.held_out)).documents:
        if room <= 0:
            return
        yield document
        room -= document.size
