"""Rotary position settings, from `rope_scaling` (transformers 4) or `rope_parameters` (5) in config.json."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, RopeScalingType

from alambique.errors import InputError

# llama.cpp fixes these for our architectures, whatever the file says.
_FIXED_IN_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: RopeScalingType | None = None
    factor: float = 1.0
    original_context: int = 0
    attention_factor: float = 1.0  # on top of the 1 + 0.1 ln(factor) that llama.cpp applies to YaRN
    divisors: tuple[float, ...] = ()  # one per frequency; llama3 scaling travels as a tensor

    def write(self, writer: GGUFWriter) -> None:
        writer.add_rope_freq_base(self.theta)
        if self.scaling is not None:
            writer.add_rope_scaling_type(self.scaling)
            writer.add_rope_scaling_factor(self.factor)
        if self.scaling is RopeScalingType.YARN:
            writer.add_rope_scaling_orig_ctx_len(self.original_context)
            writer.add_rope_scaling_attn_factors(self.attention_factor)


def read_rope(config: dict[str, Any], path: Path, head_dim: int) -> Rope:
    def unsupported(setting: str) -> InputError:
        return InputError(
            f"{path}: {setting} cannot be carried into a {config['model_type']} GGUF. "
            "Release it with --format transformers."
        )

    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    rope = outer | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    theta = rope.get("rope_theta", 10_000.0)
    context = config["max_position_embeddings"]
    original = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings", context)
    if any(isinstance(value, dict) for value in rope.values()):
        raise unsupported("rope_parameters by layer type")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise unsupported(f"partial_rotary_factor = {rope['partial_rotary_factor']}")
    try:
        if kind == "default":
            return Rope(theta)
        if kind == "linear":
            return Rope(theta, RopeScalingType.LINEAR, rope["factor"])
        if kind == "llama3" and config["model_type"] == "llama":  # the Qwen graphs take no such tensor
            return Rope(theta, divisors=_llama3_divisors(rope, theta, head_dim, original))
        if kind == "yarn":
            for key, fixed in _FIXED_IN_YARN.items():
                if rope.get(key) not in (None, fixed):
                    raise unsupported(f"YaRN's {key} = {rope[key]}")
            factor = rope["factor"] or context / original
            return Rope(theta, RopeScalingType.YARN, factor, original, _yarn_attention_factor(rope, factor))
    except KeyError as key:
        raise InputError(f"{path}: rope scaling {kind!r} needs {key}. Add it.") from None
    raise unsupported(f"rope scaling {kind!r}")


def _yarn_attention_factor(rope: dict[str, Any], factor: float) -> float:
    def gain(weight: float) -> float:
        return 1.0 + 0.1 * weight * math.log(max(factor, 1.0))

    if rope.get("attention_factor") is not None:
        return rope["attention_factor"] / gain(1.0)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) / gain(1.0)
    return 1.0


def _llama3_divisors(rope: dict[str, Any], theta: float, head_dim: int, original: int) -> tuple[float, ...]:
    """Frequencies that turn often within the original context stay; slow ones are divided by `factor`."""
    few, many = rope["low_freq_factor"], rope["high_freq_factor"]
    divisors = []
    for pair in range(head_dim // 2):
        turns = original * theta ** (-2 * pair / head_dim) / math.tau
        kept = 1.0 if turns >= many else 0.0 if turns <= few else (turns - few) / (many - few)
        divisors.append(1.0 / (kept + (1.0 - kept) / rope["factor"]))
    return tuple(divisors)
