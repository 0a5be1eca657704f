"""Say how a text is to be continued, in torch or in llama.cpp."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float  # 0 is greedy.
    top_p: float
    repetition_penalty: float
    seed: int | None
