"""Hold the contest: fit the cheap candidates first, give the other minutes to the most promising, and pick one."""

import json
import logging
import math
import random
import shlex
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from alambique.config.contest import PREFIX
from alambique.config.overrides import from_flags
from alambique.distill.answering import answer_rows
from alambique.distill.job import Job
from alambique.errors import AlambiqueError, InputError, Interrupted
from alambique.fields.mixing import TELLING_DEV_ROWS, repays_its_size
from alambique.files import atomic_file
from alambique.formatting import duration
from alambique.models.resolve import resolve
from alambique.pipeline.opening import Request
from alambique.pipeline.train import train
from alambique.runs.folder import RunFolder, Summary
from alambique.runs.gates import objections
from alambique.runs.signals import Signals
from alambique.students.loading import STUDENTS
from alambique.students.protocol import Brief, Candidate, Standing, Student, Wishes
from alambique.task.description import Task
from alambique.task.example import Example
from alambique.task.metrics import in_words

FEWEST_MINUTES = 0.1
BYTES_A_SECOND, FEWEST_BYTES, SMALLEST_SHARE = 60_000, 8_000_000, 0.1
SCORING_SHARE = 0.03  # A slow student answers dev rows for this share of the minutes.

log = logging.getLogger(__name__)


def entrants(task: Task | None, wishes: Wishes) -> list[Student]:
    """Return the kinds of student that may compete, or teach one that does."""
    found = [each for each in STUDENTS.values() if each.check(task, wishes)]
    if not any(wishes.format in (None, each.format) for each in found):
        base = wishes.base.name if wishes.base else ""
        raise InputError(
            f"no student that starts from --base {base} ships as {wishes.format}. Leave out --format and --quant."
        )
    return found


def request_for(candidate: Candidate, train: Path, dev: Path, wishes: Wishes) -> tuple[Request, dict[str, Any]]:
    """Return what to train, and the same as the flags of `train`."""
    flags: dict[str, Any] = {
        "valid": str(dev),
        "base": candidate.base,
        "teacher": candidate.teacher,
    }
    flags |= {"minutes": candidate.minutes, "device": None if wishes.device == "auto" else wishes.device}
    data = [str(train), *candidate.data]
    # The job's files are already in one form, which reading them must not change.
    settings = candidate.settings | {"data.join_labels": False}
    settings |= _for_recipes(wishes.overrides) if wishes.format in (None, STUDENTS[candidate.student].format) else {}
    return Request(candidate.recipe, from_flags(flags, data) | settings), flags | {"data": data, "set": settings}


def _for_recipes(overrides: dict[str, Any]) -> dict[str, Any]:
    for_job = "data.blank", "data.join_labels", PREFIX
    return {key: value for key, value in overrides.items() if not key.startswith(for_job)}


def announce(command: str, argument: object, **flags: Any) -> None:
    """Show a stage as the command that does it."""
    words = [command, str(argument)]
    for name, value in flags.items():
        if isinstance(value, dict):
            value = [f"{key}={each if isinstance(each, str) else json.dumps(each)}" for key, each in value.items()]
        for each in value if isinstance(value, list | tuple) else [] if value is None else [value]:
            words += [f"--{name.replace('_', '-')}", str(each)]
    log.info("\n$ alambique %s", shlex.join(words))


def sample_rows(job: Job, minutes: float) -> None:
    """Write a sample of the training rows, if there are more than a student could read in the time that is left."""
    left = max(1 - job.seconds / (60 * minutes), SMALLEST_SHARE)
    share = left * max(60 * minutes * BYTES_A_SECOND, FEWEST_BYTES) / job.train.stat().st_size
    job.sample.unlink(missing_ok=True)
    if share < 1:
        draw = random.Random(0)
        with job.train.open("rb") as rows, atomic_file(job.sample) as scratch, scratch.open("wb") as sample:
            sample.writelines(row for row in rows if draw.random() < share)
        log.info("The minutes allow for %s of the training rows, drawn at random.", f"{share:.0%}")


def hold_contest(job: Job, brief: Brief, dev: Sequence[Example]) -> Standing:
    """Return the winner, whose run is then the job's student."""
    state, students = job.state, entrants(brief.task, brief.wishes)
    while not state.winner and (candidate := _next(job, brief, students)):
        state.standings.append(_fit(job, brief, dev, candidate))
        state.running = None
        job.save()
    state.winner = state.winner or best_of(state.standings, len(dev))
    job.save()
    if not job.student.exists():
        (job.candidates / state.winner.candidate.name).rename(job.student)
    return state.winner


def best_of(standings: Sequence[Standing], dev_rows: int) -> Standing:
    """Return the winner. Of two that tie the smaller wins, unless the dev rows are too few to tell."""
    scored = [each for each in standings if each.score is not None and each.candidate.competes]
    # A student of more rows is nearly always the better, so its teacher stays only if dev clearly favours that.
    floors = {Path(each.candidate.teacher or "").name: (each.score or 0.0) + 0.5 / dev_rows**0.5 for each in scored}
    scored = [each for each in scored if (each.score or 0.0) > floors.get(each.candidate.name, -1)]
    # Where dev cannot tell, the later one has the benefit of the doubt, since the rows are why it was proposed.
    benefit = 1.01 / dev_rows if dev_rows < TELLING_DEV_ROWS else 0
    best, *larger = scored if benefit else sorted(scored, key=lambda each: each.parameters)
    for each in larger:
        if repays_its_size(((each.score or 0.0) + benefit, each.loss), (best.score or 0.0, best.loss)):
            best = each
    return best


def _next(job: Job, brief: Brief, students: Sequence[Student]) -> Candidate | None:
    state = job.state
    # A run that has begun must keep its budget. One that has not is planned again, for the time that is now left.
    if state.running and RunFolder(job.candidates / state.running.name).started():
        return state.running
    left = 60 * brief.wishes.minutes - job.seconds
    candidate = next(filter(None, (each.propose(brief, state.standings, left) for each in students)), None)
    if candidate and candidate.minutes is not None:
        if candidate.minutes < FEWEST_MINUTES:
            log.warning("The minutes are nearly spent, so this job will overrun them. Give more next time.")
        candidate = replace(candidate, minutes=round(max(candidate.minutes, FEWEST_MINUTES), 2))
    return candidate


def _fit(job: Job, brief: Brief, dev: Sequence[Example], candidate: Candidate) -> Standing:
    started, run, wishes = time.monotonic(), job.candidates / candidate.name, brief.wishes
    request, flags = request_for(candidate, job.trained_on, job.dev, wishes)
    announce("train", candidate.recipe, **flags, out=run)
    job.state.running = candidate
    job.save()
    try:
        summary = _train(request, run, started)
    except AlambiqueError as error:
        began = RunFolder(run).started()
        job.state.running = candidate if began else None
        optional = not (wishes.base or wishes.overrides) and any(each.score is not None for each in job.state.standings)
        if began or not optional:
            raise
        log.warning("The candidate %s is left out: %s", candidate.name, error)
        shutil.rmtree(run, ignore_errors=True)
        return Standing(candidate, None)
    model, student = resolve(str(run)), STUDENTS[candidate.student]
    score, rows = summary.get("dev_score"), len(dev)
    if score is None:
        with student.open(model, wishes.device, brief.task.longest) as predictor:
            answered = answer_rows(predictor, brief.task, dev, SCORING_SHARE * 60 * wishes.minutes, "dev")
        score, rows = answered.grades.mean, len(answered.examples)
    seconds, budget = time.monotonic() - started, model.run.recipe().budget if model.run else None
    log.info(
        "%s scores %s on the dev rows, after %s.", candidate.name, in_words(brief.task.metric, score), duration(seconds)
    )
    by_count = budget and any(summary[key] >= (getattr(budget, key) or math.inf) for key in ("steps", "tokens"))
    by_clock = candidate.minutes is not None and not by_count
    facts = summary["parameters"], round(seconds, 1), summary.get("ceiling", 1.0), by_clock, summary.get("curve", [])
    return Standing(candidate, score, *facts, summary.get("dev_loss"), rows, summary.get("parts", []))


def _train(request: Request, run: Path, started: float) -> Summary:
    summary = train(request, run, started, None, signals := Signals())
    if signals.requested or summary["status"] == "paused":
        raise Interrupted(summary)
    if summary["status"] == "diverged":
        raise AlambiqueError(summary["error"]).with_result(summary)
    if failed := objections(summary.get("gates", [])):
        raise AlambiqueError(f"{'; '.join(failed)}. The model is kept in {run}.").with_result(summary)
    return summary
