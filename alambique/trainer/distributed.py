"""Join the processes that train together, through accelerate, and let them agree on values."""

import atexit
import gc
import secrets
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import nn

from alambique.errors import AlambiqueError, InputError
from alambique.kernels.devices import DTYPES, Precision
from alambique.runs.launch import processes


@contextmanager
def own_accelerate_state() -> Iterator[None]:
    """Set aside accelerate's state, which is one per process, for the length of a run."""
    states = [kind._shared_state for kind in (AcceleratorState, GradientState, PartialState)]
    before = [dict(state) for state in states]
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, earlier in zip(states, before, strict=True):
            state.clear()
            state.update(earlier)


class ProcessGroup:
    def __init__(self, device: torch.device, precision: Precision) -> None:
        # Without cpu=True, every process on a CPU believes that it is alone.
        self._accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="no", device_placement=False)
        self._precision = precision
        self.size: int = self._accelerator.num_processes
        self.rank: int = self._accelerator.process_index
        self.device: torch.device = device
        if self.size != processes():
            raise AlambiqueError(f"{processes()} processes were launched, but accelerate joined {self.size}.")
        if self.size > 1:
            atexit.register(_close_group)

    def wrap(self, objective: nn.Module) -> nn.Module:
        """Add DDP if there are several processes."""
        unshared = [name for name, weight in objective.named_parameters() if not weight.requires_grad]
        unshared += [name for name, _ in objective.named_buffers()]
        # Every process has loaded the same frozen base; broadcasting it would only cost time and memory.
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(objective, unshared)
        return self._accelerator.prepare_model(objective)

    def autocast(self) -> AbstractContextManager[None]:
        if self._precision == "fp32":
            return nullcontext()
        return torch.autocast(self.device.type, DTYPES[self._precision])

    def accumulating(self, wrapped: nn.Module, last: bool) -> AbstractContextManager[None]:
        return nullcontext() if last else self._accelerator.no_sync(wrapped)

    def share(self, count: int) -> slice:
        """Return this process's part of `count` rows."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, "SUM")

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, "MAX")

    def _reduce(self, values: Sequence[float], operation: str) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
        return tensor.tolist()

    def check_shared(self, folder: Path) -> None:
        """Raise in every process unless all of them see the files that the main process writes to `folder`."""
        if self.size == 1:
            return
        (number,) = self.max([secrets.randbits(48) if self.rank == 0 else 0])
        marker = folder / f".shared-{int(number):x}"
        if self.rank == 0:
            marker.touch()
        self.sum([0.0])  # Nobody looks before the file exists, since a network file system remembers a miss.
        (blind,) = self.sum([not marker.exists()])
        if self.rank == 0:
            marker.unlink()
        if blind:
            self.leave()
            raise InputError(
                f"{int(blind)} of {self.size} processes cannot see what the main process writes to {folder}, so "
                "the run could not resume. Give every machine the same --out on a shared file system."
            )

    def leave(self) -> None:
        """Wait for the main process to finish writing: a launcher kills the rest when one exits with an error."""
        if self.size > 1:
            self.sum([0.0])


def _close_group() -> None:
    # DDP's wrapper must go first. Left as the group's last owner, it waits for gloo's threads while holding the
    # GIL that they need, and the process never exits.
    gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()
