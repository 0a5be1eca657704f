"""The one training loop, its checkpoints, and cross-entropy."""

__all__: list[str] = []
