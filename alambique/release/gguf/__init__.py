"""GGUF files for llama.cpp, written from a transformers folder without a llama.cpp checkout. See docs/gguf.md."""

from alambique.release.gguf.export import check_exportable, write_adapter, write_model

__all__ = ["check_exportable", "write_adapter", "write_model"]
