"""Describe what a model answered, whether it ran here or behind an API."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reply:
    text: str
    ended: bool  # The model stopped by itself, and not at the token limit.
    confidence: float | None = None  # This is the product of its tokens' probabilities, where they are known.
    refusal: str | None = None  # This says why there is no answer.
    prompt_tokens: int = 0
    completion_tokens: int = 0
    failed: bool = False  # The refusal comes from the server and not from the model, so asking again may help.
