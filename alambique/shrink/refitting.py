"""Refit a matrix by least squares, and find the groups of its inputs that the fit can best do without."""

import torch
from torch import Tensor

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
            self._gram += inputs.T @ inputs
            self._cross += targets.float().T @ inputs
        self._examples += len(inputs)

    def solve(self, columns: Tensor | None = None) -> Tensor:
        """Return the best W [outputs, columns] that reads those inputs alone, in float64."""
        return self._fit(columns)[0]

    def best_groups(self, groups: int, wanted: int) -> Tensor:
        """Split the inputs into equal `groups`, and return the `wanted` ones whose loss would add most error.

        The error that dropping a group adds after refitting is Optimal Brain Surgeon's (Hassibi and Stork, 1992).
        """
        columns = torch.arange(len(self._gram), device=self._gram.device).view(groups, -1)
        kept, width = torch.arange(groups, device=columns.device), columns.shape[1]
        while len(kept) > wanted:
            weight, inverse = self._fit(columns[kept].flatten())
            own = inverse.view(len(kept), width, len(kept), width).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
            rows = weight.T.reshape(len(kept), width, -1)
            harm = (rows * torch.linalg.solve(own, rows)).sum((1, 2))
            count = max(wanted, len(kept) - max(1, -((wanted - groups) // ROUNDS)))
            kept = kept[harm.argsort(descending=True, stable=True)[:count].sort().values]
        return kept

    def _fit(self, columns: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the fit, and the inverse of its regularised Gram matrix."""
        energy = self._gram.diagonal()
        # The fewer examples there are for each input, the more the prior counts.
        ridge = max(LEAST_RIDGE, len(energy) / max(self._examples, 1)) * (energy + 0.01 * energy.mean() + 1e-12)
        gram, cross = self._gram + torch.diag(ridge), self._cross + self._prior * ridge
        if columns is not None:
            gram, cross = gram[columns][:, columns], cross[:, columns]
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram)).contiguous()
        return cross @ inverse, inverse
