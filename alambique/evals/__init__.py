"""Scores for any causal model."""

__all__: list[str] = []
