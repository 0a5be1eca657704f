"""Fit a language model's context to its rows, since a row whose answer does not fit is left out."""

import logging
import math
from collections import Counter
from heapq import nlargest
from itertools import islice

from alambique.data.tokens.chat import AnswerEncoder
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.pipeline.inputs import Inputs

MEASURED_ROWS = 5000
MAX_FITTED = 4096  # Memory grows with the context, so a longer one is the user's to ask for.
OUTLIER = 2  # A row this many times as long as the 95th percentile does not set the context of all the others.
MULTIPLE = 32

log = logging.getLogger(__name__)


def _model_limit(inputs: Inputs) -> float:
    return min((model.context for model in (inputs.base, inputs.teacher) if model and model.context), default=math.inf)


def context_advice(context: int, limit: float) -> str:
    """Return what to do about rows that are too long for a context, where the model reads `limit` tokens."""
    if context < limit:
        return "Raise data.context, or shorten them."
    return "The model reads no more, so shorten them or choose a model with a longer context."


def longer_advice(inputs: Inputs) -> str:
    return context_advice(inputs.recipe.data.context, _model_limit(inputs))


def fit_context(inputs: Inputs, vocabulary: Vocabulary) -> None:
    """Raise the recipe's context to hold a sample's rows that have answers. It is never lowered."""
    if inputs.recipe.train.objective != "lm":
        return
    data, encoder, needed = inputs.recipe.data, AnswerEncoder(vocabulary), 0
    for corpus in inputs.training:
        documents = (document for document in corpus.sample(Counter()) if document.turns)
        measured = list(islice(documents, MEASURED_ROWS))
        # Of the other rows only the largest are tokenised.
        if lengths := sorted(len(encoder.encode(each)[0]) - 1 for each in measured):
            usual = lengths[int(0.95 * len(lengths))]
            lengths += [len(encoder.encode(each)[0]) - 1 for each in nlargest(64, documents, lambda each: each.size)]
            needed = max(needed, *(length for length in lengths if length <= max(OUTLIER * usual, 4 * data.context)))
    fitted = int(min(MULTIPLE * math.ceil(needed / MULTIPLE), MAX_FITTED, _model_limit(inputs)))
    if fitted > data.context:
        log.info("Raising data.context from %d to %d, to hold the rows whole.", data.context, fitted)
        data.context = fitted
