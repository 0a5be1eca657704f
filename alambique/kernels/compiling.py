"""Compile functions rather than modules, so that a model's weights keep their names and nothing has to be undone."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from alambique.kernels.devices import AMPERE, is_cuda_from

Function = TypeVar("Function", bound=Callable[..., Any])

BACKEND = "inductor"
MAX_VARIANTS = 64  # One function serves every student, teacher and shape in a process. torch would stop at 8.

_compiling = ContextVar("compiling", default=False)


def can_compile(device: torch.device) -> bool:
    """Say whether Triton, which writes the GPU's kernels, is installed and supports `device`."""
    return is_cuda_from(AMPERE, device) and importlib.util.find_spec("triton") is not None


@contextmanager
def compiling(enabled: bool) -> Iterator[None]:
    """Make `compiled` take effect inside the block, if `enabled`."""
    if not enabled:
        yield
        return
    from torch._dynamo import config

    token = _compiling.set(True)
    try:
        with config.patch(recompile_limit=MAX_VARIANTS):
            yield
    finally:
        _compiling.reset(token)


def is_compiling() -> bool:
    return _compiling.get()


def compiled(function: Function) -> Function:
    """Return `function` through torch.compile inside `compiling(True)`, and as it is elsewhere."""
    return _compile(function, BACKEND) if is_compiling() else function


@functools.cache
def _compile(function: Any, backend: str) -> Any:
    return torch.compile(function, backend=backend)


def is_compiler_failure(error: BaseException) -> bool:
    from torch._dynamo.exc import TorchDynamoException

    return isinstance(error, TorchDynamoException)
