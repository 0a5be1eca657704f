"""Start a fresh model with the attention heads that copy from its prompt.

A tiny model takes hundreds of steps to find induction heads (Olsson et al., arXiv 2209.11895), and on a few rows it
learns the answers by heart instead. So they are built in. The first layer notes at each position which two tokens came
before it. The second looks for the place whose notes match the two latest tokens, and predicts the token that is there.
These are ordinary weights, which training then changes like any others.
"""

import logging
from typing import Any

import torch
from torch import Tensor

EMBEDDING_STD = 0.1
CONSTANT = 0.4  # Channel 0 holds this for every token, so that attention can depend on position alone.
NOTE_WIDTHS = (14, 8)  # These many channels describe the token before, and the one before that.
FAST_PAIRS = 4  # The fastest pairs of RoPE tell neighbouring positions apart.
POSITION_GAIN, MATCH_GAIN, COPY_GAIN, OUTPUT_GAIN = 2.2, 1.3, 2.0, 0.75
NOTES = sum(NOTE_WIDTHS)

log = logging.getLogger(__name__)


@torch.no_grad()
def start_from_copying(model: Any) -> None:
    """Set the weights of a fresh, tied Qwen3 `model` so that it continues any run of tokens that it has seen before."""
    decoder, config = model.base_model, model.config
    if not can_copy(config):
        log.info("The model starts from random weights. Copying needs 2 layers, a hidden of 64 and 2 kv_heads of 32.")
        return
    embedding = decoder.embed_tokens.weight
    embedding.mul_(EMBEDDING_STD / embedding.std())
    embedding[:, 0], embedding[:, 1 : 1 + NOTES] = CONSTANT, 0
    decoder.norm.weight.fill_(OUTPUT_GAIN)
    for layer in decoder.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    build_copying_heads(decoder, EMBEDDING_STD, config.hidden_size - 1 - NOTES)


def can_copy(config: Any) -> bool:
    heads = config.num_key_value_heads >= 2 and config.head_dim >= 32
    return heads and config.num_hidden_layers >= 2 and config.hidden_size >= 64


@torch.no_grad()
def build_copying_heads(decoder: Any, rms: float, width: int) -> None:
    """Build the heads into the first two layers, whose outputs are still zero.

    An embedding has a root mean square of about `rms`. Its channel 0 is positive, the next NOTES are zero, and the
    next `width` tell its token from the others. The output layer must read those last ones.
    """
    _note_previous_tokens(decoder.layers[0].self_attn, decoder.rotary_emb.inv_freq, rms)
    _copy_from_match(decoder.layers[1].self_attn, rms, width)


def _by_head(attention: Any) -> list[Tensor]:
    """Return views [kv_heads, head_dim, hidden] of the query, key, value and output weights.

    Of the heads that share keys and values, only the first is taken.
    """
    weights = [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight, attention.o_proj.weight.T]
    groups = attention.config.num_key_value_heads
    return [weight.unflatten(0, (groups, -1, attention.head_dim))[:, 0] for weight in weights]


def _note_previous_tokens(attention: Any, frequencies: Tensor, rms: float) -> None:
    """Make the first heads look one and two places back, and write that token's first channels into the notes."""
    query, key, value, output = _by_head(attention)
    fast = torch.arange(FAST_PAIRS)
    partner = fast + attention.head_dim // 2
    for head, width in enumerate(NOTE_WIDTHS):
        # The key leads the query by the angle that RoPE takes back over this distance.
        angles = (head + 1) * frequencies[fast]
        query[head], key[head], value[head, :width] = 0, 0, 0
        query[head, fast, 0] = 1
        key[head, fast, 0], key[head, partner, 0] = angles.cos(), angles.sin()
        channels = torch.arange(width)
        value[head, channels, 1 + NOTES + channels] = 0.5
        output[head, channels, 1 + sum(NOTE_WIDTHS[:head]) + channels] = 2 * rms
    for norm in (attention.q_norm, attention.k_norm):
        norm.weight[fast], norm.weight[partner] = POSITION_GAIN, POSITION_GAIN


def _copy_from_match(attention: Any, rms: float, width: int) -> None:
    """Make every head attend to what followed the last two tokens before, and copy its share of that token."""
    query, key, value, output = _by_head(attention)
    heads, head_dim, _ = query.shape
    # The slowest pairs of RoPE barely turn over a prompt, so they can compare content.
    slow = torch.tensor([head_dim // 2 - 1 - place // 2 + place % 2 * head_dim // 2 for place in range(NOTES)])
    latest, before = NOTE_WIDTHS
    for weight in (query, key, value):
        weight.mul_(0.1)
    query[:, slow, torch.cat([1 + NOTES + torch.arange(latest), 1 + torch.arange(before)])] = 1
    key[:, slow, 1 + torch.arange(NOTES)] = 1
    copied = torch.arange(min(width, heads * head_dim))
    place = copied % heads, copied // heads, 1 + NOTES + copied
    value[place], output[place] = 1, COPY_GAIN * rms
    for norm in (attention.q_norm, attention.k_norm):
        norm.weight.fill_(MATCH_GAIN)
