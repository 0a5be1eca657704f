"""Train a run, or plan one for --dry-run. Whatever can be refused without torch is refused before it is imported."""

import gc
import logging
import math
import shutil
import time
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from alambique.config.schema import Recipe
from alambique.errors import InputError
from alambique.evals.gates import review
from alambique.files import atomic_folder
from alambique.models.resolve import resolve
from alambique.pipeline import opening
from alambique.pipeline.absent import without_absent_inputs
from alambique.pipeline.context import fit_context
from alambique.pipeline.continuing import warn_of_unseen_rows
from alambique.pipeline.inputs import check_complete
from alambique.pipeline.opening import Opened, Request
from alambique.pipeline.task import Direct, Task, open_task
from alambique.pipeline.warnings import warn_of_outcome
from alambique.runs.folder import ENDED, RunFolder, Summary
from alambique.runs.heartbeat import Heartbeat
from alambique.runs.launch import is_main
from alambique.runs.signals import Pause, Signals

log = logging.getLogger(__name__)


def train(
    request: Request,
    out: Path,
    started: float | None = None,
    pause_minutes: float | None = None,
    signals: Signals | None = None,
) -> Summary:
    """Start or resume the run in `out`, and return its summary, whose status is finished, paused or diverged.

    The clock runs from `started`, a `time.monotonic()`; without one, from when data and model are ready.
    """
    run, signals = RunFolder(out), signals or Signals()
    heartbeat = Heartbeat(run)
    with signals.installed(), run.owned() if is_main() else nullcontext(), ExitStack() as at_work:
        try:
            with signals.abandonable():
                task = _open_task(request, run)
                if _has_ended(run):
                    log.info("This run has already ended.")
                    return _ended(run, task, run.summary(), signals)
                opened = opening.reopen(run, task) if _resumes(run, task) else opening.begin(run, request, task)
                if isinstance(task, Direct) and not task.inputs.recipe.takes_steps:
                    return _fit_directly(opened, task)

                from alambique.models.pretrained import isolated
                from alambique.pipeline.plan import make_plan, shortages
                from alambique.pipeline.session import Session
                from alambique.trainer.distributed import own_accelerate_state

                at_work.enter_context(isolated())
                at_work.enter_context(own_accelerate_state())

                plan = make_plan(task, opened.vocabulary, opened.summary.get("choices", {}))
                if lacking := shortages(plan, task.inputs, out):
                    raise InputError(lacking[0])
                counts = f"{plan.trainable_parameters:,}", f"{plan.parameters:,}", f"{plan.tokens_per_step:,}"
                place = plan.device, plan.precision + " and int16" * (plan.int16 and plan.precision == "fp32")
                log.info("Training %s of %s parameters, %s tokens a step, on %s in %s.", *counts, *place)
                if is_main():
                    opening.store(opened)
                    at_work.enter_context(heartbeat.beating())
                session = Session(opened, plan, signals, heartbeat)
        except Pause:
            return (run.summary() if run.started() else {"steps": 0, "tokens": 0}) | {"status": "paused"}
        pause_after = math.inf if pause_minutes is None else 60 * pause_minutes
        summary = session.train(time.monotonic() if started is None else started, pause_after)
        del session  # The review loads the saved model, and needs the memory.
        return _ended(run, task, run.summary() if is_main() else summary, signals)


def _fit_directly(opened: Opened, task: Direct) -> Summary:
    run, started = opened.run, time.monotonic()
    opening.store(opened)
    shutil.rmtree(run.model, ignore_errors=True)
    with atomic_folder(run.model) as scratch:
        figures = task.fit_without_steps(scratch)
        opened.finish_model(scratch)
    ended = {"status": "finished", "seconds": round(time.monotonic() - started, 3), "sources": {}, "kept_step": 0}
    run.write_summary(opened.summary | figures | ended | {"trainable_parameters": figures["parameters"]})
    return run.summary()


def dry_run(request: Request, out: Path | None) -> dict[str, Any]:
    run = RunFolder(out) if out else None
    if run:
        run.check_usable()
    recipe = request.recipe_for(run) if run else request.new_recipe()
    stated = _mixture_and_gates(recipe)
    if request.builtin and not (run and run.started()):
        recipe = without_absent_inputs(recipe, request.table())
    if recipe.data.sources:
        check_complete(recipe)
    else:
        log.warning("No --data was given, so this plan covers the model alone.")
    task = opening.check_same_inputs(run, recipe) if run and run.started() else open_task(recipe, {})
    task.split()
    if task.given_vocabulary and not (request.sets_context or (run and run.started())):
        fit_context(task.inputs, task.given_vocabulary)
    stated["rows"] = task.preview(task.given_vocabulary)

    from alambique.models.pretrained import isolated
    from alambique.pipeline.plan import make_plan, shortages

    with isolated():
        inputs, plan = task.inputs, make_plan(task, task.given_vocabulary, {})
    lacking = shortages(plan, inputs, out or Path())
    for shortage in lacking:
        log.warning("On this machine, %s", shortage)
    models = {"base": inputs.base and inputs.base.spec, "teacher": inputs.teacher and inputs.teacher.spec}
    return asdict(plan) | models | {"minutes": recipe.budget.minutes, "fits": not lacking} | stated


def _mixture_and_gates(recipe: Recipe) -> dict[str, Any]:
    first = {source.name: source.weight or 0.0 for source in recipe.data.sources}
    stages = [(0.0, first), *((stage.start, stage.weights) for stage in recipe.data.stages)]
    mixture = [
        {"start": start, "shares": {name: weight / sum(weights.values()) for name, weight in weights.items()}}
        for start, weights in stages
        if len(first) > 1 and any(weights.values())
    ]
    return {"mixture": mixture, "gates": [gate.name for gate in recipe.gates or ()]}


def _open_task(request: Request, run: RunFolder) -> Task:
    recipe = request.recipe_for(run)
    check_complete(recipe)
    return opening.check_same_inputs(run, recipe) if run.started() else open_task(recipe, {})


def _resumes(run: RunFolder, task: Task) -> bool:
    return run.started() and task.inputs.recipe.takes_steps


def _has_ended(run: RunFolder) -> bool:
    """Say whether there is nothing left to train. A finished run whose model is gone writes it again."""
    if not (run.started() and (status := run.summary()["status"]) in ENDED):
        return False
    if status == "finished" and not run.model.exists():
        if run.recipe().takes_steps and not run.checkpoint_file.exists():
            raise InputError(f"this run has finished, but {run.model} is gone. Restore it, or choose another --out.")
        log.info("%s is gone, and is written again from the checkpoint.", run.model)
        return False
    if status == "finished":
        resolve(str(run.path)).verify()
    return True


def _ended(run: RunFolder, task: Task, summary: Summary, signals: Signals) -> Summary:
    inputs = task.inputs
    if summary["status"] != "finished" or not (is_main() and inputs.recipe.takes_steps):
        return summary
    gc.collect()
    try:
        with signals.abandonable():
            summary = review(run, inputs.criteria, inputs.base, task.adds_chat, inputs.recipe.train.device)
    except Pause:
        if inputs.criteria.gates:
            return summary | {"status": "paused"}
        log.info("The model is saved. The same command does the checks that were left.")
    warn_of_outcome(summary)
    if "continues" in summary:
        warn_of_unseen_rows(summary, inputs.recipe)
    return summary
