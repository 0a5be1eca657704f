"""The lines of `train` about mixtures, leaks, the cost in raw text and gates."""

import math
from collections.abc import Iterator
from typing import Any

from alambique.cli.shared import table


def planned_rows(plan: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for stage in plan["mixture"]:
        start, steps = stage["start"], plan["steps"]
        when = f"after step {math.ceil(start * steps - 1e-9):,}" if steps else f"from {start:.0%}"
        shares = ", ".join(f"{name} {share:.1%}" for name, share in stage["shares"].items())
        yield f"mixture {when}" if start else "mixture", shares
    if plan["gates"]:
        yield "gates", ", ".join(plan["gates"])


def review_lines(summary: dict[str, Any]) -> Iterator[str]:
    from alambique.evals import wording
    from alambique.runs.gates import outcome, shown_value

    for name, found in summary.get("leaks", {}).items():
        if found:
            yield f"Validation set {name}: {wording.leak(found)}."
    for result in summary.get("text_cost", ()):
        leaked = f" But {wording.leak(result['leak'])}." if result["leak"] and result["leak"]["items"] else ""
        yield f"Raw text {result['data']}: {wording.figure(result)}, {wording.comparison(result)}.{leaked}"
    if gates := summary.get("gates"):
        rows = [(gate["name"], gate["limit"], shown_value(gate), outcome(gate)) for gate in gates]
        yield from table([("gate", "limit", "found", ""), *rows])
        for gate in gates:
            if details := wording.gate_notes(gate):
                yield f"Gate {gate['name']}: {details}."
