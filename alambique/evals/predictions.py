"""Keep what a model answered to each item, so that its errors can be counted by kind and read one by one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alambique.data.files.writing import check_rows_file, write_rows
from alambique.task.metrics import values_of

OWN_COLUMNS = ("input", "expected", "got", "correct")
SHOWN = 10  # This many confusions and wrong rows go into a result.
SHOWN_CHARS = 300
MAX_FIELDS = 100


@dataclass(frozen=True)
class Prediction:
    input: str
    expected: str
    got: str
    correct: bool
    confidence: float | None
    fields: Mapping[str, Any]  # These are the source row's.


def describe_errors(predictions: Sequence[Prediction], match: str | None) -> dict[str, Any]:
    """Return the commonest confusions, some wrong rows and, for JSON answers, the accuracy of each field."""
    wrong = [each for each in predictions if not each.correct]
    confusions = Counter((each.expected.strip(), each.got.strip()) for each in wrong)
    found: dict[str, Any] = {}
    if match == "json":
        found["fields"], confusions = _by_field(predictions)
    found["confusions"] = [
        {"expected": expected[:SHOWN_CHARS], "got": got[:SHOWN_CHARS], "count": count}
        for (expected, got), count in confusions.most_common(SHOWN)
        if count > 1
    ]
    found["wrong"] = [{key: getattr(each, key)[:SHOWN_CHARS] for key in OWN_COLUMNS[:3]} for each in wrong[:SHOWN]]
    return found


def _by_field(predictions: Sequence[Prediction]) -> tuple[dict[str, float], Counter[tuple[str, str]]]:
    """Score each field on the rows in which either answer has it. The items of a list count together."""
    right, rows, confusions = Counter[str](), Counter[str](), Counter[tuple[str, str]]()
    for each in predictions:
        wanted, got = values_of("json", each.expected), values_of("json", each.got)
        for name in dict.fromkeys(name for name, _ in wanted + got):
            missed, added = (
                ", ".join(value for field, value in extra if field == name) for extra in (wanted - got, got - wanted)
            )
            rows[name] += 1
            right[name] += not (missed or added)
            if missed or added:
                confusions[f"{name}: {missed or 'nothing'}", f"{name}: {added or 'nothing'}"] += 1
    return {name: right[name] / count for name, count in rows.most_common(MAX_FIELDS)}, confusions


def check_predictions_file(path: Path) -> None:
    """Refuse, before any model runs, a file that cannot be written or that holds something else."""
    check_rows_file(path, "--predictions", OWN_COLUMNS)


def write_predictions(path: Path, predictions: Mapping[str, Sequence[Prediction]]) -> None:
    """Write a row for each prediction, by exam. With several exams, a `data` column says which one."""
    rows = []
    for name, found in predictions.items():
        for each in found:
            row = {key: getattr(each, key) for key in OWN_COLUMNS}
            row |= {} if each.confidence is None else {"confidence": round(each.confidence, 6)}
            row |= {"data": name} if len(predictions) > 1 else {}
            repeats = each.input.strip(), each.expected.strip()
            for key, value in each.fields.items():
                if key not in row or not (isinstance(value, str) and value.strip() in repeats):
                    row[f"source_{key}" if key in row else key] = value
            rows.append(row)
    write_rows(path, rows, OWN_COLUMNS)
