"""Keep what a model answered to each item, so that its errors can be counted by kind and read one by one."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alambique.data.files.writing import check_rows_file, write_rows
from alambique.task.matching import first_json

OWN_COLUMNS = ("input", "expected", "got", "correct")
SHOWN = 10  # This many confusions and wrong rows go into a result.
SHOWN_CHARS = 300
MAX_FIELDS = 100
MAX_DEPTH = 8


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
        wanted, got = _fields(each.expected), _fields(each.got)
        for name in wanted | got:
            rows[name] += 1
            right[name] += wanted.get(name) == got.get(name)
            missed, added = (
                Counter(a.get(name, [])) - Counter(b.get(name, [])) for a, b in ((wanted, got), (got, wanted))
            )
            if missed or added:
                confusions[f"{name}: {', '.join(missed) or 'nothing'}", f"{name}: {', '.join(added) or 'nothing'}"] += 1
    return {name: right[name] / count for name, count in rows.most_common(MAX_FIELDS)}, confusions


def _fields(answer: str) -> dict[str, list[str]]:
    found: defaultdict[str, list[str]] = defaultdict(list)
    if isinstance(value := first_json(answer), dict | list):
        for name, leaf in _flatten(value, "", MAX_DEPTH):
            found[name].append(
                json.dumps(int(leaf) if isinstance(leaf, float) and leaf.is_integer() else leaf, ensure_ascii=False)
            )
    return dict(found)


def _flatten(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth and isinstance(value, dict):
        for key, inner in value.items():
            yield from _flatten(inner, f"{name}.{key}" if name else key, depth - 1)
    elif depth and isinstance(value, list):
        for inner in value:
            yield from _flatten(inner, f"{name}[]", depth - 1)
    else:
        yield name, value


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
