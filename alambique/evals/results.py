"""Read each task's exam, score one or two models on them all, and summarise the scores as results."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from alambique.backends.answerers import Answerer
from alambique.backends.loaded import LoadedModel
from alambique.config.exams import ExamSpec
from alambique.config.locations import HUB_DATA
from alambique.data.files.header import Named
from alambique.decide.model import stored_head
from alambique.errors import InputError
from alambique.evals.exam import Exam, Scores
from alambique.evals.tasks.answers import answers_exam
from alambique.evals.tasks.choices import choices_exam
from alambique.evals.tasks.language import language_exam
from alambique.evals.tasks.last_word import last_word_exam
from alambique.evals.tasks.text import read_documents, text_exam
from alambique.files import fingerprint
from alambique.models.resolve import ModelRef
from alambique.task.bootstrap import Sample, compare, mean_ratio, wilson_interval

TOO_LONG = "too long"
SERVED_TASKS = ("answers", "last-word", "language")

Result = dict[str, Any]


@dataclass(frozen=True)
class ExamResult:
    exam: Exam
    model: ModelRef | Answerer
    scores: Scores

    @property
    def scored(self) -> np.ndarray:
        return ~np.isnan(self.scores.earned)

    def sample(self, items: np.ndarray) -> Sample:
        sizes = np.ones(len(items)) if self.scores.sizes is None else self.scores.sizes
        return self.scores.earned[items], sizes[items]


def read_exams(tasks: Sequence[ExamSpec], field: str | None = None, trained: Named | None = None) -> list[Exam]:
    """Read each task's items. `field` and `trained` are a run's own names for columns, and apply where they fit."""
    paths, exams = [Path(os.path.abspath(task.data)) for task in tasks], []
    for task, path in zip(tasks, paths, strict=True):
        ambiguous = any(other != path and other.name == path.name for other in paths)
        short = f"{path.parent.name}/{path.name}" if ambiguous else path.name
        name = task.name or (task.data if task.data.startswith(HUB_DATA) else short)
        exams.append(replace(_read_exam(task, name, field, trained), task=task.task, data=name))
    return exams


def _read_exam(task: ExamSpec, name: str, field: str | None, trained: Named | None) -> Exam:
    if task.task == "text":
        return text_exam(name, read_documents(task.data, task.limit, field, task.columns, trained))
    if task.task == "decisions":
        from alambique.evals.tasks.decisions import decisions_exam

        return decisions_exam(task, field, trained)
    readers = {"choices": choices_exam, "last-word": last_word_exam, "answers": answers_exam, "language": language_exam}
    return readers[task.task](task)


def check_can_score(model: ModelRef | Answerer, tasks: Iterable[str]) -> None:
    for task in tasks:
        if not isinstance(model, ModelRef):
            if task not in SERVED_TASKS:
                raise InputError(
                    f"the task {task} needs a model's weights. A GGUF file or a URL gives only generated text, which "
                    "--answers, --last-word and --reply-language score."
                )
        elif model.check_model().reads_fields and task in ("answers", "decisions"):
            if task == "decisions":
                stored_head(model)
        elif task != "decisions":
            model.check_language_model()
        elif not model.decides:
            raise InputError(f"{model.name} is not a decision model. Train one with the recipe dinah-mini.")


def run_exams(model: ModelRef | Answerer, exams: Sequence[Exam], device: str = "auto") -> list[ExamResult]:
    if isinstance(model, ModelRef):
        loaded = LoadedModel(model, device)
        return [ExamResult(exam, model, exam.score(loaded)) for exam in exams]
    with closing(model):
        return [ExamResult(exam, model, exam.score_served(model)) for exam in exams if exam.score_served]


def result_of(ours: ExamResult, theirs: ExamResult | None = None) -> Result:
    exam, scores, count = ours.exam, ours.scores, int(ours.scored.sum())
    for taken in filter(None, (ours, theirs)):
        if not (taken.scored & ours.scored).any():
            raise InputError(f"{exam.data}: every item is too long for the context of {taken.model.name}.")
    result: Result = {"task": exam.task, "data": exam.data, "n": count}
    metric = "accuracy" if scores.sizes is None else "bpb"
    if metric == "bpb":
        result["bpb"], result["interval"] = mean_ratio([ours.sample(ours.scored)])
    else:
        right = int(np.nansum(scores.earned))
        result |= {"accuracy": right / count, "interval": wilson_interval(right, count), "chance": scores.chance}
        result["chance_corrected"] = (right / count - scores.chance) / (1 - scores.chance)
    result |= scores.figures
    skipped = exam.skipped | {TOO_LONG: len(scores.earned) - count}
    result["skipped"] = {cause: int(number) for cause, number in skipped.items() if number}
    result["remarks"] = {cause: int(number) for cause, number in scores.remarks.items() if number}
    result["fingerprint"] = exam.fingerprint
    if theirs:
        both = ours.scored & theirs.scored
        values, sizes = theirs.sample(both)
        result["against"] = {"model": theirs.model.name, metric: float(values.sum() / sizes.sum()), "n": len(values)}
        result["against"] |= compare(*mean_ratio([_differences(ours, theirs)]), lower_is_better=metric == "bpb")
    return result


def unscored(exam: Exam) -> Result:
    skipped = {cause: count for cause, count in exam.skipped.items() if count} | {TOO_LONG: len(exam.texts)}
    return {"task": exam.task, "data": exam.data, "n": 0, "accuracy": None, "interval": None, "skipped": skipped}


def _differences(ours: ExamResult, theirs: ExamResult) -> Sample:
    both = ours.scored & theirs.scored
    values, sizes = ours.sample(both)
    return values - theirs.scores.earned[both], sizes


def suite_result(name: str, ours: Sequence[ExamResult], theirs: Sequence[ExamResult] | None) -> Result | None:
    """Return the mean of (accuracy - chance) / (1 - chance) over the tasks that have one, as CORE is computed."""
    counted = [index for index, taken in enumerate(ours) if taken.scores.sizes is None]
    if not counted:
        return None

    def corrected(sample: Sample, index: int, centre: bool) -> Sample:
        chance = ours[index].scores.chance
        return (sample[0] - chance * centre) / (1 - chance), sample[1]

    score, interval = mean_ratio([corrected(ours[i].sample(ours[i].scored), i, True) for i in counted])
    result: Result = {"task": "suite", "data": name, "n": len(counted), "score": score, "interval": interval}
    result["fingerprint"] = fingerprint([ours[index].exam.fingerprint for index in counted])
    if theirs:
        other, _ = mean_ratio(
            [corrected(theirs[i].sample(ours[i].scored & theirs[i].scored), i, True) for i in counted]
        )
        differences = [corrected(_differences(ours[i], theirs[i]), i, False) for i in counted]
        result["against"] = {"model": theirs[0].model.name, "score": other} | compare(*mean_ratio(differences), False)
    return result
