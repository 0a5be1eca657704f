"""Write a job's report.html: the verdict, the baselines, each field's score, coverage, and the worst errors."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from jinja2 import Environment, StrictUndefined

from alambique.distill.answering import Answered
from alambique.distill.records import Verdict
from alambique.evals.wording import scored_against, trust_in_words
from alambique.files import write_text
from alambique.task.metrics import Score, in_words

SHOWN_ERRORS, SHOWN_FIELDS, SHOWN_CHARS = 30, 200, 600
POINTS = 50


def write_report(path: Path, name: str, verdict: Verdict, test: Answered, curve: Sequence[Sequence[float]]) -> None:
    """`curve` holds the linear student's dev score by its number of training rows."""
    facts, metric = asdict(verdict), verdict.student.metric
    order = np.argsort(-test.confidences, kind="stable")
    # The surest errors come first: they are the ones that a threshold lets through, or else wrong labels.
    wrong = [at for at in order if test.grades.right[at] < (0.5 if metric == "chrf" else 1)]
    texts, confidences = test.texts, test.confidences
    errors = [
        (test.examples[at].prompt.text, test.examples[at].answer, texts[at], confidences[at])
        for at in wrong[:SHOWN_ERRORS]
    ]
    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters |= {"score": lambda value: in_words(metric, value), "cut": lambda text: _cut(text or "")}
    page = jinja.from_string(Path(__file__).with_name("report.html.jinja").read_text("utf-8")).render(
        name=name,
        verdict=verdict,
        student=str(Score.of(facts["student"])),
        teacher=verdict.teacher and verdict.teacher["score"] is not None and str(Score.of(verdict.teacher)),
        scored_against=scored_against(facts),
        trust=trust_in_words(facts["confidence"], metric, verdict.accuracy),
        fields=verdict.fields[:SHOWN_FIELDS],
        coverage=_coverage(test, order),
        curve=[(rows / curve[-1][0], score, f"{rows:,.0f} rows") for rows, score in curve],
        errors=errors,
        error_count=len(wrong),
    )
    write_text(path, page)


def _coverage(test: Answered, order: np.ndarray) -> list[tuple[float, float, str]]:
    """Return the share of the rows above each threshold, and how many of those are right."""
    counted = np.cumsum(test.grades.sizes[order] > 0)
    right = np.cumsum((test.grades.right * (test.grades.sizes > 0))[order])
    ends = np.unique(np.linspace(0, len(order) - 1, POINTS + 1, dtype=int)[1:])
    shares = [((at + 1) / len(order), at) for at in ends if counted[at]]
    return [(share, right[at] / counted[at], f"{share:.0%} of the rows") for share, at in shares]


def _cut(text: str) -> str:
    return text if len(text) <= SHOWN_CHARS else f"{text[:SHOWN_CHARS]}…"
