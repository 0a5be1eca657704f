"""Talk to a model: llama.cpp's server, and a chat in the terminal."""

__all__: list[str] = []
