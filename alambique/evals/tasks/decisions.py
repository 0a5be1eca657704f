"""Score labelled decisions by accuracy, macro-F1, Brier score and calibration error. A refused row counts as wrong."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from alambique.backends.loaded import LoadedModel
from alambique.config.exams import ExamSpec
from alambique.data.files.header import Named
from alambique.decide.fields import Row
from alambique.decide.model import load_decider, score_rows
from alambique.decide.portable import Decision
from alambique.decide.rows import check_answered, joined, labels_of, read_decisions, with_one_spelling, with_options
from alambique.evals.exam import Exam, Scores
from alambique.evals.predictions import Prediction
from alambique.files import fingerprint
from alambique.models.progress import Progress

BINS = 10
REFUSED = "refused as too long, counted as wrong"


def decisions_exam(task: ExamSpec, field: str | None = None, trained: Named | None = None) -> Exam:
    found = read_decisions(task.data, field, task.columns, trained, True, task.blank or "auto", join_labels=False)
    check_answered(found)

    def spelled(known: Sequence[str]) -> list[Row]:
        """Join spellings only once the model is known, since it may tell two of them apart."""
        return found if task.join_labels is False else with_one_spelling(found, task.data, known)

    def score(loaded: LoadedModel) -> Scores:
        decider = load_decider(loaded.model, loaded.device_name)
        known = decider.layout.head.options
        rows = spelled(known)
        rows = with_options(rows[: task.limit], joined(labels_of(rows), known))
        progress, decisions = Progress(len(rows), "decisions"), []
        for row, cosines in zip(rows, score_rows(decider, rows), strict=True):
            decisions.append(decider.conclude(row.options, cosines) if isinstance(cosines, np.ndarray) else None)
            progress.advance(1)
        return scores(rows, decisions)

    alone = spelled(())
    items = [(row.state, row.question, row.options, row.wanted) for row in alone[: task.limit]]
    return Exam([state or question for state, question, *_ in items], fingerprint([labels_of(alone), items]), score)


def scores(rows: Sequence[Row], decisions: Sequence[Decision | None]) -> Scores:
    """Return the scores of the decisions. None is a refusal, which has no probabilities and no confidence."""
    pairs = list(zip(rows, decisions, strict=True))
    right = np.array([bool(made and made.choice in row.right) for row, made in pairs], float)
    made = np.array([decision is not None for decision in decisions])
    figures = {
        "macro_f1": _macro_f1(pairs),
        "brier": float(np.mean([_brier(*pair) for pair in pairs])),
        "calibration_error": calibration_error(np.array([d.confidence for d in decisions if d]), right[made]),
        "refused": int((~made).sum()),
    }
    # Where every option is right, as in a file of tied votes, nothing is left to correct for.
    chance = float(np.mean([len(row.right) / len(row.options) for row in rows]))
    predictions = [
        Prediction(row.state or row.question, row.right[0], *(_said(decision, bool(correct))), row.fields)
        for (row, decision), correct in zip(pairs, right, strict=True)
    ]
    remarks = {REFUSED: int((~made).sum())}
    return Scores(right, None, chance if chance < 1 else 0.0, figures, remarks, predictions)


def _said(decision: Decision | None, correct: bool) -> tuple[str, bool, float | None]:
    return (decision.choice, correct, decision.confidence) if decision else ("", correct, None)


def calibration_error(confidences: np.ndarray, right: np.ndarray) -> float | None:
    """Return the gap between confidence and accuracy, in bins of equal width, weighted by their rows."""
    if not len(confidences):
        return None
    bins = np.minimum(confidences * BINS, BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - right)).sum() / len(right))


def _macro_f1(pairs: Sequence[tuple[Row, Decision | None]]) -> float:
    """Return the mean F1 over every option that was right or was chosen."""
    hits: Counter[str] = Counter()
    mentions: Counter[str] = Counter()
    for row, made in pairs:
        if made and made.choice in row.right:
            hits[made.choice] += 2
            mentions[made.choice] += 2
        else:
            mentions.update([row.right[0], *([made.choice] if made else [])])
    return sum(hits[option] / count for option, count in mentions.items()) / len(mentions)


def _brier(row: Row, made: Decision | None) -> float:
    given = made.probabilities if made else {}
    return sum((given.get(option, 0.0) - row.wanted.get(option, 0.0)) ** 2 for option in row.options)
