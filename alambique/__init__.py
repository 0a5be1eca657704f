"""Train, distil, adapt and release small language models on the hardware you already have."""

__version__ = "0.1.0"
__all__ = ["__version__"]
