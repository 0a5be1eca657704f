"""Build a model from a fresh shape or from pinned weights, with transformers' own classes and no remote code."""

from contextlib import suppress
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, Qwen3Config

from alambique.config.schema import Model
from alambique.config.values import Frozen
from alambique.data.tokens.chat import AnswerEncoder
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import InputError
from alambique.formatting import first_few
from alambique.kernels.devices import Precision
from alambique.kernels.fast import speed_up
from alambique.models.adapter_files import embedding_rows, is_plain_lora
from alambique.models.compatibility import make_portable
from alambique.models.frozen import load_frozen
from alambique.models.pretrained import isolated, load_pretrained, loading
from alambique.models.resolve import ModelRef

ALIGNMENT = 8  # A GPU multiplies an output layer of any other height much more slowly.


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
        tie_word_embeddings=shape.init != "bigrams",
        bos_token_id=end,
        eos_token_id=end,
    )


def stored_config(model: ModelRef) -> PreTrainedConfig:
    """Return the config of a causal language model whose tokenizer fits it, and refuse any other."""
    with loading(model.check_language_model().name):
        config = AutoConfig.from_pretrained(model.base.folder, trust_remote_code=False)
    model.check_architecture()
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{model.name} is a {config.model_type} model, not a causal language model.")
    brought = embedding_rows(model.fetch()) if model.is_adapter else None
    check_tokens_have_rows(model, brought or config.get_text_config().vocab_size)
    return config


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """Return the model without its weights, to count and check them."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def fresh_model(config: PreTrainedConfig, device: torch.device) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device)
    model.generation_config.pad_token_id = config.eos_token_id
    speed_up(model)
    return model


def trainable_model(base: ModelRef, device: torch.device) -> PreTrainedModel:
    model = load_pretrained(base.fetch(), base.name)
    speed_up(model.to(device))
    return model


def frozen_model(
    model: ModelRef, device: torch.device, mode: Frozen = "exact", precision: Precision | None = None
) -> PreTrainedModel:
    """Load any MODEL to be run and not trained. An adapter is laid over its base, unmerged."""
    stored_config(model)
    with isolated(), loading(model.name):
        return frozen_folder(model.base.fetch(), model.fetch() if model.is_adapter else None, device, mode, precision)


def frozen_folder(
    base: Path, adapter: Path | None, device: torch.device, mode: Frozen = "exact", precision: Precision | None = None
) -> PreTrainedModel:
    """Load the transformers folder `base`, with the peft folder `adapter` if one is given."""
    if adapter and not is_plain_lora(adapter):
        from alambique.models.adapted import with_any_adapter

        return with_any_adapter(base, adapter).to(device)
    loaded = load_frozen(base, mode, device, precision)
    if adapter:
        from alambique.models.adapted import with_plain_lora

        loaded = with_plain_lora(loaded, adapter, device)
    speed_up(loaded)
    return loaded.eval()


def check_tokens_have_rows(model: ModelRef, rows: int) -> None:
    """Refuse a tokenizer that can give an id beyond the `rows` of the model's embedding."""
    if not any((folder / "tokenizer.json").is_file() for folder in (model.folder, model.base.folder)):
        return
    vocabulary = model.vocabulary
    placeholder = vocabulary.special_id("image_token")  # Text-only Gemma 3 has one without a row, and never meets it.
    beyond = [vocabulary.backend.id_to_token(token) for token in range(rows, vocabulary.size) if token != placeholder]
    if beyond := [repr(token) for token in beyond if token is not None]:
        fix = "save the adapter with save_embedding_layers=True" if model.is_adapter else "save the model again"
        raise InputError(
            f"{model.name} has {rows:,} embedding rows, so its tokenizer's {first_few(beyond, 3)} would have none. "
            f"Restore its own tokenizer, or call resize_token_embeddings and {fix}."
        )


def save_model(model: PreTrainedModel, vocabulary: Vocabulary, folder: Path) -> None:
    model.save_pretrained(folder)
    vocabulary.save(folder)
    make_portable(folder)


def rows_for(vocabulary: Vocabulary, rows: int) -> int:
    return rows if vocabulary.size <= rows else ALIGNMENT * -(-vocabulary.size // ALIGNMENT)


@torch.no_grad()
def add_chat_rows(model: PreTrainedModel, vocabulary: Vocabulary, old_size: int) -> None:
    """Give each new token the row of the end token, which already means that a text stops, and spare rows the mean."""
    old_rows = model.get_input_embeddings().num_embeddings
    if (rows := rows_for(vocabulary, old_rows)) > old_rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    head = model.get_output_embeddings()
    for weight in (model.get_input_embeddings().weight, *head.parameters()):
        weight[old_rows:] = weight[:old_size].mean(0)
        weight[old_size : vocabulary.size] = weight[vocabulary.end]


def stated_ends(model: PreTrainedModel) -> list[int]:
    stated = model.generation_config.eos_token_id
    return stated if isinstance(stated, list) else [] if stated is None else [stated]


def stop_at_turn_end(model: PreTrainedModel, vocabulary: Vocabulary) -> None:
    """Add the token that ends the chat template's turns to those at which `model` stops."""
    with suppress(InputError):  # A template that refuses a plain exchange need not stop training on other text.
        if (turn_end := AnswerEncoder(vocabulary).turn_end) not in (ends := stated_ends(model) or [vocabulary.end]):
            model.generation_config.eos_token_id = [turn_end, *ends]
