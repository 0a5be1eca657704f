"""After training: look for leaks, measure what tuning cost in raw text, and evaluate the gates, each once."""

import logging
from typing import Any

from alambique.data.split import Split
from alambique.errors import AlambiqueError, InputError
from alambique.evals.tasks import TOO_LONG, Paper, Result, Sitting, result_of, sit
from alambique.evals.text import text_exam
from alambique.models.resolve import ModelRef, resolve
from alambique.recipes.criteria import Criterion
from alambique.recipes.inputs import Inputs
from alambique.recipes.leaks import find_leaks
from alambique.runs.folder import RunFolder, Summary
from alambique.runs.gates import Verdict, within_limits, write_gates

log = logging.getLogger(__name__)


def review(run: RunFolder, inputs: Inputs) -> Summary:
    """A result, once stored, is never measured again."""
    summary = run.summary()
    if summary.get("reviewed") is False:
        summary |= _measure(run, inputs) | {"reviewed": True}
        run.write_summary(summary)
    write_gates(summary.get("gates"), run.model)
    return summary


def _measure(run: RunFolder, inputs: Inputs) -> dict[str, Any]:
    model, gates = resolve(str(run.path.absolute())), inputs.criteria.gates
    split = Split.load(run.inputs / "valid.json")
    watched = inputs.criteria.watched or _base_text(inputs, split)
    if gates or watched:
        log.info("Training is over. Evaluating %s.", "the gates" if gates else "what it cost in raw text")
    papers = [*watched, *(criterion.paper for criterion in gates)]
    others = [*(inputs.base for _ in watched), *(criterion.against for criterion in gates)]
    ours, theirs = sit(model, papers), _sit_each(others, papers)
    valid = {name: ["\n".join(document.parts) for document in documents] for name, documents in split.valid.items()}
    leaks = find_leaks(model, [*(paper.exam.texts for paper in papers), *valid.values()])
    found: dict[str, Any] = {"leaks": dict(zip(valid, leaks[len(papers) :], strict=True))}
    if watched:
        found["text_cost"] = [result_of(ours[i], theirs.get(i)) | {"leak": leaks[i]} for i in range(len(watched))]
    if gates:
        found["gates"] = [
            _judge(criterion, ours[index], theirs.get(index), leaks[index])
            for index, criterion in enumerate(gates, len(watched))
        ]
    return found


def _base_text(inputs: Inputs, split: Split) -> list[Paper]:
    """A run that tunes on answers watches the raw text that its base, if trained here, was validated on."""
    base_run = inputs.base and inputs.base.run
    on_answers = any(document.turns for documents in split.valid.values() for document in documents)
    if not (base_run and (on_answers or inputs.adds_chat)):
        return []
    if not (file := base_run.inputs / "valid.json").exists():
        return []
    valid = Split.load(file).valid
    texts = {name: [document for document in documents if not document.turns] for name, documents in valid.items()}
    return [Paper("text", name, text_exam(name, documents)) for name, documents in texts.items() if documents]


def _sit_each(models: list[ModelRef | None], papers: list[Paper]) -> dict[int, Sitting]:
    """Each model is loaded once, for all the papers that name it."""
    sittings: dict[int, Sitting] = {}
    for model in dict.fromkeys(filter(None, models)):
        if not model.hub_name and resolve(model.spec).revision != model.revision:
            raise AlambiqueError(f"{model.name} changed during the run. Restore it, and run the command again.")
        indexes = [index for index, named in enumerate(models) if named == model]
        sittings |= dict(zip(indexes, sit(model, [papers[index] for index in indexes]), strict=True))
    return sittings


def _judge(criterion: Criterion, ours: Sitting, theirs: Sitting | None, leak: Result | None) -> Verdict:
    verdict = criterion.unevaluated()
    try:
        result: Result = result_of(ours, theirs) | {"leak": leak}
    except InputError as error:  # no item fits the context
        return verdict | {"passed": False, "error": str(error)}
    if theirs and 2 * result["against"]["n"] < len(ours.scored):
        return verdict | {"passed": False, "error": "most items are too long to compare", "result": result}
    if theirs:
        verdict["value"] = result["against"]["difference"]
    elif "bpb" in result:
        verdict["value"] = result["bpb"]
    else:  # an item that the model cannot read counts against it, or one short item could pass a whole exam
        verdict["value"] = result["accuracy"] * result["n"] / (result["n"] + result["skipped"].get(TOO_LONG, 0))
    return verdict | {"passed": within_limits(verdict), "result": result}
