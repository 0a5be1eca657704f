"""Measure what unlabelled rows add to a few labelled ones, when there is no teacher.

`distill` gets some rows of each label, and the other rows without theirs. A second job gets the labelled rows alone,
and the same minutes.
"""

import csv
from collections import Counter
from pathlib import Path

from task_models import distilled, marks, parser, show_difference, shuffled, write_rows


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--data", type=Path, required=True, help="CSV of text and label")
    options.add_argument("--test", type=Path, required=True)
    options.add_argument("--per-label", type=int, default=10)
    options.add_argument("--minutes", type=float, default=10)
    arguments = options.parse_args()
    work, test = arguments.work, arguments.test
    with arguments.data.open(encoding="utf-8", newline="") as file:
        rows, seen = shuffled(list(csv.DictReader(file))), Counter[str]()
    for row in rows:
        seen[row["label"]] += 1
        if seen[row["label"]] > arguments.per_label:
            del row["label"]
    few = write_rows(work / "labelled.jsonl", [row for row in rows if "label" in row])

    student = distilled(write_rows(work / "mixed.jsonl", rows), work / "distilled", arguments.minutes)
    of_student = marks("distilled", student["run"], test, work, "--decisions")
    of_alone = marks("alone", distilled(few, work / "alone", arguments.minutes)["run"], test, work, "--decisions")
    show_difference("With unlabelled rows against without", of_student, of_alone)


if __name__ == "__main__":
    main()
