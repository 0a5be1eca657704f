"""Run `distill` on rows without their answers, with a stand-in teacher that knows them and is wrong on 8%.

    python benchmarks/choosing_rows.py TRAIN TEST [--chosen 1500] [--random 3000] [--minutes 2]

A chosen job gets all rows and --max-requests. A random job gets a sample of that many rows, or all of them for 0. Each
release is scored on TEST's true answers, which no job sees. If the answers are labels, the jobs get --labels.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from alambique import api
from alambique.runtime.student import load
from alambique.task.description import describe_task
from alambique.task.example import read_examples
from alambique.task.metrics import answer_text

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.stand_in_teacher import reply, stand_in_teacher

WRONG_SHARE = 0.08


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--chosen", type=int, nargs="*", default=[1500])
    parser.add_argument("--random", type=int, nargs="*", default=[3000])
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--base", help="the encoder to start from")
    parser.add_argument("--out", type=Path, help="keep the jobs in this folder")
    options = parser.parse_args()
    rows, test, rng = read_examples(options.train), read_examples(options.test), random.Random(0)
    task, answers = describe_task(rows), sorted({row.answer or "" for row in rows})
    rng.shuffle(rows)
    # A wrong answer is the right one to some other input.
    said = {
        row.prompt.text: next(each for each in rng.sample(answers, 2) if each != row.answer)
        if rng.random() < WRONG_SHARE
        else row.answer
        for row in rows
    }
    is_object = task.kind == "json" and isinstance(json.loads(answers[0]), dict)
    shape = {"labels": answers} if task.kind == "label" else {"schema": {"type": "object" if is_object else "array"}}
    taught = task.grade([said[row.prompt.text] for row in rows], rows)
    print(f"teacher: {taught.score()} on the training file, {taught.right.mean():.1%} wholly right", flush=True)
    jobs = [*(("chosen", count) for count in options.chosen), *(("random", count) for count in options.random)]
    for way, count in jobs:
        texts = list(said)[: count or None] if way == "random" else list(said)
        with stand_in_teacher() as server, tempfile.TemporaryDirectory() as scratch:
            server.behave = lambda text, *_: reply(said[text])
            result = api.distill(
                data=[{"text": text} for text in texts], teacher=server.url, **shape, minutes=options.minutes,
                max_requests=count if way == "chosen" else None, format="onnx", base=options.base,
                out=(options.out or Path(scratch)) / f"{way}-{count}",
            )  # fmt: skip
            found = load(result["release"]).predict([row.prompt.text for row in test])
        grades = task.grade([answer_text(each.value) for each in found], test)
        print(f"{way}: {len(server.requests):,} requests, {grades.score()}, {grades.right.mean():.1%} wholly right")


if __name__ == "__main__":
    main()
