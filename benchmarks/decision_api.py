"""Compare the decisions a second that `serve` gives to concurrent clients with those that `decide` makes from a file.

    python benchmarks/decision_api.py MODEL --data CSV [--requests 10000] [--clients 32]

CSV has a column `text`. Each request asks for one decision among the model's own options. Starting up is left out of
both sides. The clients run in this process, on the same cores as the server.
"""

import asyncio
import csv
import json
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import harness
import psutil

from alambique.decide.model import stored_head
from alambique.models.resolve import resolve

WARM_UP = 64
# This runs the command twice in one process, so that the short run's time stands for loading alone.
DECIDE = """
import contextlib, io, json, sys, time
from alambique.cli.main import run
from alambique.cli.process import keep_freed_memory

keep_freed_memory()
model, short, long = sys.argv[1:]
spent = []
for file in (short, short, long):
    wall, cpu = time.perf_counter(), time.process_time()
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert run(["decide", model, "--data", file, "--json"]) == 0
    spent.append((time.perf_counter() - wall, time.process_time() - cpu))
choices = [each["choice"] for each in json.loads(out.getvalue())["decisions"]]
print(json.dumps({"wall": spent[2][0] - spent[1][0], "cpu": spent[2][1] - spent[1][1], "choices": choices}))
"""


def from_file(model: str, texts: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch, "short.jsonl"), Path(scratch, "long.jsonl")
        for file, rows in zip(files, (texts[:WARM_UP], texts), strict=True):
            file.write_text("".join(json.dumps({"text": text}) + "\n" for text in rows), encoding="utf-8")
        return harness.python("-c", DECIDE, model, *files).result


def from_server(model: str, texts: list[str], clients: int) -> dict:
    question = {"type": "choice", "criteria": dict.fromkeys(stored_head(resolve(model)).options)}
    bodies = [json.dumps({"model": "any", "state": text, "questions": {"q": question}}).encode() for text in texts]
    with harness.serving(model) as (port, pid):
        server = psutil.Process(pid)
        asyncio.run(harness.post_all(port, "/v1/systemone", bodies[:WARM_UP], clients))
        wall, cpu = time.perf_counter(), sum(server.cpu_times()[:2]) + time.process_time()
        replies = asyncio.run(harness.post_all(port, "/v1/systemone", bodies[WARM_UP:], clients))
        wall, cpu = time.perf_counter() - wall, sum(server.cpu_times()[:2]) + time.process_time() - cpu
    choices = {WARM_UP + number: json.loads(reply)["answers"]["q"]["choice"] for number, (reply, _) in replies.items()}
    return {"wall": wall, "cpu": cpu, "choices": choices}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=32)
    arguments = parser.parse_args()
    with arguments.data.open(encoding="utf-8-sig", newline="") as file:
        texts = list(islice(cycle(row["text"] for row in csv.DictReader(file)), WARM_UP + arguments.requests))
    with tempfile.TemporaryDirectory() as work:
        harness.prepare(arguments, Path(work))
        decided, served = from_file(arguments.model, texts), from_server(arguments.model, texts, arguments.clients)
    for clock, unit in (("wall", "second"), ("cpu", "CPU-second, clients included")):
        theirs, ours = (arguments.requests / each[clock] for each in (decided, served))
        print(f"decisions a {unit}: decide {theirs:.0f}, serve {ours:.0f} ({ours / theirs:.0%})")
    same = sum(decided["choices"][number] == choice for number, choice in served["choices"].items())
    print(f"of {arguments.requests:,} requests, {arguments.requests - len(served['choices'])} failed")
    print(f"{same:,} choices were those of decide")


if __name__ == "__main__":
    main()
