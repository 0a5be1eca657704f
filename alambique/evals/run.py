"""Run `alambique eval`: score one model, or two side by side, on tasks and a suite, and check for leaks."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from alambique.backends.answerers import Answerer, ServedModel, is_served
from alambique.backends.remote import is_url
from alambique.config.exams import ExamSpec
from alambique.config.loading import build_suite, read_table
from alambique.errors import InputError
from alambique.evals.leaks import find_leaks
from alambique.evals.predictions import check_predictions_file, describe_errors, write_predictions
from alambique.evals.results import (
    ExamResult,
    Result,
    check_can_score,
    read_exams,
    result_of,
    run_exams,
    suite_result,
    unscored,
)
from alambique.models.resolve import ModelRef, resolve

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalOptions:
    suite: Path | None = None
    against: str | None = None
    limit: int | None = None
    save: bool = False
    predictions: Path | None = None
    api_model: str | None = None
    columns: Mapping[str, str] | None = None  # These stand in where a suite's task names none.
    device: str = "auto"


def evaluate(spec: str, tasks: Sequence[ExamSpec], options: EvalOptions) -> list[Result]:
    file, limit = options.suite, options.limit
    suite = build_suite(read_table(file, needs_format=False), str(file)) if file else None
    if options.api_model and not (is_url(spec) or is_url(options.against or "")):
        raise InputError("--api-model names a model of an API, and no URL was given. Leave it out.")
    model, other = _open(spec, options), _open(options.against, options) if options.against else None
    run = model.run if isinstance(model, ModelRef) else None
    if options.save and not run:
        raise InputError(f"--save adds results to a run, and {spec} is not one. Leave it out.")
    wanted = [
        task.model_copy(
            update={
                "limit": min(filter(None, (task.limit, limit)), default=None),
                "columns": task.columns or options.columns or None,
            }
        )
        for task in (*tasks, *(suite.tasks if suite else ()))
    ]
    for each in filter(None, (model, other)):
        check_can_score(each, (task.task for task in wanted))
    if options.predictions:
        check_predictions_file(options.predictions)
        if all(task.task == "text" for task in wanted):
            raise InputError("--predictions lists answers, and --text has none. Give another task, or leave it out.")
    data = run.recipe().data if run else None
    wanted = [task.read_like(data.blank, data.join_labels) for task in wanted] if data else wanted
    exams = read_exams(wanted, data.field, data.columns) if data else read_exams(wanted)
    ours = run_exams(model, exams, options.device)
    if options.predictions:
        answered = {each.exam.data: each.scores.predictions for each in ours if each.scores.predictions}
        write_predictions(options.predictions, answered)
    theirs = run_exams(other, exams, options.device) if other else None
    results = _results(ours, theirs)
    if isinstance(model, ModelRef):
        for result, leak in zip(results, find_leaks(model, [exam.texts for exam in exams]), strict=True):
            result |= {"leak": leak} if result["n"] else {}
    if suite and file and all(result["n"] for result in results[len(tasks) :]):
        mean = suite_result(suite.name or file.name, ours[len(tasks) :], theirs and theirs[len(tasks) :])
        results += [mean] if mean else []
    elif suite:
        log.warning("The suite has no mean, since one of its tasks could not be scored.")
    if options.save and run:
        run.add_scores([result for result in results if result["n"]])
    return results


def _open(spec: str, options: EvalOptions) -> ModelRef | Answerer:
    return ServedModel(spec, options.api_model) if is_served(spec) else resolve(spec).check_model()


def _results(ours: Sequence[ExamResult], theirs: Sequence[ExamResult] | None) -> list[Result]:
    results: list[Result] = []
    for index, each in enumerate(ours):
        try:
            result = result_of(each, theirs[index] if theirs else None) | {"leak": None}
        except InputError as error:
            if len(ours) == 1:
                raise
            log.warning("%s", error)
            result = unscored(each.exam)
        if each.scores.predictions:
            result |= describe_errors(each.scores.predictions, result.get("match"))
        results.append(result)
    return results
