"""Measure how the time and memory of `distill` grow with its rows, and its longest silence.

The rows are drawn from DATA, a JSON lines file of `prompt` and `completion`, each with four random words added.
"""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from harness import parser


def main() -> None:
    options = parser(__doc__)
    options.add_argument("data", type=Path)
    options.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    options.add_argument("--minutes", default="2")
    arguments = options.parse_args()
    with (gzip.open if arguments.data.suffix == ".gz" else open)(arguments.data, "rt", encoding="utf-8") as file:
        source, draw = list(map(json.loads, file)), random.Random(0)
    words = [word for row in source for word in row["prompt"].split()]
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            with (rows := Path(folder, "rows.jsonl")).open("w", encoding="utf-8") as file:
                for row in draw.choices(source, k=count):
                    print(json.dumps(row | {"prompt": " ".join([row["prompt"], *draw.choices(words, k=4)])}), file=file)
            command = (
                "-m",
                "alambique",
                "distill",
                "--data",
                rows,
                "--minutes",
                arguments.minutes,
                "--out",
                f"{folder}/job",
            )
            times = [time.monotonic()]
            with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
                for line in job.stdout or ():
                    times.append(time.monotonic())
                    print(f"{times[-1] - times[0]:6.1f} {line.decode()[:100].rstrip()}", file=sys.stderr)
                _, status, usage = os.wait4(job.pid, 0)
        silence = max(after - before for before, after in pairwise(times))
        figures = f"{times[-1] - times[0]:.0f} s, {usage.ru_maxrss / 1e6:.1f} GB, silent for {silence:.0f} s at most"
        print(f"{count:,} rows: {'failed' if status else figures}", flush=True)


if __name__ == "__main__":
    main()
