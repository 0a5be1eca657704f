"""Read a run's gates and watched text before it starts, and evaluate them once when it has finished."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from alambique.config.exams import ExamSpec, Gate
from alambique.config.locations import public_name
from alambique.config.schema import OWN_BASE, Recipe
from alambique.data.rows.split import Split
from alambique.digests import DamagedError
from alambique.errors import AlambiqueError, InputError
from alambique.evals.exam import Exam
from alambique.evals.leaks import find_leaks
from alambique.evals.results import TOO_LONG, ExamResult, Result, read_exams, result_of, run_exams
from alambique.evals.tasks.text import text_exam
from alambique.files import fingerprint
from alambique.models.resolve import ModelRef, resolve
from alambique.runs.folder import RunFolder, Summary
from alambique.runs.gates import Verdict, within_limits, write_gates

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Criterion:
    gate: Gate
    exam: Exam
    against: ModelRef | None

    def unevaluated(self) -> Verdict:
        gate = self.gate
        figure = "bits per byte" if gate.task == "text" else "reply language" if gate.task == "language" else "accuracy"
        relative = f" minus {self.against.name}'s" if self.against else ""
        bounds = {"at least": gate.at_least, "at most": gate.at_most}
        limits = " and ".join(f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None)
        return {
            "name": gate.name,
            "task": gate.task,
            "data": public_name(gate.data),
            "against": self.against and self.against.name,
            "at_least": gate.at_least,
            "at_most": gate.at_most,
            "limit": f"{figure}{relative} {limits}",
            "value": None,
            "passed": None,
        }


@dataclass(frozen=True)
class Criteria:
    gates: list[Criterion]
    watched: list[Exam]

    @property
    def fingerprint(self) -> str:
        """Return a hash of the limits, the items and the models to compare with, wherever their files lie."""
        return fingerprint(
            {
                each.gate.name: [
                    *(each.gate.task, each.gate.at_least, each.gate.at_most, each.exam.fingerprint),
                    each.against and each.against.revision,
                ]
                for each in self.gates
            }
        )

    def check_templates(self, base: ModelRef | None, will_chat: bool) -> None:
        """Refuse conversations that a model without a chat template would have to score as text."""
        for exam, other in [*((p, base) for p in self.watched), *((c.exam, c.against) for c in self.gates)]:
            if exam.needs_template and not (will_chat and (not other or other.vocabulary.chat_template)):
                lacking = other.name if other and will_chat else "this run's model"
                raise InputError(
                    f"{exam.data}: it holds conversations, and {lacking} has no chat template. Give raw text."
                )


def read_criteria(recipe: Recipe, base: ModelRef | None) -> Criteria:
    gates = []
    for gate in recipe.gates or ():
        try:
            if (gate.task == "decisions") != (recipe.train.objective != "lm"):
                raise InputError(f"the task {gate.task} does not suit the objective {recipe.train.objective}.")
            other = base if gate.against == OWN_BASE else resolve(gate.against).check_model() if gate.against else None
            if other and other.decides != (gate.task == "decisions"):
                raise InputError(f"{other.name} is {'a' if other.decides else 'not a'} decision model. Choose another.")
            gates.append(
                Criterion(
                    gate,
                    read_exams([gate.read_like(recipe.data.blank, recipe.data.join_labels)], recipe.data.field)[0],
                    other,
                )
            )
        except InputError as error:
            raise InputError(f"gate {gate.name}: {error}") from error
    watched = [ExamSpec(task="text", data=path) for path in recipe.data.watch or ()]
    return Criteria(gates, read_exams(watched, recipe.data.field))


def review(run: RunFolder, criteria: Criteria, base: ModelRef | None, adds_chat: bool, device: str) -> Summary:
    """Evaluate a finished run's gates, watched text and leaks, once, and return its summary."""
    summary = run.summary()
    if summary.get("reviewed") is False:
        summary |= _measure(run, criteria, base, adds_chat, device) | {"reviewed": True}
        run.write_summary(summary)
        summary = run.summary()
    write_gates(summary.get("gates"), run.model)
    return summary


def _measure(run: RunFolder, criteria: Criteria, base: ModelRef | None, adds_chat: bool, device: str) -> dict[str, Any]:
    model, gates = resolve(str(run.path.absolute())), criteria.gates
    run.check_inputs()
    split = Split.load(run.inputs / "valid.json")
    watched = criteria.watched or _base_text(base, adds_chat, split)
    if gates or watched:
        log.info("Training is over. Evaluating %s.", "the gates" if gates else "what it cost in raw text")
    exams = [*watched, *(criterion.exam for criterion in gates)]
    others = [*(base for _ in watched), *(criterion.against for criterion in gates)]
    ours, theirs = run_exams(model, exams, device), _run_on_each(others, exams, device)
    valid = {name: ["\n".join(document.parts) for document in documents] for name, documents in split.valid.items()}
    leaks = find_leaks(model, [*(exam.texts for exam in exams), *valid.values()])
    found: dict[str, Any] = {"leaks": dict(zip(valid, leaks[len(exams) :], strict=True))}
    if watched:
        found["text_cost"] = [result_of(ours[i], theirs.get(i)) | {"leak": leaks[i]} for i in range(len(watched))]
    if gates:
        found["gates"] = [
            _judge(criterion, ours[index], theirs.get(index), leaks[index])
            for index, criterion in enumerate(gates, len(watched))
        ]
    return found


def _base_text(base: ModelRef | None, adds_chat: bool, split: Split) -> list[Exam]:
    """Return the raw text that the base was validated on, which a run that tunes on answers watches by default."""
    base_run = base and base.run
    on_answers = any(document.turns for documents in split.valid.values() for document in documents)
    if not (base_run and (on_answers or adds_chat)):
        return []
    if not (file := base_run.inputs / "valid.json").exists():
        return []
    try:
        base_run.check_inputs()
    except DamagedError as error:
        log.warning("The cost in raw text is not measured: %s", error)
        return []
    valid = Split.load(file).valid
    texts = {name: [document for document in documents if not document.turns] for name, documents in valid.items()}
    return [
        replace(text_exam(name, documents), task="text", data=name) for name, documents in texts.items() if documents
    ]


def _run_on_each(models: list[ModelRef | None], exams: list[Exam], device: str) -> dict[int, ExamResult]:
    """Run each exam on its model, loading every model only once."""
    results: dict[int, ExamResult] = {}
    for model in dict.fromkeys(filter(None, models)):
        if not model.hub_name and resolve(model.spec).revision != model.revision:
            raise AlambiqueError(f"{model.name} changed during the run. Restore it, and run the command again.")
        indexes = [index for index, named in enumerate(models) if named == model]
        results |= dict(zip(indexes, run_exams(model, [exams[index] for index in indexes], device), strict=True))
    return results


def _judge(criterion: Criterion, ours: ExamResult, theirs: ExamResult | None, leak: Result | None) -> Verdict:
    verdict = criterion.unevaluated()
    try:
        result: Result = result_of(ours, theirs) | {"leak": leak}
    except InputError as error:  # No item fits the context.
        return verdict | {"passed": False, "error": str(error)}
    if theirs and 2 * result["against"]["n"] < len(ours.scored):
        return verdict | {"passed": False, "error": "most items are too long to compare", "result": result}
    if theirs:
        verdict["value"] = result["against"]["difference"]
    elif "bpb" in result:
        verdict["value"] = result["bpb"]
    else:  # An item that is too long counts as wrong, or else one short item could pass a whole exam.
        verdict["value"] = result["accuracy"] * result["n"] / (result["n"] + result["skipped"].get(TOO_LONG, 0))
    return verdict | {"passed": within_limits(verdict), "result": result}
