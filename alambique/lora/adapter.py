"""Attach a LoRA adapter with peft, and save it with its base pinned."""

from pathlib import Path

from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from alambique.config.schema import Lora
from alambique.errors import InputError
from alambique.files import write_json
from alambique.kernels.frozen.adapted import fuse_adapters
from alambique.kernels.frozen.rows import overlay_rows
from alambique.models.resolve import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelRef


def attach_adapter(model: PreTrainedModel, settings: Lora) -> PeftModel:
    """Changes `model` in place. Only the adapter's weights are left to train, and the rows of any new tokens."""
    head = model.get_output_embeddings()  # often tied to the embedding, so an update to it could not be merged
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head}
    kinds = sorted({name.rpartition(".")[2] for name in layers})
    targets = kinds if settings.targets == ["all-linear"] else sorted(set(settings.targets))
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            raise InputError(f"lora.targets: the base has no layer {target}. Choose from {', '.join(kinds)}.")
    config = LoraConfig(
        task_type="CAUSAL_LM" if model.can_generate() else None,
        r=settings.rank,
        lora_alpha=int(settings.alpha) if settings.alpha.is_integer() else settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=targets,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        trainable_token_indices=_new_rows(model),
    )
    adapted = get_peft_model(model, config)
    overlay_rows(model)
    fuse_adapters(model)
    return adapted


def _new_rows(model: PreTrainedModel) -> dict[str, list[int]] | None:
    """The rows that `alambique vocab` added, by layer. peft makes a tied output layer follow the embedding."""
    match getattr(model.config, "adapted_vocabulary", None):
        case None:
            return None
        case {"new_ids": [int(first), int(stop)]} if 0 <= first <= stop <= len(model.get_input_embeddings().weight):
            layers = [model.get_input_embeddings()]
            layers += [] if model.config.tie_word_embeddings else [model.get_output_embeddings()]
            rows = list(range(first, stop))
            return {name: rows for name, layer in model.named_modules() if rows and layer in layers} or None
    raise InputError("the base's config.json: adapted_vocabulary.new_ids is not a range of its rows. Restore the file.")


def save_adapter(adapted: PeftModel, base: ModelRef, folder: Path) -> None:
    """Not peft's save_pretrained, which reads the base's config from main and writes a card with local paths."""
    weights = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    save_file({name: w.contiguous() for name, w in weights.items()}, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    config = {
        key: sorted(value) if isinstance(value, set) else value
        for key, value in adapted.peft_config["default"].to_dict().items()
    }
    pinned = {"base_model_name_or_path": base.hub_name or str(base.folder), "revision": base.revision}
    write_json(folder / ADAPTER_CONFIG, dict(sorted((config | pinned | {"inference_mode": True}).items())))
    base.vocabulary.save(folder)
    base.remember()
