"""Small encoders that choose between options."""

__all__: list[str] = []
