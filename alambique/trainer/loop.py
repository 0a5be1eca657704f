"""Run the one training loop. `state` always describes the last complete step, so it can be saved from anywhere."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import torch

from alambique.config.schema import Train
from alambique.errors import AlambiqueError, InputError
from alambique.formatting import duration
from alambique.kernels.devices import is_out_of_memory
from alambique.runs.folder import RunFolder
from alambique.runs.log import append_log, rewind_log, sync_log
from alambique.runs.signals import Pause, Signals
from alambique.runs.state import Figures, State
from alambique.schedules import Schedule
from alambique.schedules.budget import REHEARSAL_STEPS, Budget, Pace, Planner
from alambique.trainer.checkpoint import Weights, load_checkpoint, save_checkpoint, set_weights
from alambique.trainer.distributed import ProcessGroup
from alambique.trainer.forecast import Forecast
from alambique.trainer.objective import Rows
from alambique.trainer.optimizers import Optimizers
from alambique.trainer.step import Gradients

MAX_SKIPS_IN_A_ROW = 5
VALIDATION_SHARE = 0.05  # The validations before the last take at most this share of the work.

log = logging.getLogger(__name__)


class Diverged(AlambiqueError):
    pass


class BatchSource(Protocol):
    def next_batch(self, progress: float) -> Rows: ...
    def position(self) -> dict[str, Any]: ...
    def seek(self, position: dict[str, Any]) -> None: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Job:
    settings: Train
    budget: Budget
    schedule: Schedule
    source: BatchSource
    gradients: Gradients
    optimizers: Optimizers
    validate: Callable[[], Figures]
    rehearse: Callable[[int], float]  # It scores every nth validation row, and returns their share of the work.
    validation_steps: float  # This is a first guess at what a validation costs, in steps.
    wants_baseline: bool
    on_step: Callable[[dict[str, Any], int, float], None]  # It takes the line, steps left and seconds a step.
    on_checkpoint: Callable[[State], None]


class Trainer:
    def __init__(self, job: Job, run: RunFolder, group: ProcessGroup, signals: Signals, started: float) -> None:
        """`started` is the `time.monotonic()` at which this invocation began."""
        self.job, self.run, self.group, self.signals, self._started = job, run, group, signals, started
        self.state = State(pace=asdict(Pace(validation_steps=job.validation_steps)), position=job.source.position())
        self._best: Weights = {}
        if run.checkpoint_file.exists():
            self.state, self._best = load_checkpoint(run.checkpoint_file, job.optimizers)
            job.source.seek(self.state.position)
        self._worked_before, self._saved_step = self.state.seconds, self.state.step
        self._planner = Planner(job.budget, Pace(**self.state.pace))
        self._forecast = Forecast(self._planner, job.settings.batch, alone=group.size == 1)
        self._now = self._saved_at = self._agreed_time()
        if group.rank == 0:
            rewind_log(run.log_file, self.state.step - bool(self.state.unlogged))

    def worked(self) -> float:
        return self._worked_before + time.monotonic() - self._started

    def train(self, pause_after: float = math.inf) -> None:
        """Leave the weights to keep in the model, or raise Pause, Diverged or InputError with a checkpoint saved."""
        state, settings, first = self.state, self.job.settings, self.state.step
        try:
            if not state.step:
                self._checkpoint()
                state.baseline = self._validate() if self.job.wants_baseline else None
            self._log_step()
            while not state.done:
                before = self._progress()
                self._step()
                self._log_step()
                if not state.done and self._planner.rehearsal_due(before, self._progress()):
                    self._rehearse()
                next_saved = self._now + self._planner.step_seconds + self._planner.pace.save_seconds
                if not state.done and state.step > first and next_saved - self._worked_before > pause_after:
                    raise Pause
                by_steps = settings.checkpoint_steps and state.step % settings.checkpoint_steps == 0
                if not state.done and (by_steps or self._now - self._saved_at > 60 * settings.checkpoint_minutes):
                    self._checkpoint()
        except (Pause, InputError):
            self._checkpoint()
            if state.unlogged and self.group.rank == 0:
                append_log(self.run.log_file, state.unlogged)
            raise
        self._checkpoint()
        set_weights(self.job.optimizers.weights, self._best)

    def _progress(self) -> float:
        return self._planner.progress(self.state.step, self.state.tokens, self._now)

    def _step(self) -> None:
        job, state, planner = self.job, self.state, self._planner
        for _ in range(MAX_SKIPS_IN_A_ROW):
            progress = self._progress()
            with self.signals.abandonable(self.group.size == 1):
                batch = job.source.next_batch(progress)
                if job.gradients.uncompiled:  # Timed as a step, compiling would use up the schedule's warm-up.
                    self._gradients(batch, progress)
                started = self.worked()  # A wait for the tokenizer says nothing of the pace.
                losses, norm = self._gradients(batch, progress)
            broken = not math.isfinite(losses["loss"] + norm)
            stop, skip, started = self.group.max([self.signals.requested, broken, started])
            if stop:
                raise Pause
            if not skip:
                break
            log.warning("Step %d: the loss or its gradient is not finite, so that batch is skipped.", state.step + 1)
            state.skipped, state.position = state.skipped + 1, job.source.position()
        else:
            raise self._diverged(f"{MAX_SKIPS_IN_A_ROW} batches in a row gave no finite loss and gradient")
        factor = job.schedule(planner.middle_of_step(state.step, state.tokens, batch.tokens, started))
        rate = job.optimizers.step(factor)
        job.optimizers.zero_gradients()
        before = self._now
        if self._read_clock():
            started = before
        state.step, state.tokens, state.position = state.step + 1, state.tokens + batch.tokens, job.source.position()
        planner.record_step(state.step, started, self._now)
        self._forecast.after_step(state.step, state.tokens, self._now)
        state.done = planner.finished(state.step, state.tokens, self._now)
        if state.done:
            self._forecast.after_last_step(state.step, state.tokens, factor - job.schedule(1.0))
        line = {"step": state.step, "tokens": state.tokens, "seconds": round(self._now, 3)}
        state.unlogged = line | losses | {"lr": rate, "grad_norm": norm}

    def _gradients(self, batch: Rows, progress: float) -> tuple[dict[str, float], float]:
        try:
            return self.job.gradients.compute(
                batch, progress, self.state.step + self.state.skipped, self._on_micro_batch
            )
        except (RuntimeError, MemoryError) as error:
            if self.group.size > 1 or not is_out_of_memory(error):
                raise
        # Out here the traceback has let go of the activations, which leaves room to save the last complete step.
        self.job.optimizers.zero_gradients()
        self._checkpoint()
        raise MemoryError

    def _on_micro_batch(self, share: float) -> None:
        if not self.state.step:
            self._forecast.during_first_step(share, self.worked())

    def _log_step(self) -> None:
        state, planner = self.state, self._planner
        if state.unlogged is None:
            return
        line = state.unlogged
        tenths = int(10 * self._progress() + 1e-9)
        if state.done or self._validation_due(tenths):
            figures = self._validate()
            if not math.isfinite(figures["valid_loss"]):
                raise self._diverged("the validation loss is not finite")
            line, state.latest = line | figures, figures | {"step": state.step}
            state.validated_tenths = tenths
            if state.best is None or figures["valid_loss"] < state.best["valid_loss"]:
                state.best = state.latest
                if self.job.settings.keep == "best":
                    self._best = {n: w.detach().to("cpu", copy=True) for n, w in self.job.optimizers.weights.items()}
        if self.group.rank == 0:
            append_log(self.run.log_file, line)
        state.unlogged = None
        left = 0 if state.done else planner.steps_left(state.step, state.tokens, self._now)
        self.job.on_step(line, left, planner.step_seconds)

    def _validation_due(self, tenths: int) -> bool:
        state, cost = self.state, self._planner.validation_seconds
        if self._now + 2 * cost > self._planner.last_moment():
            return False  # It would take the time that the end of the cooldown needs.
        if self.job.settings.valid_steps:
            return state.step % self.job.settings.valid_steps == 0
        # By the first guess at its cost, not by the clock, so that a resumed run validates at the same steps.
        steps_since = state.step - (state.latest["step"] if state.latest else 0)
        return tenths > state.validated_tenths and self.job.validation_steps <= VALIDATION_SHARE * steps_since

    def _validate(self) -> Figures:
        started = self._now
        with self.signals.abandonable(self.group.size == 1):
            figures = self.job.validate()
        if not self._read_clock():
            self._planner.record_validation(self._now - started)
        return figures

    def _rehearse(self) -> None:
        """Time a sample of the validation. A guess at its cost can be several times too high on a busy machine."""
        started = self._now
        with self.signals.abandonable(self.group.size == 1):
            share = self.job.rehearse(math.ceil(self._planner.pace.validation_steps / REHEARSAL_STEPS))
        if not self._read_clock():
            self._planner.record_rehearsal((self._now - started) / share)

    def _checkpoint(self) -> None:
        self._read_clock()
        started, state = self._now, self.state
        if not torch.stack([weight.isfinite().all() for weight in self.job.optimizers.weights.values()]).all():
            raise self._diverged("an update overflowed the weights")
        state.seconds, state.pace = started, asdict(self._planner.pace)
        if self.group.rank == 0:
            sync_log(self.run.log_file)
            save_checkpoint(self.run.checkpoint_file, state, self.job.optimizers, self._best)
        self.job.on_checkpoint(state)
        self._read_clock()
        self._saved_at = self._now
        # The first checkpoint has no moments yet, and is a third of the others' size.
        self._planner.record_save((self._now - started) * (1 if state.step else 3))
        self._saved_step = state.step

    def _read_clock(self) -> bool:
        """Update `_now`, and say whether a suspension that outlasted the budget was taken off the clock."""
        now = self._agreed_time()
        suspended = 0.0 if self.state.done else self._planner.suspension(self._now, now)
        if suspended:
            self._worked_before -= suspended
            log.warning(
                "The run stood still for %s, until past its --minutes. That time is not counted, so that the "
                "learning rate can still cool down.",
                duration(suspended),
            )
        self._now = now - suspended
        return suspended > 0

    def _agreed_time(self) -> float:
        """Return the seconds worked by the slowest process, so that all make the same decisions by the clock."""
        return self.group.max([self.worked()])[0]

    def _diverged(self, cause: str) -> Diverged:
        precision = ", or with train.precision=fp32" if self.job.optimizers.loss_scale.enabled else ""
        return Diverged(
            f"the run diverged after step {self.state.step}: {cause}. "
            f"The checkpoint of step {self._saved_step} is kept. "
            f"Start a new run with a lower optimizer.muon_lr or optimizer.adamw_lr{precision}."
        )
