"""Fit a model to a tokenizer that has just been given a chat template."""

import torch
from transformers import PreTrainedModel

from alambique.data.chat_template import TURN_END
from alambique.data.vocabulary import Vocabulary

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


def stop_at_turn_end(model: PreTrainedModel, vocabulary: Vocabulary) -> None:
    if (turn_end := vocabulary.backend.token_to_id(TURN_END)) not in (None, vocabulary.end):
        model.generation_config.eos_token_id = [turn_end, vocabulary.end]
