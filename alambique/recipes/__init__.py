"""The built-in recipes, and the wiring from a recipe to the trainer."""

__all__: list[str] = []
