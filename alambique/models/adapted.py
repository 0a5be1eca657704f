"""Load any peft adapter onto its base so that it computes what peft computes, or refuse it with the cause.

Plain LoRA lies over a memory-mapped base. Every other kind may read or change the base's weights, so it gets a base in
fp32 that peft alone has touched, and its logits are checked whenever it is unwrapped or merged.
"""

import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from alambique.errors import InputError
from alambique.kernels.frozen.rows import overlay_rows
from alambique.models.adapter_files import copy_adapter, embedding_rows, has_stray_names, read_adapter_config
from alambique.models.pretrained import isolated, load_pretrained

PROBE_TOKENS = 16
TOLERANCE = 1e-3  # This is a share of the logits' standard deviation, far above fp32's rounding.


def with_plain_lora(frozen: PreTrainedModel, adapter: Path, device: torch.device) -> PreTrainedModel:
    """Lay a plain LoRA adapter over a frozen base, unmerged."""
    model = _attach(frozen, adapter, device).get_base_model()
    overlay_rows(model)
    return model


@isolated()
def with_any_adapter(base: Path, adapter: Path) -> PreTrainedModel:
    """Load `base` in fp32 on the CPU with any kind of adapter, unmerged."""
    adapted = _load_with_peft(base, adapter)
    with _refusing(adapter, "run outside peft's own wrapper"):
        _check_same(_probe(adapted.get_base_model()), _probe(adapted))
    return adapted.get_base_model()


@isolated()
def merged_by_peft(base: Path, adapter: Path) -> PreTrainedModel:
    """Return a plain transformers model, in fp32, with any kind of adapter merged into it."""
    adapted = _load_with_peft(base, adapter)
    with _refusing(adapter, "be merged into its base"):
        expected = _probe(adapted)
        _untie(adapted)
        model = adapted.merge_and_unload()
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        model.config.tie_word_embeddings = torch.equal(embedding.weight, head.weight)
        if model.config.tie_word_embeddings:
            head.weight = embedding.weight
        _check_same(_probe(model), expected)
    return model


def _load_with_peft(base: Path, adapter: Path) -> PeftModel:
    read_adapter_config(adapter)
    model = load_pretrained(base, base)
    if (rows := embedding_rows(adapter)) and rows != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(rows, mean_resizing=False)  # The adapter's own rows replace them all.
    torch.manual_seed(0)  # Some kinds redo a randomised SVD of the base as they load.
    return _attach(model, adapter, torch.device("cpu")).eval().requires_grad_(False)


def _attach(model: PreTrainedModel, adapter: Path, device: torch.device) -> PeftModel:
    with tempfile.TemporaryDirectory() as scratch:
        if renamed := has_stray_names(adapter):
            copy_adapter(adapter, Path(scratch))
        with _refusing(adapter, "be loaded onto its base"):
            # By default peft only warns of tensors that it could not place, and the model is then the base.
            return PeftModel.from_pretrained(
                model, scratch if renamed else adapter, torch_device=str(device), strict_adapter_check="error"
            )


@contextmanager
def _refusing(adapter: Path, action: str) -> Iterator[None]:
    """Report whatever peft raises as bad input. Its forty methods share no class of error."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "Unexpected keyword arguments")  # A setting of a newer peft was dropped.
            yield
    except (MemoryError, InputError):
        raise
    except Exception as error:
        cause = re.sub(r"(\['[^']*'), '[^\]]*\]", r"\1, …]", " ".join(str(error).split()))[:400]
        cause = f"it has no tensor {cause}" if isinstance(error, KeyError) else cause or type(error).__name__
        kind = read_adapter_config(adapter)["peft_type"]
        raise InputError(f"{adapter}: this {kind} adapter cannot {action}: {cause}") from error


def _untie(adapted: PeftModel) -> None:
    """Give each layer its own copy of a shared weight, so that merging into one layer leaves the others alone."""
    seen = set()
    for module in adapted.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in seen:
                setattr(module, name, nn.Parameter(weight.clone(), requires_grad=False))
            seen.add(weight)


@torch.no_grad()
def _probe(model: nn.Module) -> Tensor:
    """Return the logits [tokens, vocabulary] of ids that span the vocabulary, whose last rows are the added ones."""
    ids = torch.linspace(0, model.config.get_text_config().vocab_size - 1, PROBE_TOKENS).long()  # type: ignore[union-attr, operator]
    return model(input_ids=ids[None], use_cache=False).logits[0]


def _check_same(found: Tensor, expected: Tensor) -> None:
    if found.shape != expected.shape or not (found - expected).std() <= TOLERANCE * expected.std():
        raise ValueError("its logits would not be those that peft gives")
