"""From users' files to batches of tokens, without torch."""

__all__: list[str] = []
