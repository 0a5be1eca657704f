"""Rebuild a model's vocabulary for one task."""

__all__: list[str] = []
