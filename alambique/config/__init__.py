"""The recipe schema, and reading recipes with their overrides."""

__all__: list[str] = []
