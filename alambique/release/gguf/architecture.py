"""From config.json to the settings that llama.cpp reads.

llama.cpp never sees config.json, so a setting that it lacks would give a file that loads and computes something else.
Those are refused here.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUFWriter

from alambique.errors import InputError
from alambique.files import read_json
from alambique.release.gguf.rope import Rope, read_rope

# What transformers assumes when config.json leaves a key out.
_DEFAULTS: dict[str, dict[str, int]] = {
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "llama": {"max_position_embeddings": 2048},
}
_OTHER_FORMAT = "Release it with --format transformers."


@dataclass(frozen=True)
class Architecture:
    name: str
    vocab_size: int
    context: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    norm_epsilon: float
    tied: bool
    attention_bias: bool
    mlp_bias: bool
    rope: Rope

    def write(self, writer: GGUFWriter) -> None:
        writer.add_context_length(self.context)
        writer.add_embedding_length(self.hidden)
        writer.add_block_count(self.layers)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_feed_forward_length(self.ffn)
        writer.add_layer_norm_rms_eps(self.norm_epsilon)
        writer.add_rope_dimension_count(self.head_dim)
        self.rope.write(writer)


def read_architecture(model: Path) -> Architecture:
    path = model / "config.json"
    config = read_json(path)
    name = str(config.get("model_type"))
    if name not in _DEFAULTS:
        raise InputError(f"{path}: GGUF export covers {', '.join(_DEFAULTS)}, and this is {name}. {_OTHER_FORMAT}")
    config = _DEFAULTS[name] | config

    def size(key: str, default: int | None = None) -> int:
        value = config.get(key) or default
        if not isinstance(value, int) or value < 1:
            raise InputError(f"{path}: {key} must be a positive integer (found {value!r}). Restore the file.")
        return value

    hidden, heads, context = size("hidden_size"), size("num_attention_heads"), size("max_position_embeddings")
    head_dim = size("head_dim", hidden // heads)
    architecture = Architecture(
        name=name,
        vocab_size=size("vocab_size"),
        context=context,
        hidden=hidden,
        layers=size("num_hidden_layers"),
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=head_dim,
        ffn=size("intermediate_size"),
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        tied=bool(config.get("tie_word_embeddings")),
        attention_bias=name != "qwen2" and bool(config.get("attention_bias")),
        mlp_bias=name == "llama" and bool(config.get("mlp_bias")),
        rope=read_rope(config, path, head_dim),
    )
    if config.get("quantization_config"):
        raise InputError(f"{path}: has a quantization_config. Export from the model's unquantised weights.")
    if key := _unsupported_key(config, architecture):
        raise InputError(f"{path}: llama.cpp cannot run {name} with {key} = {config[key]!r}. {_OTHER_FORMAT}")
    return architecture


def _unsupported_key(config: dict[str, Any], shape: Architecture) -> str | None:
    problems = {
        "architectures": any(not name.endswith("ForCausalLM") for name in config.get("architectures") or []),
        "hidden_act": config.get("hidden_act", "silu") not in ("silu", "swish"),
        "is_causal": config.get("is_causal") is False,
        "per_layer_config": bool(config.get("per_layer_config")),
        "attention_bias": shape.name == "qwen3" and shape.attention_bias,
        "head_dim": "head_dim" in config and shape.name == "qwen2" and shape.heads * shape.head_dim != shape.hidden,
        "sliding_window" if shape.name == "llama" else "use_sliding_window": _slides(config, shape),
    }
    return next((key for key, found in problems.items() if found), None)


def _slides(config: dict[str, Any], shape: Architecture) -> bool:
    """Whether some layer sees less than the whole context. Many Qwen configs name a window and never use it."""
    if shape.name == "llama":
        return (config.get("sliding_window") or shape.context) < shape.context
    if not config.get("use_sliding_window") or (config.get("sliding_window", 4096) or shape.context) >= shape.context:
        return False
    if kinds := config.get("layer_types"):
        return "sliding_attention" in kinds
    return config.get("max_window_layers", 28) < shape.layers
