"""Step weights with Muon. Matrices of one shape are orthogonalised together, which makes small ones cheap."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from alambique.muon.newton_schulz import Product, orthogonalize, plain_product

# These bound the memory of one batched iteration, per process. On a CPU, a larger one would be mapped anew each time.
STACK_ELEMENTS, CPU_STACK_ELEMENTS = 1 << 24, 1 << 22
VARIANCE_DECAY = 0.95


class Muon(torch.optim.Optimizer):
    """Applies Nesterov momentum, orthogonalised and scaled by sqrt(max(1, rows / columns)), and decoupled decay.

    Give it 2-D inner matrices only; embeddings, the head and norms belong with AdamW. `dtype` is that of the
    Newton-Schulz products, and `product` may take those in fp32 faster. With a `process_group` whose members hold
    equal gradients, they share that work.

    Orthogonalising leaves the vectors along a matrix's longer side, its neurons, with uneven lengths. `normalize`
    evens them out by a running mean of their squares, and keeps the update's norm (NorMuon, arXiv 2510.05491).
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.01,
        *,
        normalize: bool = False,
        dtype: torch.dtype | None = None,
        product: Product = plain_product,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0 and 0 <= momentum < 1):
            raise ValueError(
                f"need lr >= 0, weight_decay >= 0, 0 <= momentum < 1; got {lr}, {weight_decay}, {momentum}"
            )
        self.normalize, self.dtype, self.product = normalize, dtype, product
        self.process_group = process_group
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def __getstate__(self) -> dict[str, Any]:
        own = "normalize", "dtype", "product", "process_group"
        return super().__getstate__() | {key: getattr(self, key) for key in own}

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
                updates = self._orthogonalize(self._nesterov(weights, group["momentum"]))
                if self.normalize:
                    updates = self._normalized(weights, updates)
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(weights, updates.unbind(), alpha=-group["lr"] * max(1.0, rows / columns) ** 0.5)
        return loss

    def _stacks(self, weights: list[Tensor]) -> Iterator[list[Tensor]]:
        alike = defaultdict(list)
        for weight in weights:
            if weight.grad is not None:
                alike[weight.shape, weight.dtype, weight.device].append(weight)
        processes = self.process_group.size() if self.process_group else 1
        for same in alike.values():
            size = max(1, (CPU_STACK_ELEMENTS if same[0].is_cpu else STACK_ELEMENTS) // same[0].numel()) * processes
            for start in range(0, len(same), size):
                yield same[start : start + size]

    def _moments(self, name: str, weights: list[Tensor], shape: torch.Size) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = weight.new_zeros(shape)
        return [self.state[weight][name] for weight in weights]

    def _nesterov(self, weights: list[Tensor], momentum: float) -> Tensor:
        """Update the momentum of `weights`, and return their directions [len(weights), rows, columns]."""
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        buffers = self._moments("momentum_buffer", weights, weights[0].shape)
        torch._foreach_lerp_(buffers, gradients, 1 - momentum)
        stack = torch.stack(gradients)
        torch._foreach_lerp_(stack.unbind(), buffers, momentum)
        return stack

    def _normalized(self, weights: list[Tensor], updates: Tensor) -> Tensor:
        squares = updates.square().mean(2 if updates.size(1) >= updates.size(2) else 1, keepdim=True)
        means = self._moments("neuron_variance", weights, squares.shape[1:])
        torch._foreach_lerp_(means, squares.unbind(), 1 - VARIANCE_DECAY)
        scales = torch.stack(means).clamp_(min=1e-12).reciprocal_()
        before, after = (part.sum((1, 2), keepdim=True) for part in (squares, squares * scales))
        return updates.mul_(scales.mul_(before / after.clamp_(min=1e-12)).sqrt_())

    def _orthogonalize(self, stack: Tensor) -> Tensor:
        if self.process_group is None:
            return orthogonalize(stack, self.dtype, self.product)
        processes, rank = self.process_group.size(), self.process_group.rank()
        share = -(-len(stack) // processes)
        mine = stack[rank * share : (rank + 1) * share]
        padded = stack.new_zeros(share, *stack.shape[1:])
        if len(mine):
            padded[: len(mine)] = orthogonalize(mine, self.dtype, self.product)
        shares = [torch.empty_like(padded) for _ in range(processes)]
        dist.all_gather(shares, padded, group=self.process_group)
        return torch.cat(shares)[: len(stack)]
