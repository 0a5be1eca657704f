"""Wire an opened run to the trainer, and keep its summary up to date."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeGuard

from alambique.errors import AlambiqueError, InputError, RowError
from alambique.files import atomic_folder, content_hash
from alambique.formatting import human_size
from alambique.kernels.devices import choose_device, is_out_of_memory
from alambique.kernels.fast.int16 import int16_products
from alambique.pipeline.opening import Opened
from alambique.pipeline.plan import EXECUTION_KEYS, Plan, out_of_memory_advice
from alambique.pipeline.setup import Setup
from alambique.pipeline.warnings import warn_of_repeats
from alambique.runs.folder import Summary
from alambique.runs.heartbeat import Heartbeat
from alambique.runs.signals import Pause, Signals
from alambique.runs.state import State
from alambique.schedules import Schedule
from alambique.schedules.budget import Budget
from alambique.trainer.distributed import ProcessGroup
from alambique.trainer.loop import Diverged, Job, Trainer
from alambique.trainer.monitor import Display
from alambique.trainer.optimizers import Optimizers
from alambique.trainer.step import Execution, Gradients
from alambique.trainer.threads import Threads
from alambique.trainer.trackers import Trackers

FORWARDS_PER_STEP = 2.5  # A step costs about three forward passes, and erring low reserves more time.
STEADY_STEP = 10  # By this step the measured speed says how far a wall-clock budget will go.

log = logging.getLogger(__name__)


class Session:
    """Does one invocation's work on a run."""

    def __init__(self, opened: Opened, plan: Plan, signals: Signals, heartbeat: Heartbeat) -> None:
        self._opened, self._plan, self._signals, self._heartbeat = opened, plan, signals, heartbeat
        self._group = group = ProcessGroup(choose_device(plan.device), plan.precision)
        self._display = Display(visible=group.rank == 0)
        self._execution = Execution(plan.micro_batch, plan.recompute, plan.compile)
        self._threads: Threads | None = None
        # Many passes over a few labelled rows are normal, and so are passes that swap the rows' values.
        self._warned_of_repeats = not opened.task.predicts_tokens or opened.inputs.recipe.data.swap > 0
        self.summary: Summary = opened.summary | {
            "parameters": plan.parameters,
            "trainable_parameters": plan.trainable_parameters,
            "choices": plan.choices(),
        }
        with self._stopping():
            group.check_shared(opened.run.path)
            self._parts = opened.task.build(
                Setup(
                    inputs=opened.inputs,
                    stages=opened.task.stages(),
                    split=opened.split,
                    vocabulary=opened.vocabulary,
                    run=opened.run,
                    resumed=opened.resumed,
                    precision=plan.precision,
                    int16=plan.int16,
                    one_copy=plan.one_copy,
                    cached_teacher=plan.cached_teacher,
                    micro_batch=plan.micro_batch,
                    group=group,
                    signals=signals,
                )
            )
        self._cache = self._parts.cache
        if self._cache and plan.teacher_cache_bytes is not None:
            size, rows = human_size(plan.teacher_cache_bytes), f"{len(self._cache.store):,}"
            log.info(
                "Teacher cache: up to about %s for this run, in %s (%s rows so far).",
                size,
                self._cache.store.folder,
                rows,
            )

    def train(self, started: float, pause_after: float) -> Summary:
        with self._stopping():
            return self._train(started, pause_after)

    @contextmanager
    def _stopping(self) -> Iterator[None]:
        """Turn a lack of memory into advice, and mark the run as stopped by that or by bad input."""
        try:
            yield
        except InputError:
            self._write(status="stopped")
            raise
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._write(status="stopped")
            advice = out_of_memory_advice(self._opened.inputs, self._plan, self.summary["steps"])
            raise AlambiqueError(advice).with_result(self.summary) from None

    def _train(self, started: float, pause_after: float) -> Summary:
        trainer = Trainer(self._job(), self._opened.run, self._group, self._signals, started)
        if trainer.state.step:
            log.info("Resuming after step %d.", trainer.state.step)
        names = self._opened.inputs.recipe.train.trackers if self._group.rank == 0 else None
        self._trackers = Trackers(names or (), self._opened.run.path, trainer.state.step)
        try:
            with closing(self._parts.source), closing(self._trackers), self._display, self._tuned_cpu():
                trainer.train(pause_after)
        except Pause:
            self._write(status="paused")
        except Diverged as error:
            self._write(status="diverged", error=str(error))
        except InputError as error:
            self._write(status="stopped", bad_file=content_hash(Path(error.file)) if _names_a_file(error) else None)
            if trainer.state.step and isinstance(error, RowError):
                log.info("Step %d is saved. Fix that file alone, and the same command resumes.", trainer.state.step)
            if isinstance(error, RowError):  # which every process meets at the same step
                self._group.leave()
            raise
        else:
            self._finish(trainer)
        self._group.leave()
        return self.summary

    @contextmanager
    def _tuned_cpu(self) -> Iterator[None]:
        recipe, on_cpu = self._opened.inputs.recipe, self._group.device.type == "cpu"
        with int16_products(self._plan.int16), ExitStack() as stack:
            # The thread count changes the order of sums, and only a run by the clock is not expected to repeat.
            if on_cpu and self._group.size == 1 and not (recipe.budget.steps or recipe.budget.tokens):
                self._threads = stack.enter_context(closing(Threads()))
            yield

    def _job(self) -> Job:
        recipe, plan, group = self._opened.inputs.recipe, self._plan, self._group
        minutes, parts = recipe.budget.minutes, self._parts
        optimizers = Optimizers(parts.model, recipe.optimizer, plan.precision, shared=group.size > 1)
        self._execution.may_recompute = recipe.train.recompute == "auto" and bool(
            parts.model.supports_gradient_checkpointing
        )
        return Job(
            settings=recipe.train,
            budget=Budget(recipe.budget.steps, recipe.budget.tokens, minutes and 60 * minutes),
            schedule=Schedule(**recipe.schedule.model_dump()),
            source=parts.source,
            gradients=Gradients(parts.objective, optimizers, group, self._signals, self._execution, recipe.train.seed),
            optimizers=optimizers,
            validate=parts.validate,
            rehearse=parts.rehearse,
            validation_steps=parts.valid_tokens / plan.tokens_per_step / FORWARDS_PER_STEP,
            wants_baseline=self._opened.inputs.base is not None and not recipe.fields,
            on_step=self._on_step,
            on_checkpoint=self._on_checkpoint,
        )

    def _on_step(self, line: dict[str, Any], steps_left: int, step_seconds: float) -> None:
        self._display.show(line, steps_left, step_seconds)
        self._trackers.log(line)
        if self._threads:
            self._threads.adjust()
        self._heartbeat.stepped(step_seconds if steps_left else None)
        inputs, step = self._opened.inputs, line["step"]
        if not self._warned_of_repeats and (step >= STEADY_STEP or not inputs.recipe.budget.minutes):
            planned = line["tokens"] / step * (step + steps_left)
            self._warned_of_repeats = warn_of_repeats(self._parts.facts, self._opened.task.stages()[0][1], planned)

    def _on_checkpoint(self, state: State) -> None:
        sources = {
            name: self._parts.facts[name]
            | {"tokens": cursor["tokens"], "share": cursor["tokens"] / max(state.tokens, 1)}
            for name, cursor in state.position.items()
        }
        if self._cache:
            self._cache.store.flush()
            before = self._opened.summary.get("teacher_cache", {})
            (filled,), (seconds,) = (
                self._group.sum([self._cache.filled_tokens]),
                self._group.max([self._cache.fill_seconds]),
            )
            self.summary["teacher_cache"] = {
                "filled_tokens": before.get("filled_tokens", 0) + int(filled),
                "fill_seconds": round(before.get("fill_seconds", 0) + seconds, 3),
            }
        self._write(
            choices=self._plan.choices() | {key: getattr(self._execution, key) for key in EXECUTION_KEYS},
            steps=state.step,
            tokens=state.tokens,
            seconds=round(state.seconds, 3),
            skipped_batches=state.skipped,
            sources=sources,
            **{key: (state.latest or {}).get(key) for key in self._opened.task.metrics},
        )

    def _finish(self, trainer: Trainer) -> None:
        run, state = self._opened.run, trainer.state
        assert state.best and state.latest
        saved: dict[str, Any] = {}
        if self._group.rank == 0:
            shutil.rmtree(run.model, ignore_errors=True)  # left by a kill between the model and its summary
            with atomic_folder(run.model) as scratch:
                saved = self._parts.save(scratch) or {}
                self._opened.finish_model(scratch)
        kept = state.best if self._opened.inputs.recipe.train.keep == "best" else state.latest
        for name, figures in kept.get("sources", {}).items():
            self.summary["sources"][name] = self.summary["sources"].get(name, {}) | figures
        if state.baseline:
            self.summary |= {f"base_{key}": state.baseline[key] for key in self._opened.task.metrics}
            self.summary["beat_base"] = kept["valid_loss"] < state.baseline["valid_loss"]
        self._write(
            status="finished",
            reviewed=False,
            seconds=round(trainer.worked(), 3),
            **{key: kept[key] for key in self._opened.task.metrics} | saved,
            kept_step=kept["step"],
            best_step=state.best["step"],
            best_valid_loss=state.best["valid_loss"],
            last_valid_loss=state.latest["valid_loss"],
        )

    def _write(self, **facts: Any) -> None:
        self.summary |= facts
        if self._group.rank == 0:
            self._opened.run.write_summary(self.summary)


def _names_a_file(error: InputError) -> TypeGuard[RowError]:
    return isinstance(error, RowError) and Path(error.file).is_file()
