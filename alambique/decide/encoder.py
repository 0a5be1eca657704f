"""Load and run a decision model's encoder, which is transformers' own, to get the mean vector of each span."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel

from alambique.data.tokens.tokenizer import Vocabulary
from alambique.decide.portable import Head, Pass
from alambique.kernels.devices import to_device
from alambique.models.pretrained import load_pretrained, loading
from alambique.models.resolve import ModelRef

CPU_GROUP_TOKENS, GPU_GROUP_TOKENS = 2048, 1 << 15
CPU_SPARE_TOKENS, GPU_SPARE_TOKENS = 48, 4096  # padding that costs about as much as one more call of the encoder


def encoder_config(model: ModelRef) -> PreTrainedConfig:
    with loading(model.name, "an encoder"):
        return AutoConfig.from_pretrained(model.folder, trust_remote_code=False)


def encoder_skeleton(config: PreTrainedConfig, vocab_size: int = 0) -> PreTrainedModel:
    config = copy.deepcopy(config)
    config.vocab_size = max(config.vocab_size, vocab_size)
    with torch.device("meta"):
        return freeze_pooler(AutoModel.from_config(config, trust_remote_code=False))


def load_encoder(model: ModelRef, device: torch.device) -> PreTrainedModel:
    encoder = load_pretrained(model.fetch(), model.name, auto_class=AutoModel, kind="an encoder", optional=("pooler.",))
    return freeze_pooler(encoder).to(device).eval()


def freeze_pooler(encoder: PreTrainedModel) -> PreTrainedModel:
    """Freeze BERT's pooler, which is never read. It stays so that transformers finds every weight that it expects."""
    for name, weight in encoder.named_parameters():
        weight.requires_grad_(weight.requires_grad and not name.startswith("pooler."))
    return encoder


@torch.no_grad()
def add_marker(encoder: PreTrainedModel, head: Head) -> None:
    """Add the [OPT] token as a copy of [CLS], so that an option alone reads as any sentence did to the base."""
    if head.marker >= encoder.config.vocab_size:
        encoder.resize_token_embeddings(head.marker + 1, mean_resizing=False)
    table = encoder.get_input_embeddings().weight
    table[head.marker] = table[head.begin]


def save_decider(encoder: PreTrainedModel, vocabulary: Vocabulary, head: Head, folder: Path) -> None:
    encoder.config.decision = asdict(head)
    encoder.save_pretrained(folder)
    vocabulary.save(folder)


def span_vectors(encoder: PreTrainedModel, passes: Sequence[Pass]) -> Tensor:
    """Return unit vectors [spans, hidden] in fp32, in the order of the passes and of their spans."""
    device, firsts = encoder.device, np.cumsum([0, *(len(each.spans) for each in passes)])
    groups = [_padded(passes, group, firsts) for group in _groups([len(each.ids) for each in passes], device)]
    # One look-up for all groups, since the gradient of each would be as large as the whole table.
    ids = to_device(torch.cat([group[0].flatten() for group in groups]), device)
    embedded = encoder.get_input_embeddings()(ids).split([group[0].numel() for group in groups])
    sums = torch.zeros(firsts[-1] + 1, encoder.config.hidden_size, device=device)
    for group, inputs in zip(groups, embedded, strict=True):
        _, mask, owners = to_device(group, device)
        states = encoder(inputs_embeds=inputs.unflatten(0, mask.shape), attention_mask=mask).last_hidden_state
        sums = sums.index_add(0, owners.flatten(), states.flatten(0, 1).float())
    return torch.nn.functional.normalize(sums[:-1])


@torch.no_grad()
def encode(encoder: PreTrainedModel, passes: Sequence[Pass]) -> np.ndarray:
    return span_vectors(encoder.eval(), passes).cpu().numpy()


def _padded(passes: Sequence[Pass], group: list[int], firsts: np.ndarray) -> Tensor:
    """Return the ids, mask and span of each token, [3, passes, longest]. A token in no span gets one past the last."""
    padded = np.zeros((3, len(group), len(passes[group[-1]].ids)), np.int64)
    ids, mask, owners = padded
    owners[:] = firsts[-1]
    for row, index in enumerate(group):
        tokens, spans = passes[index]
        ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
        for owner, (start, stop) in enumerate(spans, firsts[index]):
            owners[row, start:stop] = owner
    return torch.from_numpy(padded)


def _groups(lengths: Sequence[int], device: torch.device) -> Iterator[list[int]]:
    """Yield groups of passes of similar length, shortest first. Options are a few tokens long and states hundreds."""
    most, spare = (CPU_GROUP_TOKENS, CPU_SPARE_TOKENS) if device.type == "cpu" else (GPU_GROUP_TOKENS, GPU_SPARE_TOKENS)
    group: list[int] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        padded = len(group) * lengths[index]
        if group and (padded + lengths[index] > most or padded - tokens > spare):
            yield group
            group, tokens = [], 0
        group.append(index)
        tokens += lengths[index]
    if group:
        yield group
