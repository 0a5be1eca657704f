"""Release folders, GGUF, cards, checksums and publishing."""

__all__: list[str] = []
