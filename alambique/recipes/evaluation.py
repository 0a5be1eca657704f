"""`alambique eval`: tasks and a suite, for one model or against another, with the leak check."""

import logging
from collections.abc import Sequence
from pathlib import Path

from alambique.config.loading import build_suite, read_table
from alambique.config.schema import Task
from alambique.errors import InputError
from alambique.evals.tasks import Result, check_can_sit, read_papers, result_of, sit, suite_result, unscored
from alambique.models.resolve import resolve
from alambique.recipes.leaks import find_leaks

log = logging.getLogger(__name__)


def evaluate(
    spec: str, tasks: Sequence[Task], suite_file: Path | None, against: str | None, limit: int | None, save: bool
) -> list[Result]:
    suite = build_suite(read_table(suite_file, needs_format=False), str(suite_file)) if suite_file else None
    model, other = resolve(spec).check_model(), resolve(against).check_model() if against else None
    if save and not model.run:
        raise InputError(f"--save adds results to a run, and {spec} is not one. Leave it out.")
    wanted = [
        task.model_copy(update={"limit": min(filter(None, (task.limit, limit)), default=None)})
        for task in (*tasks, *(suite.tasks if suite else ()))
    ]
    for each in filter(None, (model, other)):
        check_can_sit(each, (task.task for task in wanted))
    papers = read_papers(wanted, model.run.recipe().data.field if model.run else None)
    ours, theirs = sit(model, papers), sit(other, papers) if other else None
    leaks = find_leaks(model, [paper.exam.texts for paper in papers])
    results: list[Result] = []
    for index, sitting in enumerate(ours):
        try:
            results.append(result_of(sitting, theirs[index] if theirs else None) | {"leak": leaks[index]})
        except InputError as error:
            if len(ours) == 1:
                raise
            log.warning("%s", error)
            results.append(unscored(sitting.paper))
    if suite and suite_file and all(result["n"] for result in results[len(tasks) :]):
        mean = suite_result(suite.name or suite_file.name, ours[len(tasks) :], theirs and theirs[len(tasks) :])
        results += [mean] if mean else []
    elif suite:
        log.warning("The suite has no mean, since one of its tasks could not be scored.")
    if save and model.run:
        model.run.add_scores([result for result in results if result["n"]])
    return results
