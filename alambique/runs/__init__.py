"""Reading and writing a run folder."""

__all__: list[str] = []
