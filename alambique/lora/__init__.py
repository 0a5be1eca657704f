"""LoRA adapters on a pinned base."""

__all__: list[str] = []
