"""Faster training and scoring on a CPU for transformers' own model classes."""

from transformers import PreTrainedModel

__all__ = ["kernels_in_use", "speed_up"]


def speed_up(model: PreTrainedModel) -> None:
    """Make the forward and backward passes of `model` fast on a CPU, in place."""


def kernels_in_use() -> bool:
    return False
