"""Refit a matrix by least squares, and find the groups of its inputs that the fit can best do without."""

import torch
from torch import Tensor

from alambique.kernels.fast.products import transposed_product

ROUNDS = 8  # Groups are dropped in rounds, since two that stand in for each other both look useless at first.
LEAST_RIDGE = 0.01


class Regression:
    """Fits y = W x from batches of examples. The ridge pulls W towards a prior and not towards zero."""

    def __init__(self, prior: Tensor) -> None:
        """`prior` is [outputs, inputs]."""
        self._prior, self._examples = prior.double(), 0
        self._gram = self._prior.new_zeros(prior.shape[1], prior.shape[1])
        self._cross = torch.zeros_like(self._prior)

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        with torch.autocast(inputs.device.type, enabled=False):
            inputs = inputs.float()
            self._gram += transposed_product(inputs, inputs)
            self._cross += transposed_product(targets.float(), inputs)
        self._examples += len(inputs)

    def solve(self) -> Tensor:
        """Return the best W [outputs, inputs], in float64."""
        return self._fit()[0]

    def solve_with_groups(self, groups: int, wanted: int) -> tuple[Tensor, Tensor]:
        """Split the inputs into equal `groups`, and keep the `wanted` ones whose loss would add most error.

        Return their numbers, and the best W that reads them alone. The error that dropping a group adds, and the fit
        without it, are Optimal Brain Surgeon's (Hassibi and Stork, 1992), which needs only one inversion.
        """
        weight, inverse = self._fit()
        kept, width = torch.arange(groups, device=weight.device), len(inverse) // groups
        while len(kept) > wanted:
            own = inverse.view(len(kept), width, len(kept), width).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
            rows = weight.T.reshape(len(kept), width, -1)
            harm = (rows * torch.linalg.solve(own, rows)).sum((1, 2))
            count = max(wanted, len(kept) - max(1, -((wanted - groups) // ROUNDS)))
            stays = torch.zeros_like(kept, dtype=torch.bool)
            stays[harm.argsort(descending=True, stable=True)[:count]] = True
            kept, (weight, inverse) = kept[stays], _without(weight, inverse, stays.repeat_interleave(width))
        return kept, weight

    def _fit(self) -> tuple[Tensor, Tensor]:
        """Return the fit, and the inverse of its regularised Gram matrix."""
        energy = self._gram.diagonal()
        # The fewer examples there are for each input, the more the prior counts.
        ridge = max(LEAST_RIDGE, len(energy) / max(self._examples, 1)) * (energy + 0.01 * energy.mean() + 1e-12)
        gram, cross = self._gram + torch.diag(ridge), self._cross + self._prior * ridge
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram)).contiguous()
        return cross @ inverse, inverse


def _without(weight: Tensor, inverse: Tensor, stays: Tensor) -> tuple[Tensor, Tensor]:
    """Return a fit and its inverse Gram matrix as they would be with only the inputs that `stays` marks."""
    left, gone = stays.nonzero()[:, 0], (~stays).nonzero()[:, 0]
    across = inverse[gone][:, left]
    moved = torch.linalg.solve(inverse[gone][:, gone], across)
    remaining = inverse.index_select(0, left).index_select(1, left).addmm_(across.T, moved, alpha=-1)
    return weight[:, left] - weight[:, gone] @ moved, remaining
