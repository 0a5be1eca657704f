"""Measure what a generated token costs on this machine, in prompt tokens."""

from statistics import median
from time import perf_counter
from typing import TYPE_CHECKING

from alambique.models.resolve import ModelRef

if TYPE_CHECKING:
    from transformers import PreTrainedModel

REPEATS = 3
STEPS = 8
LONGEST_PROMPT = 512


def measure_decode_cost(model: ModelRef, prompt_tokens: int, device_name: str = "auto") -> float:
    """Return the time of a generated token divided by that of a prompt token, in transformers.

    The prompt has the data's usual length, since a short prompt gains less from being processed in one pass.
    """
    from alambique.kernels.devices import choose_device, choose_precision
    from alambique.models.load import frozen_model

    device = choose_device(device_name)
    loaded = frozen_model(model, device, "exact", choose_precision(device))
    length = max(1, min(prompt_tokens, LONGEST_PROMPT, (model.context or LONGEST_PROMPT) - STEPS))
    read, written = seconds_per_token(loaded, length)
    return round(written / read, 2)


def seconds_per_token(network: "PreTrainedModel", prompt_tokens: int) -> tuple[float, float]:
    """Return the time that a prompt token takes, and the time that a generated token takes."""
    import torch

    prompt = torch.arange(prompt_tokens, device=network.device)[None] % network.config.get_text_config().vocab_size
    read, written = list[float](), list[float]()
    with torch.no_grad():
        for _ in range(1 + REPEATS):
            ids, cache, times = prompt, None, []
            for _ in range(1 + STEPS):
                started = perf_counter()
                output = network(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=1)
                ids, cache = output.logits[:, -1:].argmax(-1), output.cache
                ids.item()  # This waits for an accelerator to finish.
                times.append(perf_counter() - started)
            read.append(times[0] / prompt_tokens)
            written.append(median(times[1:]))
    return median(read[1:]), median(written[1:])  # The first pass is a warm-up.
