"""Choose a device and a precision, and say how much memory the device has."""

import functools
import logging
import os
import subprocess
from typing import Literal

import psutil
import torch
from torch import Tensor

from alambique.errors import InputError
from alambique.muon.hardware import has_native_bf16
from alambique.runs.launch import local_rank

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES: dict[str, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TENSOR_CORES, AMPERE = (7, 0), (8, 0)  # These are CUDA compute capabilities. A T4 has 7.5.

log = logging.getLogger(__name__)


def choose_device(wanted: str = "auto") -> torch.device:
    if wanted == "cpu":
        return torch.device("cpu")
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if wanted not in ("auto", *present):
        raise InputError(f"unknown device {wanted!r}. Choose auto, cpu, cuda or mps.")
    if wanted != "mps" and not present["cuda"]:
        _warn_of_unused_card()
    if wanted == "auto":
        wanted = next((name for name, found in present.items() if found), "cpu")
    elif not present[wanted]:
        raise InputError(f"torch finds no {wanted} device here. Use --device auto.")
    return torch.device("cuda", local_rank() % torch.cuda.device_count()) if wanted == "cuda" else torch.device(wanted)


@functools.cache
def _warn_of_unused_card() -> None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return
    if listed.startswith(b"GPU"):
        cause = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "was built without CUDA"
        log.warning(
            "This machine has an NVIDIA GPU that torch cannot use: torch %s %s. "
            "Install the build that pytorch.org offers for your driver, or pass --device cpu.",
            torch.__version__,
            cause,
        )


def is_cuda_from(capability: tuple[int, int], device: torch.device) -> bool:
    """Say whether `device` is a CUDA GPU of at least this compute capability."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= capability


def choose_precision(device: torch.device, wanted: Precision | Literal["auto"] = "auto") -> Precision:
    """Return a 16-bit precision only where the hardware has it. Emulated, it is tens of times slower than fp32."""
    if wanted != "auto":
        return wanted
    return "bf16" if has_native_bf16(device) else "fp16" if is_cuda_from(TENSOR_CORES, device) else "fp32"


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to `device`. From pinned memory, the host need not wait for the GPU's queue to empty."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def seed_random(seed: int, device: torch.device) -> None:
    """Seed the CPU's generator and that of `device`. torch.manual_seed would queue a call for every absent device."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def free_memory(device: torch.device) -> int:
    """Return the bytes that a model on `device` can still take, within the container's limit if there is one."""
    if device.type == "cuda":  # The driver counts torch's cache of freed blocks as taken.
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    if device.type == "mps":  # The GPU shares the system's memory, but may use only part of it.
        held = torch.mps.current_allocated_memory()
        return min(torch.mps.recommended_max_memory(), free + torch.mps.driver_allocated_memory()) - held
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        try:
            with open(limit, "rb") as file:
                free = min(free, int(file.read()) - psutil.Process().memory_info().rss)
        except (OSError, ValueError):  # There is no such controller, or its limit is "max".
            continue
    return free


def process_memory(device: torch.device) -> int:
    """Return what this process already holds of the memory that a plan for `device` counts."""
    return psutil.Process().memory_info().rss if device.type == "cpu" else 0


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether an allocation failed. Only CUDA's allocator has an exception class of its own."""
    phrases = ("out of memory", "DefaultCPUAllocator", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )
