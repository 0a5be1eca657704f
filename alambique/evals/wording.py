"""Results in words, for the terminal and the card alike."""

from collections.abc import Iterator
from typing import Any

from alambique.formatting import counted
from alambique.task.metrics import in_words

Result = dict[str, Any]

MORE_FIGURES = {
    "accuracy_norm": "{:.1%} with likelihoods divided by length",
    "f1": "F1 over values {:.1%}",
    "macro_f1": "macro-F1 {:.3f}",
    "brier": "Brier score {:.3f}",
    "calibration_error": "calibration error {:.3f}",
    "tokens": "{:,} tokens",
    "fertility": "{:.2f} tokens a word",
    "chrf": "chrF {:.1f}",
    "match": "matched as {}",
    "shots": "{}-shot",
}


def metric_of(result: Result) -> str:
    return next(key for key in ("bpb", "accuracy", "score") if key in result)


def shown(value: float, metric: str, signed: bool = False) -> str:
    sign = "+" if signed else ""
    if metric == "accuracy":
        return f"{100 * value:+.1f} points" if signed else f"{value:.1%}"
    return f"{value:{sign}.4f}"


def figure(result: Result) -> str:
    metric = metric_of(result)
    if result[metric] is None:
        return "none"
    return shown(result[metric], metric) + (" bits per byte" if metric == "bpb" else "")


def interval(result: Result, metric: str, signed: bool = False) -> str:
    low, high = (shown(end, metric, signed) for end in result.get("interval") or (0, 0))
    return f"{low.removesuffix(' points')} to {high}" if result.get("interval") else ""


def cells(result: Result) -> tuple[str, ...]:
    """Task, data, n, result, interval and chance, as a table's row."""
    chance = f"{result['chance']:.1%}" if "chance" in result else ""
    span = interval(result, metric_of(result))
    return result["task"], result["data"], f"{result['n']:,}", figure(result), span, chance


def leak(found: dict[str, Any]) -> str:
    part = "" if found["complete"] else ", as far as it could be read"
    return f"{found['items']:,} of {found['n']:,} leaked ({found['share']:.1%} of the text is in training{part})"


def comparison(result: Result) -> str:
    other, metric = result["against"], metric_of(result)
    span = f" (95% interval {span})" if (span := interval(other, metric, signed=True)) else ""
    shared = f", on the {other['n']:,} items that fit both" if other.get("n", result["n"]) != result["n"] else ""
    difference, theirs = shown(other["difference"], metric, signed=True), shown(other[metric], metric)
    return f"{difference} against {other['model']}'s {theirs}{span}{shared}: {other['verdict']}"


def gate_notes(gate: dict[str, Any]) -> str:
    if "result" not in gate:
        return ""
    notes = "; ".join([f"n = {gate['result']['n']:,}", *details(gate["result"])])
    return notes if gate.get("against") else notes.replace("too long, not scored", "too long, counted as wrong")


def details(result: Result) -> Iterator[str]:
    """What else a reader of the figure should know."""
    if result["task"] == "suite":
        yield "the mean of its tasks' (accuracy - chance) / (1 - chance)"
    if result["task"] == "decisions":
        yield f"chance-corrected {result['chance_corrected']:.3f}"
    yield from (words.format(result[key]) for key, words in MORE_FIGURES.items() if result.get(key))
    if found := result.get("languages"):
        yield "replies by language: " + ", ".join(f"{language} {count:,}" for language, count in found.items())
    yield from (f"{count:,} {cause}, not scored" for cause, count in result.get("skipped", {}).items())
    yield from (f"{count:,} {cause}" for cause, count in result.get("remarks", {}).items())
    if result.get("leak"):
        yield leak(result["leak"])


def scored_against(verdict: Result) -> str:
    """Say whose answers a student of `distill` was scored against."""
    rows, own_labels = counted(verdict["student"]["n"], "row"), verdict["scored_on"] == "labels"
    whose = "neither model saw" if verdict["teacher"] and own_labels else "the student never saw"
    source = {"labels": "your own labels", "agreement": "a teacher's answers", "written": "rows that a teacher wrote"}
    return f"Scored against {source[verdict['scored_on']]}, on {rows} that {whose}."


def trust_in_words(coverage: Result | None, metric: str, target: float | None) -> str:
    """Say what the threshold of confidence achieves. It is not rounded, since that would move rows across it."""
    unit = "chrf" if metric == "chrf" else "accuracy"
    if not coverage:
        goal = f"reach {in_words(unit, target)}" if target else "are reliable"
        return f"No threshold of confidence picks out answers that clearly {goal}, so none is marked as sure."
    if not coverage["share"]:
        return f"Answers are sure from a confidence of {coverage['threshold']!r}, which no test row reached."
    counted_rows = " Rightly empty answers are not counted." if metric == "f1" else ""
    return (
        f"At a confidence of {coverage['threshold']!r} or more, coverage is {coverage['share']:.1%} "
        f"of {coverage['n']:,} rows, and those answers "
        f"score {in_words(unit, coverage['accuracy'])}, for a target of {in_words(unit, coverage['target'])}."
        + counted_rows
        + (" Fall back to the big model for the others." if coverage["share"] < 1 else "")
    )
