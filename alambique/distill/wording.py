"""Put the result of `distill` into lines for a terminal."""

from collections.abc import Iterator
from typing import Any

from alambique.evals.wording import scored_against, trust_in_words
from alambique.formatting import duration, human_size, table
from alambique.task.metrics import Score, in_words

Result = dict[str, Any]
WEAKEST = 5
HEADINGS = {"labels": "score", "agreement": "agreement with the teacher", "written": "agreement on written rows"}


def outcome_lines(result: Result) -> Iterator[str]:
    student, teacher, metric = result["student"], result["teacher"], result["student"]["metric"]
    if len(result["candidates"]) > 1:
        rows = [_candidate_cells(each, metric) for each in result["candidates"]]
        yield from table([("candidate", "on dev", "parameters", "time", ""), *rows])
        yield ""
    models = [*([("teacher", teacher)] if teacher else []), ("student", student)]
    baselines = [(each["name"], in_words(metric, each["score"]), "", "") for each in result["baselines"]]
    heading = "", f"{HEADINGS[result['scored_on']]} (95% interval)", "parameters", "answers a second"
    yield from table([heading, *(_cells(*each) for each in models), *baselines])
    exact = f" {student['exact']:.1%} of the answers are wholly right." if metric == "f1" else ""
    yield f"\n{scored_against(result)}{exact}"
    if previous := result.get("against_previous"):
        points = f"{100 * previous['difference']:+.1f} points"
        yield f"Against the earlier version, on the same rows: {points}, {previous['verdict']}."
    if weakest := sorted((each for each in result["fields"] if each["n"]), key=lambda each: each["recall"])[:WEAKEST]:
        listed = ", ".join(f"{each['name'][:40]!r} {each['recall']:.0%} of {each['n']:,}" for each in weakest)
        yield f"Lowest recall: {listed}."
    yield trust_in_words(result["confidence"], metric, result.get("accuracy"))
    if not result["good_enough"]:
        yield f"\nThe student is not good enough yet{': ' + result['reason'] if result['reason'] else ''}."
    yield from (f"- {line}" for line in result["advice"])
    if result.get("report"):
        yield f"\nThe scores and the worst errors are in {result['report']}."
    if result.get("review"):
        yield f"The answers most likely wrong are in {result['review']}. Fix them there, then give distill --from."
    yield f"The release is in {result['release']} ({human_size(student['bytes'])}). Its README.md shows its use."


def _candidate_cells(entry: Result, metric: str) -> tuple[str, ...]:
    if entry["score"] is None:
        return entry["name"], "left out", "", "", ""
    cells = in_words(metric, entry["score"]), f"{entry['parameters']:,}", duration(entry["seconds"])
    return entry["name"], *cells, "chosen" if entry["chosen"] else ""


def _cells(role: str, facts: Result) -> tuple[str, ...]:
    speed, size = facts["answers_per_second"], facts["parameters"]
    score = "" if facts["score"] is None else str(Score.of(facts))
    return role, score, f"{size:,}" if size else "unknown", f"{speed:,.1f}" if speed else ""
