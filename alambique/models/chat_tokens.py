"""Fit a model to its chat template: rows for new tokens, and the token at which a turn ends."""

from contextlib import suppress

import torch
from transformers import PreTrainedModel

from alambique.data.answers import AnswerEncoder
from alambique.data.vocabulary import Vocabulary
from alambique.errors import InputError

ALIGNMENT = 8  # a GPU multiplies an output layer of any other height much more slowly


def rows_for(vocabulary: Vocabulary, rows: int) -> int:
    return rows if vocabulary.size <= rows else ALIGNMENT * -(-vocabulary.size // ALIGNMENT)


@torch.no_grad()
def add_chat_rows(model: PreTrainedModel, vocabulary: Vocabulary, old_size: int) -> None:
    """New tokens start as the end token, which already means that a text stops here. Spare rows start as the mean."""
    old_rows = model.get_input_embeddings().num_embeddings
    if (rows := rows_for(vocabulary, old_rows)) > old_rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    head = model.get_output_embeddings()
    for weight in (model.get_input_embeddings().weight, *head.parameters()):
        weight[old_rows:] = weight[:old_size].mean(0)
        weight[old_size : vocabulary.size] = weight[vocabulary.end]


def stated_ends(model: PreTrainedModel) -> list[int]:
    stated = model.generation_config.eos_token_id
    return stated if isinstance(stated, list) else [] if stated is None else [stated]


def stop_at_turn_end(model: PreTrainedModel, vocabulary: Vocabulary) -> None:
    with suppress(InputError):  # a template that refuses a plain exchange need not stop training on other text
        if (turn_end := AnswerEncoder(vocabulary).turn_end) not in (ends := stated_ends(model) or [vocabulary.end]):
            model.generation_config.eos_token_id = [turn_end, *ends]
