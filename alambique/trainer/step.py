"""Compute one global batch's gradient: count the targets first, split the batch into micro-batches, divide once."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from alambique.kernels.compiling import compiling, is_compiler_failure
from alambique.kernels.devices import is_out_of_memory, seed_random
from alambique.runs.signals import Signals
from alambique.trainer.distributed import ProcessGroup
from alambique.trainer.objective import Objective, Rows
from alambique.trainer.optimizers import Optimizers

log = logging.getLogger(__name__)


@dataclass
class Execution:
    """Holds the choices that change a step's speed and memory, but its result only by rounding."""

    micro_batch: int
    recompute: bool = False
    compile: bool = False
    may_recompute: bool = False  # Whether running out of memory may turn `recompute` on.


class Gradients:
    def __init__(
        self,
        objective: Objective,
        optimizers: Optimizers,
        group: ProcessGroup,
        signals: Signals,
        execution: Execution,
        seed: int,
    ) -> None:
        self._objective, self._optimizers, self._group, self._signals = objective, optimizers, group, signals
        self.execution, self._seed = execution, seed
        self.uncompiled = execution.compile  # Whether the next call of `compute` will spend time compiling.
        if execution.recompute:
            self._recompute()
        self._wrapped = group.wrap(objective)

    def compute(
        self, batch: Rows, progress: float, draw: int, on_micro_batch: Callable[[float], None]
    ) -> tuple[dict[str, float], float]:
        """Leave the clipped gradient of the mean loss on the weights, and return each term's mean and the norm.

        `draw` numbers the batch, and `on_micro_batch` is told the share of it that is done. The batch is repeated
        when fp16 overflows, memory runs out or the compiler fails, for as long as there is something left to change.
        """
        group, optimizers, count = self._group, self._optimizers, self._objective.count(batch)
        while True:
            optimizers.zero_gradients()
            try:
                sums = self._accumulate(batch, count, progress, draw, on_micro_batch)
                # This is the one point in a step where the host waits for the device.
                *totals, norm = torch.cat([sums, optimizers.clip_gradients().float()[None]]).tolist()
            except (RuntimeError, MemoryError) as error:
                # With several processes, the others would be left waiting in the middle of their all-reduce.
                if group.size == 1 and self._give_way(error):
                    continue
                raise
            means = {term: total / count for term, total in zip(self._objective.terms, group.sum(totals), strict=True)}
            if not optimizers.loss_scale.lower_after(means["loss"], norm):
                self.uncompiled = False
                return means, norm

    def _accumulate(
        self, batch: Rows, count: int, progress: float, draw: int, on_micro_batch: Callable[[float], None]
    ) -> Tensor:
        group, terms, size = self._group, self._objective.terms, self.execution.micro_batch
        mine = batch[group.share(len(batch))]
        starts = range(0, max(len(mine), 1), size)
        factor = self._optimizers.loss_scale.value * group.size / count  # DDP averages over the processes.
        self._seed_dropout(draw)
        self._objective.train()
        sums = torch.zeros(len(terms), device=group.device)
        for start in starts:
            last = start == starts[-1]
            if self._signals.requested and not last:
                continue  # The step will be thrown away, but the other processes wait for its last micro-batch.
            with group.accumulating(self._wrapped, last):
                with group.autocast(), compiling(self.execution.compile):
                    losses = self._wrapped(mine[start : start + size], progress)
                (losses["loss"] * factor).backward()
            sums += torch.stack([losses[term].detach() for term in terms])
            if not (last or self.uncompiled):
                on_micro_batch((start + size) / len(mine))
        return sums

    def _give_way(self, error: Exception) -> bool:
        """Change the execution so that `error` may not recur, and say whether that was possible."""
        execution = self.execution
        if execution.compile and is_compiler_failure(error):
            execution.compile = False
            log.warning("torch.compile failed (%s), so the run goes on without it.", str(error).partition("\n")[0])
        elif not is_out_of_memory(error):
            return False
        elif execution.micro_batch > 1:
            execution.micro_batch = -(-execution.micro_batch // 2)
            log.warning("Memory ran out, so the step is repeated with train.micro_batch=%d.", execution.micro_batch)
        elif execution.may_recompute and not execution.recompute:
            self._recompute()
            log.warning("Memory ran out, so the step is repeated with train.recompute=true.")
        else:
            return False
        return True

    def _recompute(self) -> None:
        """Keep only each layer's input, and compute its activations again in the backward pass."""
        self.execution.recompute = True
        for model in self._objective.children():
            if isinstance(model, PreTrainedModel):
                model.activation_checkpointing_enable({"use_reentrant": False})
                model.disable_input_require_grads()  # Only the reentrant kind of checkpoint needs that hook.

    def _seed_dropout(self, draw: int) -> None:
        # Dropout is seeded by position, so that a checkpoint needs no generator's state.
        digest = hashlib.sha256(f"{self._seed} {draw} {self._group.rank}".encode()).digest()
        seed_random(int.from_bytes(digest[:7]), self._group.device)
