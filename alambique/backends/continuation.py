"""Have llama-server continue a text."""

import unicodedata

from alambique.backends.llama_server import ANY_TEXT, post_json
from alambique.models.sampling import Sampling

SEEDS = 2**32 - 1  # llama.cpp takes the last 32-bit seed to mean a random one.


def served_continuation(url: str, prompt: str, sampling: Sampling) -> str:
    """Return what the llama-server at `url` writes after `prompt`, with the samplers in transformers' order."""
    request = {
        "prompt": unicodedata.normalize("NFC", prompt),
        "n_predict": sampling.max_tokens,
        "samplers": ["penalties", "temperature", "top_p"],
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": -1,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "seed": SEEDS if sampling.seed is None else sampling.seed % SEEDS,
        "grammar": ANY_TEXT,
        "cache_prompt": False,  # A reused prompt rounds differently, so a seed would not repeat its text.
    }
    return post_json(url, "/completion", request)["content"]
