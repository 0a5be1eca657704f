"""Push a matrix's singular values towards 1 with matmuls alone, instead of an SVD.

Each step multiplies X by a polynomial of its Gram matrix X Xᵀ. In fp32, a wide matrix takes several steps on that small
matrix alone, and is multiplied once by the product of their polynomials.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from alambique.muon.hardware import has_native_bf16

# Keller Jordan's quintic: steep at zero, at the price of landing in about [0.7, 1.2] rather than on 1.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
STEPS = 5
# A step multiplies the Gram matrix's rounding errors by 12, so it is computed afresh after the first of these rounds.
GRAM_ROUNDS = (2, 3)
WIDE = 1.5  # From this ratio of its sides, a matrix is iterated on its Gram matrix.

# It multiplies two stacks of matrices. Its last argument says that the result is symmetric.
Product = Callable[[Tensor, Tensor, bool], Tensor]


def plain_product(a: Tensor, b: Tensor, symmetric: bool) -> Tensor:
    return a @ b


def orthogonalize(matrices: Tensor, dtype: torch.dtype | None = None, product: Product = plain_product) -> Tensor:
    """Approximate U Vᵀ for each U S Vᵀ in `matrices`, [..., rows, columns].

    The products run in `dtype`: by default bf16 where the hardware has it, and fp32 elsewhere. `product` takes those
    that are not in bf16.
    """
    if matrices.ndim < 2:
        raise ValueError(f"orthogonalize needs matrices, got shape {tuple(matrices.shape)}")
    if dtype is None:
        dtype = torch.bfloat16 if has_native_bf16(matrices.device) else torch.float32
    tall = matrices.size(-2) > matrices.size(-1)
    x = matrices.reshape(-1, *matrices.shape[-2:]).to(torch.promote_types(dtype, torch.float32))
    x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-12)).to(dtype)
    if dtype.itemsize == 2:
        x = _in_half_precision(x.mT.contiguous()).mT if tall else _in_half_precision(x)
    else:
        for steps in GRAM_ROUNDS if max(x.shape[1:]) >= WIDE * min(x.shape[1:]) else (1,) * STEPS:
            factor = _factor(product(x.mT, x, True) if tall else product(x, x.mT, True), steps, product)
            x = product(x, factor, False) if tall else product(factor, x, False)
    return x.reshape(matrices.shape).to(matrices.dtype)


def _in_half_precision(x: Tensor) -> Tensor:
    """Take the steps one by one, and add each one's linear term before the sum is rounded."""
    a, b, c = COEFFICIENTS
    for _ in range(STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _factor(gram: Tensor, steps: int, product: Product) -> Tensor:
    """Return what so many steps multiply a matrix by. Polynomials of `gram` commute, so every product is symmetric."""
    a, b, c = COEFFICIENTS
    polynomial = product(gram, gram, True).mul_(c).add_(gram, alpha=b)
    polynomial.diagonal(dim1=1, dim2=2).add_(a)
    if steps == 1:
        return polynomial
    following = product(polynomial, product(polynomial, gram, True), True)
    return product(_factor(following, steps - 1, product), polynomial, True)
