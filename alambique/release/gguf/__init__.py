"""GGUF files for llama.cpp and Ollama, written from a transformers folder. See docs/gguf.md."""

from alambique.release.gguf.export import check_exportable, check_tokenizer, write_adapter, write_model
from alambique.release.gguf.files import GgufFile, card_section, write_gguf_files
from alambique.release.gguf.ollama import MODELFILE
from alambique.release.gguf.quants import Quant, check_quantizer, choose_quants, file_name
from alambique.release.gguf.schema import in_written_order

__all__ = [
    "MODELFILE",
    "GgufFile",
    "Quant",
    "card_section",
    "check_exportable",
    "check_quantizer",
    "check_tokenizer",
    "choose_quants",
    "file_name",
    "in_written_order",
    "write_adapter",
    "write_gguf_files",
    "write_model",
]
