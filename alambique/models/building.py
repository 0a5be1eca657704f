"""Where weights come from: a fresh shape, or a pinned model. transformers' own classes, never remote code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, Qwen3Config

from alambique.config.schema import Frozen, Model
from alambique.data.vocabulary import Vocabulary
from alambique.errors import InputError
from alambique.models.devices import Precision
from alambique.models.fast import speed_up
from alambique.models.frozen import load_frozen
from alambique.models.resolve import ModelRef


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def fresh_config(shape: Model, vocab_size: int, end: int, context: int) -> PreTrainedConfig:
    # No pad_token_id: it would be the end token's, and transformers zeroes that embedding.
    return Qwen3Config(
        vocab_size=vocab_size,
        hidden_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        intermediate_size=shape.ffn,
        max_position_embeddings=context,
        initializer_range=shape.init_std,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_theta},
        tie_word_embeddings=True,
        bos_token_id=end,
        eos_token_id=end,
    )


@contextmanager
def loading(model: ModelRef, kind: str = "a causal language model") -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, SafetensorError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"{model.name} cannot be loaded as {kind}: {cause}") from error


def stored_config(model: ModelRef) -> PreTrainedConfig:
    with loading(model.check_language_model()):
        config = AutoConfig.from_pretrained(model.base.folder, trust_remote_code=False)
    model.check_architecture()
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{model.name} is a {config.model_type} model, not a causal language model.")
    return config


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The model without its weights, to count and check."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def fresh_model(config: PreTrainedConfig, device: torch.device) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device)
    model.generation_config.pad_token_id = config.eos_token_id
    speed_up(model)
    return model


def trainable_model(base: ModelRef, device: torch.device) -> PreTrainedModel:
    with loading(base):
        model, report = AutoModelForCausalLM.from_pretrained(
            base.fetch(), dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    if report["missing_keys"]:
        raise InputError(f"{base.name}: its weights lack {min(report['missing_keys'])}. Restore the files.")
    speed_up(model.to(device))
    return model


def frozen_model(
    model: ModelRef, device: torch.device, mode: Frozen = "exact", precision: Precision = "fp32"
) -> PreTrainedModel:
    """Any MODEL, to be read and not trained. An adapter is laid over its base, unmerged."""
    stored_config(model)
    with loading(model):
        loaded = load_frozen(model.base.fetch(), mode, device, precision)
        if model.is_adapter:
            from peft import PeftModel

            from alambique.models.frozen.rows import overlay_rows

            if not any(model.fetch().glob("adapter_model.safetensors")):
                raise InputError(f"{model.name}: no adapter_model.safetensors, and pickles are never loaded.")
            loaded = PeftModel.from_pretrained(loaded, model.folder, torch_device=str(device)).get_base_model()
            overlay_rows(loaded)
    speed_up(loaded)
    return loaded.eval()


def save_model(model: PreTrainedModel, vocabulary: Vocabulary, folder: Path) -> None:
    model.save_pretrained(folder)
    vocabulary.save(folder)
