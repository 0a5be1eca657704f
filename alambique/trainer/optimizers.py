"""Step, schedule and store two optimizers as one: Muon for the inner matrices, and AdamW for the rest."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from alambique.config.schema import Optimizer
from alambique.kernels.devices import Precision
from alambique.kernels.fast.products import stacked_product
from alambique.muon import Muon
from alambique.trainer.scaling import LossScale

LOSS_SCALE = "loss_scale"  # Its key in a checkpoint, which only an fp16 run has.


class Optimizers:
    def __init__(self, model: nn.Module, settings: Optimizer, precision: Precision, shared: bool) -> None:
        assert settings.muon_lr and settings.adamw_lr
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.clip, self.loss_scale = settings.clip, LossScale(enabled=precision == "fp16")
        inner = inner_matrices(model)
        matrices = [weight for name, weight in self.weights.items() if name in inner]
        others = [weight for name, weight in self.weights.items() if name not in inner]
        self._all: list[torch.optim.Optimizer] = []
        adamw_groups = [{"params": others, "weight_decay": 0.0}] if others else []
        if settings.name == "muon":
            dtype = torch.bfloat16 if precision == "bf16" else torch.float32
            group = dist.group.WORLD if shared else None
            options: dict[str, Any] = {"weight_decay": settings.weight_decay, "normalize": settings.normalize}
            options |= {"dtype": dtype, "product": stacked_product, "process_group": group}
            self._all.append(Muon(matrices, settings.muon_lr, **options))
        else:
            adamw_groups.insert(0, {"params": matrices, "weight_decay": settings.weight_decay})
        if adamw_groups:
            fused = matrices[0].device.type in ("cuda", "cpu")
            rates = settings.adamw_lr, (0.9, 0.95), settings.adamw_epsilon
            self._all.append(torch.optim.AdamW(adamw_groups, *rates, fused=fused))
        self._peaks = [(group, group["lr"]) for optimizer in self._all for group in optimizer.param_groups]

    def clip_gradients(self) -> Tensor:
        """Undo the loss scale, clip the gradients, and return their norm before clipping."""
        if self.loss_scale.enabled:
            gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
            torch._foreach_mul_(gradients, 1 / self.loss_scale.value)
        return nn.utils.clip_grad_norm_(self.weights.values(), self.clip)

    def step(self, factor: float) -> float:
        """Update the weights at `factor` times the peak rates, and return the inner matrices' learning rate."""
        for group, peak in self._peaks:
            group["lr"] = peak * factor
        for optimizer in self._all:
            optimizer.step()
        self.loss_scale.count_step()
        return self._peaks[0][0]["lr"]

    def zero_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def tensors(self) -> dict[str, Tensor]:
        """Return the state by `moment/weight name`, a key that outlives any change in the order of groups."""
        scale = self.loss_scale
        return ({LOSS_SCALE: torch.tensor([scale.exponent, scale.good_steps])} if scale.enabled else {}) | {
            f"{key}/{name}": value
            for optimizer in self._all
            for name, weight in self.weights.items()
            for key, value in optimizer.state.get(weight, {}).items()
        }

    def load(self, tensors: dict[str, Tensor]) -> None:
        owners = {
            weight: optimizer for optimizer in self._all for g in optimizer.param_groups for weight in g["params"]
        }
        for key, value in tensors.items():
            if key == LOSS_SCALE:
                self.loss_scale.exponent, self.loss_scale.good_steps = value.tolist()
                continue
            moment, _, name = key.partition("/")
            weight = self.weights[name]
            on_host = moment == "step" and not owners[weight].defaults.get("fused")
            owners[weight].state[weight][moment] = value.to("cpu" if on_host else weight.device, copy=True)


def inner_matrices(model: nn.Module) -> set[str]:
    """Return the names of the 2-D weights that are neither an embedding nor the output layer."""
    outer = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    outer += [model.get_input_embeddings(), model.get_output_embeddings()]  # type: ignore[operator]
    excluded = {weight for module in outer if module is not None for weight in module.parameters()}
    return {name for name, weight in model.named_parameters() if weight.ndim == 2 and weight not in excluded}
