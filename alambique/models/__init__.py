"""Finding, building, loading and running models."""

__all__: list[str] = []
