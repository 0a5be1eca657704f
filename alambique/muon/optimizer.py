"""The Muon optimizer. Matrices of one shape are orthogonalised together, which is what makes small ones cheap."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from alambique.muon.newton_schulz import orthogonalize

STACK_ELEMENTS = 1 << 24  # bounds the working memory of one batched iteration, per process


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised, scaled by sqrt(max(1, rows / columns)), with decoupled weight decay.

    Give it 2-D inner matrices only; embeddings, the head and norms belong with AdamW. `dtype` is that of the
    Newton-Schulz products. With a `process_group` whose members hold equal gradients, they share that work.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.01,
        *,
        dtype: torch.dtype | None = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0 and 0 <= momentum < 1):
            raise ValueError(
                f"need lr >= 0, weight_decay >= 0, 0 <= momentum < 1; got {lr}, {weight_decay}, {momentum}"
            )
        self.dtype = dtype
        self.process_group = process_group
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"dtype": self.dtype, "process_group": self.process_group}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for weight in self.param_groups[-1]["params"]:
            if weight.ndim != 2:
                self.param_groups.pop()
                raise ValueError(f"Muon takes 2-D matrices, got shape {tuple(weight.shape)}; give that one to AdamW")

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weights in self._stacks(group["params"]):
                rows, columns = weights[0].shape
                updates = self._orthogonalize(torch.stack([self._nesterov(w, group["momentum"]) for w in weights]))
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.add_(update, alpha=-group["lr"] * max(1.0, rows / columns) ** 0.5)
        return loss

    def _stacks(self, weights: list[Tensor]) -> Iterator[list[Tensor]]:
        alike = defaultdict(list)
        for weight in weights:
            if weight.grad is not None:
                alike[weight.shape, weight.dtype, weight.device].append(weight)
        processes = self.process_group.size() if self.process_group else 1
        for same in alike.values():
            size = max(1, STACK_ELEMENTS // same[0].numel()) * processes
            for start in range(0, len(same), size):
                yield same[start : start + size]

    def _nesterov(self, weight: Tensor, momentum: float) -> Tensor:
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        return weight.grad.lerp(state["momentum_buffer"].lerp_(weight.grad, 1 - momentum), momentum)

    def _orthogonalize(self, stack: Tensor) -> Tensor:
        if self.process_group is None:
            return orthogonalize(stack, self.dtype)
        processes, rank = self.process_group.size(), self.process_group.rank()
        share = -(-len(stack) // processes)
        mine = stack[rank * share : (rank + 1) * share]
        padded = stack.new_zeros(share, *stack.shape[1:])
        if len(mine):
            padded[: len(mine)] = orthogonalize(mine, self.dtype)
        shares = [torch.empty_like(padded) for _ in range(processes)]
        dist.all_gather(shares, padded, group=self.process_group)
        return torch.cat(shares)[: len(stack)]
