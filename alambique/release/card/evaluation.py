"""Write the sections of a card that say how the model was judged: scores, gates and the confidence threshold."""

from pathlib import Path
from typing import Any

from alambique.evals import wording
from alambique.files import sha256_file
from alambique.release.card.escaping import text
from alambique.release.contents import Contents
from alambique.release.extras import CONFIDENCE_FILE, VERDICT_FILE
from alambique.runs.folder import Summary
from alambique.runs.gates import Verdict, objections, outcome, shown_value
from alambique.task.metrics import Score, in_words


def forced_warning(contents: Contents) -> list[str]:
    # The details of a failed check quote validation rows and local paths, so the card gives only its subject.
    unlike = [f"{check.subject} failed its check in {check.runtime}" for check in contents.checks if check.problem]
    failed = [*objections(contents.gates), *unlike]
    return [f"**Released with `--force`: {text('; '.join(failed))}.**"] if failed else []


def verdict_section(contents: Contents, folder: Path) -> list[str]:
    """Return what `distill` found on its test rows, and of which file."""
    if (verdict := contents.extras.get(VERDICT_FILE)) is None:
        return []
    student, teacher, metric = verdict["student"], verdict["teacher"], verdict["student"]["metric"]
    rows = [("This student", str(Score.of(student)))]
    rows += (
        [(f"Its teacher, {teacher['name']}", str(Score.of(teacher)))]
        if teacher and teacher["score"] is not None
        else []
    )
    rows += [(each["name"].capitalize(), in_words(metric, each["score"])) for each in verdict["baselines"]]
    file = folder / student["file"]
    if not student["file_scored"]:
        scored = "**The GGUF itself was not scored**, since llama.cpp was not installed. These are its weights' scores."
    elif file.is_file() and sha256_file(file) == student["sha256"]:
        scored = f"The file that was scored is {text(student['file'])}."
    else:
        scored = f"**These are the scores of another export**, {text(student['file'])}, and this one was not scored."
    judged = (
        "It was judged good enough." if verdict["good_enough"] else f"**It is not good enough: {verdict['reason']}.**"
    )
    parts = [
        "## Test score",
        judged,
        _table("|Score (95% interval)", rows),
        f"{wording.scored_against(verdict)} {scored}",
    ]
    if teacher:
        terms = f"declares the licence {text(teacher['licence'])}" if teacher["licence"] else "declares no licence here"
        parts.append(
            f"It learned from the answers of {text(teacher['name'])}, which {terms}. Some terms restrict what a "
            "model's answers may be used to train, so check them before you share this one."
        )
    return parts


def confidence_section(contents: Contents, definition: str) -> list[str]:
    found, verdict = contents.extras.get(CONFIDENCE_FILE), contents.extras.get(VERDICT_FILE)
    if not (found or verdict):
        return []
    metric, target = (verdict["student"]["metric"], verdict["accuracy"]) if verdict else ("accuracy", None)
    measured = wording.trust_in_words(found, metric, target)
    chosen = " The threshold was chosen on dev rows, and these figures are from the test rows." * bool(
        found and verdict
    )
    return ["## When to trust an answer", f"An answer's confidence is {definition}. {measured}{chosen}"]


def gate_section(gates: list[Verdict]) -> list[str]:
    if not gates:
        return []
    rows = [
        (gate["name"], gate["data"], gate["limit"], shown_value(gate), outcome(gate), wording.gate_notes(gate))
        for gate in gates
    ]
    return [
        "## Gates",
        "These criteria were fixed before training.",
        _table("Gate|Data|Limit|Found|Result|Notes", rows),
    ]


def score_section(scores: list[dict[str, Any]], summary: Summary) -> list[str]:
    leaks = [(name, wording.leak(found)) for name, found in summary.get("leaks", {}).items() if found]
    parts = [f"Validation set {text(name)}: {words}." for name, words in leaks]
    rows = [
        (
            *wording.cells(result),
            "; ".join([*wording.details(result), *([wording.comparison(result)] if "against" in result else [])]),
        )
        for result in (*summary.get("text_cost", ()), *scores)
    ]
    return parts + (["## Evaluation", _table("Task|Data|n|Result|95% interval|Chance|Notes", rows)] if rows else [])


def _table(header: str, rows: list[Any]) -> str:
    names = header.split("|")
    return "\n".join(f"| {' | '.join(map(text, row))} |" for row in (names, ["---"] * len(names), *rows))
