"""Time the commands that have no budget of their own, on a small and a large input, from a shell and from Python.

--text is prose, and --pairs holds rows of prompt and completion, both in JSON lines. A command is timed from process
start to exit. A Python call is timed in this process, which has already imported torch and transformers.
"""

import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import harness
import httpx2
from task_models import read_rows, write_rows

from alambique import api
from alambique.config.loading import read_table
from alambique.recipes.builtin import builtin_file

BASE = read_table(builtin_file("smollm2-135m-task"))["model"]["base"]
PROMPT = "The history of the city begins"


@dataclass(frozen=True)
class Case:
    name: str
    words: tuple[object, ...]
    flags: dict[str, Any]
    call: Callable[..., object] | None = None  # It takes the flags as keywords.
    writes: str | None = None  # Its --out has this suffix.
    shell: Callable[[], object] | None = None  # It runs a command that has no --json.


def chat(turns: int) -> None:
    command = sys.executable, "-m", "alambique", "chat", BASE, "--max-tokens", "40", "--temperature", "0"
    subprocess.run(command, input=f"{PROMPT}\n" * turns, text=True, capture_output=True, check=True)


def serve(tokens: int) -> None:
    """Start a server, and have it write as `generate` does."""
    asked = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    with harness.serving(BASE) as (port, _):
        started = time.monotonic()
        httpx2.post(f"http://127.0.0.1:{port}/v1/completions", json=asked, timeout=600).raise_for_status()
        print(f"| {tokens} tokens over HTTP, from llama.cpp | {time.monotonic() - started:.1f} | |")


def cases(work: Path, prose: list[dict[str, Any]], pairs: list[dict[str, Any]], large: bool) -> Iterator[Case]:
    def rows(name: str, found: list[dict[str, Any]], few: int, many: int) -> tuple[Path, str]:
        taken = found[: many if large else few]
        return write_rows(work / f"{name}.jsonl", taken), f"{len(taken):,} rows"

    text, size = rows("text", prose, 50, len(prose))
    yield Case(f"tokenizer, {size}", ("tokenizer",), {"data": text}, writes="")
    training = partial(api.train, "laptop-student")
    yield Case(f"train, {size}, one step", ("train", "laptop-student"), {"data": text, "steps": 1}, training, "")
    run, (text, size) = work / "train", rows("held-out", prose[::-1], 5, 300)
    yield Case(f"eval --text, {size}", ("eval", run), {"text": text}, partial(api.evaluate, run))
    name, model = ("135M", BASE) if large else ("1M", run)
    yield Case(f"release, {name}", ("release", model), {"version": "0.1.0"}, partial(api.release, model), "")
    yield Case(f"verify, {name}", ("verify", work / "release"), {})
    sampling = {"max_tokens": 200 if large else 40, "temperature": 0, "repetition_penalty": 1.3}
    writing = partial(api.load(BASE).generate, [PROMPT])
    yield Case(f"generate, 135M, {sampling['max_tokens']} tokens", ("generate", BASE, PROMPT), sampling, writing)
    api.release(BASE, version="0.1.0", format="gguf", quant="q8_0", out=work / "gguf")
    (gguf,) = (work / "gguf").glob("*.gguf")
    yield Case(
        "the same, from a Q8_0 file", ("generate", gguf, PROMPT), sampling, partial(api.load(gguf).generate, [PROMPT])
    )
    yield Case(f"chat, 135M, turns: {(turns := 5 if large else 1)}", ("chat",), {}, shell=partial(chat, turns))
    yield Case("serve, 135M, with that request", ("serve",), {}, shell=partial(serve, sampling["max_tokens"]))
    asked, size = rows("asked", pairs, 3, 30)
    yield Case(f"eval --answers, 135M, {size}", ("eval", BASE), {"answers": asked}, partial(api.evaluate, BASE))
    inputs, size = rows("inputs", [{"prompt": row["prompt"]} for row in pairs], 3, 30)
    flags = {"data": inputs, "examples": write_rows(work / "examples.jsonl", pairs[-3:])}
    yield Case(f"label, 135M, {size}", ("label", BASE), flags, partial(api.label, BASE), ".jsonl")
    api.train("field-linear", data=pairs[:500], out=(student := work / "student"))
    inputs, size = rows("new", pairs, 10, len(pairs))
    yield Case(f"predict, {size}", ("predict", student), {"data": inputs}, partial(api.predict, student), ".csv")
    kinds = [{"text": row[key], "label": key} for row in pairs[:200] for key in ("prompt", "completion")]
    api.train("dinah-mini", data=kinds, steps=1, out=(decider := work / "decider"))
    states, many = rows("states", [{"text": row["prompt"]} for row in pairs], 10, 2000)
    deciding = partial(api.load(decider).decide, [row["text"] for row in read_rows(states)])
    yield Case(f"decide, 23M, {many}", ("decide", decider), {"data": states}, lambda data: deciding())
    rates = ",".join(str(0.004 * n) for n in range(1, 9 if large else 3))
    flags = {"data": work / "text.jsonl", "steps": 1, "over": f"optimizer.muon_lr={rates}"}
    yield Case(f"sweep, {rates.count(',') + 1} runs of one step", ("sweep", "laptop-student"), flags, writes="")
    if large:
        yield Case("report", ("report", run), {}, writes=".html")
        flags = {"data": work / "held-out.jsonl", "size": 100_000_000}
        yield Case("shrink, 135M to 100M", ("shrink", BASE), flags, writes="")
        yield Case(f"vocab, 135M, {size}", ("vocab", BASE), {"data": inputs}, writes="")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--pairs", type=Path, required=True)
    given = parser.parse_args()
    logging.getLogger("alambique").addHandler(logging.NullHandler())
    with tempfile.TemporaryDirectory() as scratch:
        harness.prepare(given, Path(scratch))
        api.load(BASE).generate([PROMPT], max_tokens=1)
        print("| command | seconds | from Python |")
        for large in (False, True):
            work = Path(scratch, f"large-{large}")
            for case in cases(work, read_rows(given.text), read_rows(given.pairs), large):
                out = work / f"{case.words[0]}{case.writes}"
                flags = case.flags | ({} if case.writes is None else {"out": out})
                words = [word for key, value in flags.items() for word in (f"--{key.replace('_', '-')}", value)]
                started = time.monotonic()
                (case.shell or partial(harness.alambique, *case.words, *words))()
                seconds, started = time.monotonic() - started, time.monotonic()
                if case.call:
                    case.call(**flags | ({"out": out.with_stem(f"{out.stem}-again")} if "out" in flags else {}))
                called = f"{time.monotonic() - started:.1f}" if case.call else ""
                print(f"| {case.name} | {seconds:.1f} | {called} |", flush=True)


if __name__ == "__main__":
    main()
