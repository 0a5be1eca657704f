"""Generate greedy replies to many prompts, in batches that shrink as their rows finish."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from alambique.backends.loaded import LoadedModel
from alambique.backends.reply import Reply
from alambique.data.tokens.batches import by_length
from alambique.models.forward import PLAIN_HEADS
from alambique.models.load import stated_ends, stop_at_turn_end
from alambique.models.pretrained import isolated
from alambique.models.progress import Progress

MAX_ROWS = 128
LEAST_SPARED_TOKENS = 32
LEAD = 4  # A reply is decoded after this many tokens of its prompt, since SentencePiece drops a leading space.

Enough = Callable[[str], Any]
Record = Callable[[int, int, float], bool]  # It takes a row, a token and its log-probability, and says if done.


def greedy_replies(
    loaded: LoadedModel, prompts: Sequence[list[int]], max_tokens: int, enough: Enough | None = None
) -> list[Reply]:
    """Return a reply to each prompt. It ends at an end token, once its text is `enough`, or at a limit."""
    progress, found = Progress(len(prompts), "replies"), {}
    for index, reply in replies_as_ready(loaded, prompts, max_tokens, enough):
        found[index] = reply
        progress.advance(1)
    return [found[index] for index in range(len(prompts))]


def replies_as_ready(
    loaded: LoadedModel, prompts: Sequence[list[int]], max_tokens: int, enough: Enough | None = None
) -> Iterator[tuple[int, Reply]]:
    """Yield each prompt's index with its reply, a batch at a time."""

    def room(index: int) -> int:
        return min(max_tokens, loaded.context + 1 - len(prompts[index]))

    stop_at_turn_end(loaded.network, loaded.model.vocabulary)
    for limit, alike in groupby(sorted(range(len(prompts)), key=lambda index: len(prompts[index])), room):
        group = list(alike)
        for places in by_length([len(prompts[index]) + limit for index in group], 8 * loaded.batch_tokens, MAX_ROWS):
            taken = [group[place] for place in places]
            yield from zip(taken, _reply(loaded, [prompts[index] for index in taken], limit, enough), strict=True)


@isolated()
@torch.no_grad()
def _reply(loaded: LoadedModel, prompts: list[list[int]], limit: int, enough: Enough | None) -> list[Reply]:
    network, vocabulary, width = loaded.network, loaded.model.vocabulary, max(map(len, prompts))
    ends = {vocabulary.end, *stated_ends(network)}
    written: list[list[int]] = [[] for _ in prompts]
    nats, ended = [0.0] * len(prompts), [False] * len(prompts)

    def text(row: int) -> str:
        lead = prompts[row][-LEAD:]
        return vocabulary.decode(lead + written[row])[len(vocabulary.decode(lead)) :]

    def record(row: int, token: int, log_probability: float) -> bool:
        if not ended[row]:
            nats[row] -= log_probability
            written[row] += [] if token in ends else [token]
            ended[row] = token in ends or bool(enough and enough(text(row)))
        return ended[row]

    is_plain = network.config.model_type in PLAIN_HEADS
    # Padding comes after the shared tokens, where a sliding window would count it.
    shared = _shared_start(prompts) if is_plain and not getattr(network.config, "sliding_window", None) else 0

    def padded(row: list[int], padding: int) -> list[int]:
        return row[:shared] + [padding] * (width - len(row)) + row[shared:]

    ids = torch.tensor([padded(prompt, vocabulary.end) for prompt in prompts], device=loaded.device)
    mask = torch.tensor([padded([1] * len(prompt), 0) for prompt in prompts], device=loaded.device)
    if is_plain:
        _decode(network, ids, mask, shared, limit, record)
    else:
        _decode_with_transformers(network, ids, mask, limit, record)
    return [
        Reply(text(row), ended[row], math.exp(-nats[row]), None, len(prompt), len(written[row]) + ended[row])
        for row, prompt in enumerate(prompts)
    ]


def _shared_start(prompts: list[list[int]]) -> int:
    """Return how many tokens of instructions and examples the prompts start with alike, if that is worth a pass."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    shared = sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, columns))
    return shared if shared * (len(prompts) - 1) >= LEAST_SPARED_TOKENS else 0


def _choose(logits: Tensor, rows: Sequence[int], record: Record) -> tuple[Tensor, list[bool]]:
    """Record the likeliest token of each row of `logits` [rows, vocabulary], and return those and who is done."""
    tokens = logits.argmax(1, keepdim=True)
    scores = logits.float().log_softmax(1).gather(1, tokens)
    return tokens, list(map(record, rows, tokens[:, 0].tolist(), scores[:, 0].tolist()))


def _decode(network: PreTrainedModel, ids: Tensor, mask: Tensor, shared: int, limit: int, record: Record) -> None:
    """Read the first `shared` tokens once, and drop each row when it is done. transformers would do neither."""
    rows, cache, positions = list(range(len(ids))), None, (mask.cumsum(1) - 1).clamp(min=0)
    if shared:
        cache = network(input_ids=ids[:1, :shared], use_cache=True, logits_to_keep=1).cache
        cache.reorder_cache(ids.new_zeros(len(ids)))
        ids, positions = ids[:, shared:], positions[:, shared:]
    for _ in range(limit):
        output = network(
            input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True, logits_to_keep=1
        )
        ids, done = _choose(output.logits[:, -1], rows, record)
        if all(done):
            return
        cache, positions, mask = output.cache, positions[:, -1:] + 1, torch.nn.functional.pad(mask, (0, 1), value=1)
        if any(done):
            kept = [place for place, is_done in enumerate(done) if not is_done]
            cache.reorder_cache(torch.tensor(kept, device=ids.device))
            rows, ids, mask, positions = [rows[place] for place in kept], ids[kept], mask[kept], positions[kept]


def _decode_with_transformers(network: PreTrainedModel, ids: Tensor, mask: Tensor, limit: int, record: Record) -> None:
    """Leave the loop to transformers, for architectures whose inputs and caches we do not know."""
    done: list[bool] = []

    def observe(_: Tensor, logits: Tensor) -> Tensor:
        done[:] = _choose(logits, range(len(ids)), record)[1]
        return logits

    def stop(*_: Any, **__: Any) -> Tensor:
        return torch.tensor(done, device=ids.device)

    # The settings are replaced and not merged, since the model's own defaults might sample or penalise repeats.
    ends = stated_ends(network) or None
    network.generation_config = GenerationConfig(max_new_tokens=limit, eos_token_id=ends, pad_token_id=0)
    network.generate(input_ids=ids, attention_mask=mask, logits_processor=[observe], stopping_criteria=[stop])
