"""Build the kernels in c/ with the system's compiler, and call them.

The first use on a machine costs a few seconds, where torch.compile takes 40. Without a compiler, plain torch runs.
"""

import ctypes
import functools
import logging
import math
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from alambique import digests, files
from alambique.muon.hardware import cpu_has

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "c"
CACHE_LINE, SMALL_BYTES = 64, 1 << 16
DTYPES = (torch.float32, torch.bfloat16)


def kernels_in_use() -> bool:
    """Say whether compiled kernels serve this process's CPU tensors. The first call builds them if need be."""
    return os.environ.get("ALAMBIQUE_KERNELS") != "0" and _library() is not None


def can_take(*tensors: Tensor) -> bool:
    return all(tensor.is_cpu and tensor.dtype in DTYPES and tensor.numel() for tensor in tensors) and kernels_in_use()


class Array(ctypes.Structure):
    """Mirrors the `array` struct of c/vectors.h."""

    _fields_ = (("data", ctypes.c_void_p), ("bf16", ctypes.c_long))


def array(tensor: Tensor | None, *shape: int) -> Array:
    """Wrap an fp32 or bf16 tensor as a kernel's argument. The caller keeps the tensor alive."""
    bf16 = tensor is not None and tensor.dtype == torch.bfloat16
    return Array(pointer(tensor, *shape, dtype=torch.bfloat16 if bf16 else torch.float32), bf16)


def pointer(tensor: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32) -> ctypes.c_void_p:
    """Return the address of a tensor, after checking that it has the device, dtype and layout that kernels assume."""
    if tensor is None:
        return ctypes.c_void_p()
    if not (tensor.is_cpu and tensor.dtype == dtype and tensor.shape == shape and tensor.is_contiguous()):
        raise ValueError(
            f"a kernel needs a contiguous {dtype} {shape} on the CPU, "
            f"not {tensor.dtype} {tuple(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        )
    return ctypes.c_void_p(tensor.data_ptr())


def run(kernel: str, *arguments: Array | ctypes.c_void_p | int | float) -> None:
    """Call a kernel on torch's threads. An int is passed as a long, and a float as a double."""
    typed = (
        ctypes.c_long(value)
        if isinstance(value, int)
        else ctypes.c_double(value)
        if isinstance(value, float)
        else value
        for value in (torch.get_num_threads(), *arguments)
    )
    getattr(_library(), kernel)(*typed)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a tensor for a kernel to write, which can take the place of a freed one of its own size.

    torch's cannot: glibc before 2.38 looks for a larger gap, to align it in. A large model then leaves gaps of 0.5 GB.
    numpy also asks Linux for huge pages, which spares a large tensor most of its page faults.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < SMALL_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    # It is detached, since autograd forbids writing to a view that a custom function returned.
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape).detach()


def round_up(size: int) -> int:
    """Round a size up to whole register tiles, whatever the CPU's vector width."""
    return -(-size // 32) * 32


@functools.cache
def _library() -> ctypes.CDLL | None:
    if sys.platform != "linux":  # Only on Linux does the compiler use the OpenMP runtime that torch has loaded.
        return None
    try:
        library = _build()
        try:
            return ctypes.CDLL(str(library))
        except OSError:  # It was built against another system's libraries, in a shared home folder.
            library.unlink(missing_ok=True)
            return ctypes.CDLL(str(_build()))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or "").strip() or str(error)
        logger.warning(
            "The fast CPU kernels could not be built (%s), so plain torch runs, at half the speed or less. "
            "Install gcc to get them, or set ALAMBIQUE_KERNELS=0 to skip this note.",
            said.splitlines()[0],
        )
        return None


def _build() -> Path:
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-O2", "-ffp-contract=fast", "-fopenmp", *_target()]
    # The predefined macros name the compiler's version and every CPU feature that it would use.
    macros = _output([*command, "-dM", "-E", "-x", "c", os.devnull])
    sources = {source.name: files.sha256_file(source) for source in SOURCES.glob("*.[ch]")}
    key = files.fingerprint([command, sorted(macros.splitlines()), sources])
    library = files.cache_folder() / "kernels" / f"{key[:24]}.so"
    if not digests.is_intact(library):  # Loading one that was cut short kills the process.
        with digests.sealed_file(library) as scratch:
            _output([*command, "-shared", "-fPIC", *map(str, sorted(SOURCES.glob("*.c"))), "-lm", "-o", str(scratch)])
    return library


def _target() -> list[str]:
    """Return the flags for the instruction sets that torch uses, so that ATEN_CPU_CAPABILITY limits both."""
    if platform.machine() != "x86_64":
        return []
    avx2 = ["-mavx2", "-mfma"]
    avx512 = [*avx2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    if cpu_has("avx512_vnni"):
        avx512.append("-mavx512vnni")
    return {"AVX2": avx2, "AVX512": avx512}.get(torch.backends.cpu.get_cpu_capability(), [])


def _output(command: list[str]) -> str:
    return subprocess.run(
        command, capture_output=True, encoding="locale", errors="replace", check=True, timeout=120
    ).stdout
