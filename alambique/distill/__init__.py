"""Learning from a teacher's distribution."""

__all__: list[str] = []
