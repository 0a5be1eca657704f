"""Load a language model on this machine when it is first needed."""

from functools import cached_property
from typing import TYPE_CHECKING

from alambique.models.resolve import ModelRef

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

MAX_WINDOW = 2048  # attention over a model's whole advertised context would take hours on a CPU
MAX_ITEM_TOKENS = 8192


class LoadedModel:
    """A model, whose weights are loaded when the first exam needs them and then serve all the others."""

    def __init__(self, model: ModelRef, device: str = "auto", exact: bool = True) -> None:
        """Without `exact`, products are in bf16 where the hardware has it, which may flip a near tie."""
        self.model, self.device_name, self._exact = model, device, exact
        self.context = min(model.context or MAX_WINDOW, MAX_ITEM_TOKENS)

    @cached_property
    def device(self) -> "torch.device":
        from alambique.kernels.devices import choose_device

        return choose_device(self.device_name)

    @property
    def batch_tokens(self) -> int:
        return 2048 if self.device.type == "cpu" else 8192

    @cached_property
    def network(self) -> "PreTrainedModel":
        from alambique.kernels.devices import choose_precision
        from alambique.models.load import frozen_model

        return frozen_model(self.model, self.device, precision="fp32" if self._exact else choose_precision(self.device))
