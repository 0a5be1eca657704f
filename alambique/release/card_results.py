"""The parts of a card that give evaluations, leaks and gates."""

from typing import Any

from alambique.evals import wording
from alambique.release.escaping import text
from alambique.runs.folder import Summary
from alambique.runs.gates import Verdict, objections, outcome, shown_value


def gate_warning(gates: list[Verdict]) -> list[str]:
    failed = objections(gates)
    return [f"**Released with `--force`: {text('; '.join(failed))}.**"] if failed else []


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
