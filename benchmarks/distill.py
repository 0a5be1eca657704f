"""Score `distill --format gguf` at several budgets, from the GGUF that it releases.

The last student is then timed against SmolLM2-135M, both in Q8_0, one request at a time. SmolLM2 keeps its own
vocabulary, and writes as many tokens as the right answer has, which is the work of a tuned teacher that is right.
With --quants, that student is also scored at other types.
"""

import json
import os
import time
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from harness import alambique
from task_models import SMOLLM2, Row, distilled, marks, parser, read_rows, shuffled

from alambique.backends.llama_server import llama_server
from alambique.models.resolve import resolve

TIMED_ROWS = 60


def answers_per_second(gguf: Path, rows: list[Row], lengths: list[int] | None = None) -> float:
    """Return how fast llama-server answers the rows. With `lengths`, it writes exactly those numbers of tokens."""
    with llama_server(gguf, 1, 256) as url:

        def ask(index: int) -> None:
            request = {"prompt": rows[index]["prompt"], "samplers": ["top_k"], "top_k": 1, "cache_prompt": False}
            request |= {"n_predict": lengths[index], "ignore_eos": True} if lengths else {"n_predict": 200}
            connection = HTTPConnection(urlsplit(url).netloc)
            connection.request("POST", "/completion", json.dumps(request))
            assert json.load(connection.getresponse())["tokens_predicted"]
            connection.close()

        ask(0)
        started = time.perf_counter()
        for index in range(len(rows)):
            ask(index)
        return len(rows) / (time.perf_counter() - started)


def compare_speed(student: Path, rows: list[Row], work: Path) -> None:
    if not (release := work / "smollm2").exists():
        alambique("release", SMOLLM2, "--version", "0.1.0", "--format", "gguf", "--out", release)
    tokenizer = resolve(SMOLLM2).vocabulary.backend
    lengths = [len(tokenizer.encode(row["completion"]).ids) + 1 for row in rows]
    theirs, ours = answers_per_second(next(release.glob("*.gguf")), rows, lengths), answers_per_second(student, rows)
    print(f"Answers a second: {ours:.1f} against SmolLM2's {theirs:.2f}, which is {ours / theirs:.0f} times as many.")


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--data", type=Path, required=True, help="JSONL of prompt and completion")
    options.add_argument("--test", type=Path, required=True)
    options.add_argument("--minutes", type=float, nargs="+", default=[3, 10, 30])
    options.add_argument("--quants", nargs="*", default=[])
    options.add_argument("--no-speed", action="store_true")
    arguments = options.parse_args()
    work, test = arguments.work, arguments.test
    print(len(os.sched_getaffinity(0)), "cores")
    for minutes in arguments.minutes:
        result = distilled(arguments.data, work / f"{minutes:g}-minutes", minutes, "--format", "gguf")
        marks(f"{minutes:g}-minutes", result["student"]["file"], test, work)
    if arguments.quants and not (work / "quants").exists():
        flags = [word for quant in arguments.quants for word in ("--quant", quant)]
        alambique("release", result["run"], "--version", "0.1.0", *flags, "--out", work / "quants")
    for file in sorted(work.glob("quants/*.gguf")):
        marks(f"{file.stem}, {file.stat().st_size:,} bytes", file, test, work)
    if not arguments.no_speed:
        compare_speed(Path(result["student"]["file"]), shuffled(read_rows(test))[:TIMED_ROWS], work)


if __name__ == "__main__":
    main()
