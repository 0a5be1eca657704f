"""Measure how a job gets better: the wrong labels that review.xlsx finds, and rounds of `serve` and `distill --from`.

    python benchmarks/versions.py review --train LABELS.jsonl.gz [--minutes 2]
    python benchmarks/versions.py rounds --train TRAIN.jsonl.gz --test TEST.jsonl [--minutes 2]

`review` takes rows of `text` and `label`, as banking77's are, and replaces a tenth of the labels at random. The target
is that 80 of the sheet's first 100 rows are among those.

`rounds` takes the rows of drop_in.py. Half of them are the first log, and the others are three rounds' requests.
Every version then answers the test rows, which are never logged. The target is that coverage rises in each round, at
the same accuracy.
"""

import argparse
import gzip
import json
import random
import tempfile
from itertools import accumulate
from pathlib import Path

import drop_in
import harness
import openpyxl

from alambique import api

NOISE, FIRST_ROWS, ROUNDS, RIGHT = 0.1, 100, 3, 0.96


def review(arguments: argparse.Namespace, work: Path) -> None:
    rows, rng = list(map(json.loads, gzip.decompress(arguments.train.read_bytes()).splitlines())), random.Random(0)
    labels, replaced = sorted({row["label"] for row in rows}), set()
    for row in rng.sample(rows, int(NOISE * len(rows))):
        row["label"] = rng.choice([label for label in labels if label != row["label"]])
        replaced.add(row["text"].strip())
    (work / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    harness.alambique("distill", "--data", work / "rows.jsonl", "--out", work / "job", "--minutes", arguments.minutes)
    _, *sheet = openpyxl.load_workbook(work / "job" / "review.xlsx").active.iter_rows(values_only=True)
    for count in (FIRST_ROWS, len(sheet)):
        print(f"of the first {count} rows, {sum(row[0].strip() in replaced for row in sheet[:count])} were replaced")


def rounds(arguments: argparse.Namespace, work: Path) -> None:
    train, test = drop_in.read_calls(arguments.train), drop_in.read_calls(arguments.test)
    tools, texts = drop_in.tools_for(list(train.values())), [text for text in train if text not in test]
    random.Random(0).shuffle(texts)
    parts = [texts[::2], *(texts[1::2][start::ROUNDS] for start in range(ROUNDS))]
    weeks = [{text: train[text] for text in part} for part in parts]
    for number, week in enumerate(weeks):
        log, job, earlier = work / f"log-{number}.jsonl", work / f"v{number}", work / f"v{number - 1}"
        if number:
            with drop_in.serving(earlier / "release", week, "--log", str(log)) as port:
                print(f"round {number}: ", end="")
                drop_in.score(port, week, tools)
        else:
            drop_in.write_log(log, week, tools)
        flags = "--data", log, "--out", job, "--minutes", arguments.minutes, *(("--from", earlier) if number else ())
        result = harness.alambique("distill", *flags, "--accuracy", arguments.accuracy).result
        with drop_in.serving(job / "release", test) as port:
            print(f"version {number + 1}, trained on {result['rows']['train']:,} rows, on the test: ", end="")
            drop_in.score(port, test, tools)
        print(f"version {number + 1} could answer {best_coverage(job / 'release', test):.1%} at {RIGHT:.0%} right")


def best_coverage(release: Path, test: dict[str, drop_in.Call]) -> float:
    """Return the coverage at one accuracy for all versions, which no threshold from a few dev rows hits exactly."""
    found = zip(api.load(release).predict(list(test)), test.values(), strict=True)
    errors = accumulate(each.value != call for each, call in sorted(found, key=lambda pair: -pair[0].confidence))
    return sum(count <= round((1 - RIGHT) * len(test)) for count in errors) / len(test)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("measure", choices=["review", "rounds"])
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--test", type=Path)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--accuracy", type=float, default=0.95)
    arguments = parser.parse_args()
    if arguments.measure == "rounds" and not arguments.test:
        parser.error("rounds needs --test.")
    with tempfile.TemporaryDirectory() as folder:
        harness.prepare(arguments, Path(folder))
        {"review": review, "rounds": rounds}[arguments.measure](arguments, Path(folder))


if __name__ == "__main__":
    main()
