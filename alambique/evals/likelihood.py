"""Score all of a question's options in one forward pass, with a mask that hides the options from one another."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from alambique.backends.loaded import LoadedModel
from alambique.data.tokens.batches import by_length
from alambique.data.tokens.shards import IGNORE
from alambique.data.tokens.windows import ScoringSet
from alambique.errors import AlambiqueError
from alambique.evals.exam import Tree
from alambique.models.forward import PLAIN_HEADS, output_layer
from alambique.models.progress import Progress
from alambique.trainer.loss import token_losses
from alambique.trainer.scoring import document_nats

PADDING = -1  # This is the branch number of padding. The question is branch 0, and options count from 1.


def option_likelihoods(loaded: LoadedModel, trees: Sequence[Tree]) -> list[np.ndarray]:
    """Return each question's log-likelihoods, [options], in nats."""
    network, found = loaded.network, dict[int, np.ndarray]()
    lengths, progress = list(map(_length, trees)), Progress(len(trees), "questions")
    for taken in by_length(lengths, loaded.batch_tokens):
        longest = lengths[taken[-1]]
        score = _together if _can_share(network, longest, loaded.context) else _apart
        nats = score(loaded, [trees[index] for index in taken])
        if not np.isfinite(nats).all():
            raise AlambiqueError(f"{loaded.model.name} gives losses that are not finite. Its weights are damaged.")
        ends = np.cumsum([len(trees[index][1]) for index in taken])
        found |= dict(zip(taken, np.split(-nats, ends[:-1]), strict=True))
        progress.advance(len(taken))
    return [found[index] for index in range(len(trees))]


def _length(tree: Tree) -> int:
    return len(tree[0]) + sum(len(option) - 1 for option in tree[1])


def _can_share(network: PreTrainedModel, length: int, context: int) -> bool:
    """Say whether options can share a sequence: the model must obey our mask, and need no sliding window."""
    config = network.config
    reach = min(getattr(config, "sliding_window", None) or context, context)
    reach = min(reach, getattr(config, "original_max_position_embeddings", None) or reach)
    return config.model_type in PLAIN_HEADS and config._attn_implementation == "sdpa" and length <= reach


@torch.no_grad()
def _together(loaded: LoadedModel, trees: Sequence[Tree]) -> np.ndarray:
    """Return each option's loss in nats, from one sequence for each question."""
    network, device, width = loaded.network, loaded.device, max(map(_length, trees))
    lines, read_at, labels, sizes = [], [], [], []
    for number, (stem, options) in enumerate(trees):
        line = [(token, position, 0) for position, token in enumerate(stem)]
        for branch, option in enumerate(options, 1):
            places = [len(stem) - 1, *range(len(line), len(line) + len(option) - 1)]
            read_at += [number * width + place for place in places]
            line += [(token, position, branch) for position, token in enumerate(option[:-1], len(stem))]
            labels += option
            sizes.append(len(option))
        lines.append(line + [(0, 0, PADDING)] * (width - len(line)))
    ids, positions, branches = torch.tensor(lines, device=device).unbind(2)  # [questions, width] each
    seen = (branches[:, None, :] == 0) | (branches[:, None, :] == branches[:, :, None])
    mask = seen.tril()[:, None]
    states = network.base_model(input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False)
    hidden = states.last_hidden_state.flatten(0, 1)[read_at]
    losses = token_losses(output_layer(network), hidden, torch.tensor(labels, device=device)).cpu().double().numpy()
    return np.add.reduceat(losses, np.cumsum([0, *sizes[:-1]]))


def _apart(loaded: LoadedModel, trees: Sequence[Tree]) -> np.ndarray:
    """Return each option's loss in nats, from one sequence for each option."""
    rows = [
        (np.array([*stem, *option[:-1]]), np.array([IGNORE] * (len(stem) - 1) + option))
        for stem, options in trees
        for option in options
    ]
    scored = ScoringSet(rows, list(range(len(rows))), [0] * len(rows))
    return document_nats(loaded.network, scored, loaded.device, loaded.batch_tokens)
