"""A run's gates and their results, kept twice: in its summary, and in gates.json beside the weights."""

from pathlib import Path
from typing import Any

from alambique.config.schema import Recipe
from alambique.errors import InputError
from alambique.files import check_format, read_json, write_json
from alambique.runs import identity
from alambique.runs.folder import FORMAT, RunFolder, Summary

GATES_FILE = "gates.json"

# name, task, data, at_least, at_most, against, limit (those in words), and value and passed, None until evaluated
Verdict = dict[str, Any]


def write_gates(gates: list[Verdict] | None, model: Path) -> None:
    if gates:
        write_json(model / GATES_FILE, {"format": FORMAT, "gates": gates})


def read_gates(model: Path, run: RunFolder | None) -> list[Verdict]:
    """A run's summary has the last word; a model that was moved out of its run brings its own copy."""
    if run and run.summary().get("gates"):
        return run.summary()["gates"]
    file = model / GATES_FILE
    if not file.exists():
        return []
    stored = read_json(file)
    check_format(stored.get("format"), FORMAT, file)
    gates, needed = stored.get("gates"), {"name", "data", "limit", "value", "passed", "at_least", "at_most"}
    if not (gates and isinstance(gates, list) and all(isinstance(g, dict) and needed <= g.keys() for g in gates)):
        raise InputError(f"{file}: not a list of gates. Restore the file.")
    return gates


def within_limits(gate: Verdict) -> bool:
    value, low, high = gate["value"], gate["at_least"], gate["at_most"]
    if not all(isinstance(number, int | float) for number in (value, low or 0, high or 0)):
        return False
    return (low is None or value >= low - 1e-12) and (high is None or value <= high + 1e-12)


def outcome(gate: Verdict) -> str:
    """From the figures, so that changing the word `passed` in a file changes nothing."""
    return "not evaluated" if gate["passed"] is None else "passed" if within_limits(gate) else "failed"


def shown_value(gate: Verdict) -> str:
    value = gate["value"]
    if not isinstance(value, int | float):
        return str(gate.get("error") or "none")
    return f"{value:+.4f}" if gate.get("against") else f"{value:.4f}"


def objections(gates: list[Verdict]) -> list[str]:
    return [
        f"the gate {gate['name']} was never evaluated"
        if gate["passed"] is None
        else f"the gate {gate['name']} failed ({gate['limit']}; found {shown_value(gate)})"
        for gate in gates
        if outcome(gate) != "passed"
    ]


def failures_of(gates: list[Verdict], model: str) -> list[Verdict]:
    """As a model that was made from `model` carries them."""
    return [gate | {"name": f"{gate['name']} of {model}"} for gate in gates if outcome(gate) != "passed"]


def edits(recipe: Recipe, summary: Summary) -> list[str]:
    """How the gates in a run's recipe differ from those that it started with."""
    before, now = (
        {key: value for key, value in settings.items() if key.startswith("gates.")}
        for settings in (summary["settings"], identity.settings(recipe))
    )
    return identity.changed_settings(before, now)
