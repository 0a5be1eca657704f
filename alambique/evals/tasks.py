"""From tasks to results: read each task's exam, have one or two models sit them all, and sum up the marks."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from alambique.config.locations import HUB_DATA
from alambique.config.schema import Task
from alambique.errors import InputError
from alambique.evals.answers import answers_exam
from alambique.evals.bootstrap import Sample, compare, mean_ratio, wilson_interval
from alambique.evals.choices import choices_exam
from alambique.evals.exam import Exam, Examinee, Marks
from alambique.evals.language import language_exam
from alambique.evals.last_word import last_word_exam
from alambique.evals.text import read_documents, text_exam
from alambique.files import fingerprint
from alambique.models.resolve import ModelRef

TOO_LONG = "too long"

Result = dict[str, Any]


@dataclass(frozen=True)
class Paper:
    """An exam, with the names that its result goes by."""

    task: str
    data: str
    exam: Exam


@dataclass(frozen=True)
class Sitting:
    paper: Paper
    model: ModelRef
    marks: Marks

    @property
    def scored(self) -> np.ndarray:
        return ~np.isnan(self.marks.earned)

    def sample(self, items: np.ndarray) -> Sample:
        sizes = np.ones(len(items)) if self.marks.sizes is None else self.marks.sizes
        return self.marks.earned[items], sizes[items]


def read_papers(tasks: Sequence[Task], field: str | None = None) -> list[Paper]:
    """`field` is where a text's rows may keep it."""
    paths, papers = [Path(os.path.abspath(task.data)) for task in tasks], []
    for task, path in zip(tasks, paths, strict=True):
        ambiguous = any(other != path and other.name == path.name for other in paths)
        short = f"{path.parent.name}/{path.name}" if ambiguous else path.name
        name = task.name or (task.data if task.data.startswith(HUB_DATA) else short)
        papers.append(Paper(task.task, name, _read_exam(task, name, field)))
    return papers


def _read_exam(task: Task, name: str, field: str | None) -> Exam:
    if task.task == "text":
        return text_exam(name, read_documents(task.data, task.limit, field))
    if task.task == "decisions":
        from alambique.evals.decisions import decisions_exam

        return decisions_exam(task, field)
    readers = {"choices": choices_exam, "last-word": last_word_exam, "answers": answers_exam, "language": language_exam}
    return readers[task.task](task)


def check_can_sit(model: ModelRef, tasks: Iterable[str]) -> None:
    for task in tasks:
        if task != "decisions":
            model.check_language_model()
        elif not model.check_model().decides:
            raise InputError(f"{model.name} is not a decision model. Train one with the recipe dinah-mini.")


def sit(model: ModelRef, papers: Sequence[Paper]) -> list[Sitting]:
    examinee = Examinee(model)
    return [Sitting(paper, model, paper.exam.mark(examinee)) for paper in papers]


def result_of(ours: Sitting, theirs: Sitting | None = None) -> Result:
    paper, marks, count = ours.paper, ours.marks, int(ours.scored.sum())
    for sitting in filter(None, (ours, theirs)):
        if not (sitting.scored & ours.scored).any():
            raise InputError(f"{paper.data}: every item is too long for the context of {sitting.model.name}.")
    result: Result = {"task": paper.task, "data": paper.data, "n": count}
    metric = "accuracy" if marks.sizes is None else "bpb"
    if metric == "bpb":
        result["bpb"], result["interval"] = mean_ratio([ours.sample(ours.scored)])
    else:
        right = int(np.nansum(marks.earned))
        result |= {"accuracy": right / count, "interval": wilson_interval(right, count), "chance": marks.chance}
        result["chance_corrected"] = (right / count - marks.chance) / (1 - marks.chance)
    result |= marks.figures
    skipped = paper.exam.skipped | {TOO_LONG: len(marks.earned) - count}
    result["skipped"] = {cause: int(number) for cause, number in skipped.items() if number}
    result["remarks"] = {cause: int(number) for cause, number in marks.remarks.items() if number}
    result["fingerprint"] = paper.exam.fingerprint
    if theirs:
        both = ours.scored & theirs.scored
        values, sizes = theirs.sample(both)
        result["against"] = {"model": theirs.model.name, metric: float(values.sum() / sizes.sum()), "n": len(values)}
        result["against"] |= compare([_differences(ours, theirs)], lower_is_better=metric == "bpb")
    return result


def unscored(paper: Paper) -> Result:
    skipped = {cause: count for cause, count in paper.exam.skipped.items() if count} | {TOO_LONG: len(paper.exam.texts)}
    return {"task": paper.task, "data": paper.data, "n": 0, "accuracy": None, "interval": None, "skipped": skipped}


def _differences(ours: Sitting, theirs: Sitting) -> Sample:
    both = ours.scored & theirs.scored
    values, sizes = ours.sample(both)
    return values - theirs.marks.earned[both], sizes


def suite_result(name: str, ours: Sequence[Sitting], theirs: Sequence[Sitting] | None) -> Result | None:
    """The mean of (accuracy - chance) / (1 - chance) over the tasks that have an accuracy, as CORE is computed."""
    counted = [index for index, sitting in enumerate(ours) if sitting.marks.sizes is None]
    if not counted:
        return None

    def corrected(sample: Sample, index: int, centre: bool) -> Sample:
        chance = ours[index].marks.chance
        return (sample[0] - chance * centre) / (1 - chance), sample[1]

    score, interval = mean_ratio([corrected(ours[i].sample(ours[i].scored), i, True) for i in counted])
    result: Result = {"task": "suite", "data": name, "n": len(counted), "score": score, "interval": interval}
    result["fingerprint"] = fingerprint([ours[index].paper.exam.fingerprint for index in counted])
    if theirs:
        other, _ = mean_ratio(
            [corrected(theirs[i].sample(ours[i].scored & theirs[i].scored), i, True) for i in counted]
        )
        differences = [corrected(_differences(ours[i], theirs[i]), i, False) for i in counted]
        result["against"] = {"model": theirs[0].model.name, "score": other} | compare(differences, False)
    return result
