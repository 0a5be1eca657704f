"""Run the demo: the whole path in a few minutes, without a network, by the ordinary commands."""

import json
import logging
import shlex
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from alambique.cli.demo_task import orders
from alambique.cli.demo_text import python_manual
from alambique.config.locations import HUB_DATA
from alambique.data.files.finding import find_files
from alambique.data.rows.corpus import Corpus
from alambique.data.rows.documents import Document, without_recipe
from alambique.data.rows.readers import Reading
from alambique.data.rows.split import split_off
from alambique.errors import InputError
from alambique.files import check_new_folder, locked, read_json, write_json, write_text
from alambique.formatting import json_lines

VALID_TOKENS = 12_000
# These are shares of the minutes. The rest goes to the tokenizer, the adapter, the releases and the report.
SHARES = {"teacher": 0.25, "student": 0.15, "task": 0.25}
TASK_ROWS, TASK_TEST_ROWS, TASK_SHOWN = 1000, 100, 3
FEWEST_MINUTES = 0.2  # for one training: with less, start-up leaves it no steps
SHORTEST_REPEAT = 40  # characters; shorter paragraphs are headings and stock phrases
SMALL_TEACHER = ("model.hidden=192", "model.heads=6", "model.head_dim=32", "model.ffn=576", "model.layers=4")
TAKE_A_DEVICE = ("train", "eval", "generate", "report", "distill")
SAMPLE_CORPUS = Path(__file__).parents[1] / "scaffold" / "template" / "corpus"

Command = Callable[[list[str]], dict[str, Any]]  # runs `alambique ARGUMENTS` and returns its result

log = logging.getLogger(__name__)


def demo(data: str | None, out: Path, minutes: float, device: str, command: Command) -> dict[str, Any]:
    """Run the demo in `out`, or go on from where it stopped, and return what `demo --json` prints."""
    if data:
        find_files(data)
    marker = out / "demo.json"
    place = data if not data or data.startswith(HUB_DATA) else str(Path(data).absolute())
    asked = {"format": 1, "data": place, "minutes": minutes}
    if not marker.exists():
        check_new_folder(out)
    elif read_json(marker) != asked:
        raise InputError(f"{out} holds a demo with other --data or --minutes. Choose another --out.")
    valid = _held_out(data) if data else None  # reads the text, so that a bad file leaves no folder behind
    write_json(marker, asked)
    with locked(out / ".lock", f"{out} is in use by another demo. Choose another --out."):
        text = data or str(out / "python-manual.jsonl")
        if not (data or Path(text).exists()):  # a demo that was begun keeps its text
            _write_rows(Path(text), ({"text": page} for page in without_repeats(python_manual())))
        result = _steps(text, valid or _held_out(text), out, minutes, device, command)
    # The manual is too short for a longer run, which would only learn it by heart.
    longer = ["train", "laptop-teacher", "--data", text, "--out", "runs/teacher"]
    prompting = ["generate", str(out / "student"), "Return the"]
    return result | {"next": f"alambique {shlex.join(longer if data else prompting)}"}


def without_repeats(pages: Iterable[str]) -> Iterator[str]:
    """Yield the pages without the sections that the manual repeats, which would put held-out text into training."""
    seen: set[str] = set()
    for page in pages:
        kept = []
        for paragraph in page.split("\n\n"):
            words = " ".join(paragraph.split())
            if len(words) < SHORTEST_REPEAT or words not in seen:
                kept.append(paragraph)
            seen.add(words)
        if (text := "\n\n".join(kept)).strip():
            yield text


def _held_out(data: str) -> list[Document]:
    with without_recipe(takes_columns=False):
        return split_off([Corpus("corpus", find_files(data), Reading())], [], VALID_TOKENS).valid["corpus"]


def _write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_text(path, json_lines(rows))


def _steps(
    data: str, valid: list[Document], out: Path, minutes: float, device: str, command: Command
) -> dict[str, Any]:
    def run(*arguments: object, unless: Path | None = None) -> dict[str, Any]:
        words = [str(argument) for argument in arguments]
        if device != "auto" and words[0] in TAKE_A_DEVICE:
            words += ["--device", device]
        log.info("\n$ alambique %s", shlex.join(words))
        return {} if unless and unless.exists() else command(words)

    def settings(*pairs: str) -> list[str]:
        return [word for pair in pairs for word in ("--set", pair)]

    def budget(role: str) -> tuple[str, float]:
        return "--minutes", round(max(FEWEST_MINUTES, SHARES[role] * minutes), 2)

    tokenizer, teacher, student, adapter = (out / name for name in ("tokenizer", "teacher", "student", "adapter"))
    held_out, released, released_adapter = out / "valid.jsonl", out / "release", out / "adapter-release"
    # `train` splits these same documents off by itself; the copy is for `eval`.
    _write_rows(held_out, (document.to_row() for document in valid))
    text = "--data", data, *settings(f"data.valid_tokens={VALID_TOKENS}", "data.min_chars=0", "train.keep=best")

    run("tokenizer", "--data", data, "--vocab-size", 4096, "--out", tokenizer, unless=tokenizer)
    shape = settings(*SMALL_TEACHER, "train.batch=4")
    run("train", "laptop-teacher", *text, *shape, "--tokenizer", tokenizer, *budget("teacher"), "--out", teacher)
    run("train", "mangaba-nano-1m-distill", *text, "--teacher", teacher, *budget("student"), "--out", student)
    scores = {
        model.name: run("eval", model, "--text", held_out, "--save")["results"][0] for model in (teacher, student)
    }
    run("release", student, "--version", "0.1.0", "--out", released, unless=released)
    run("verify", released)

    tuning = "--data", SAMPLE_CORPUS, "--steps", 100, *settings("optimizer.adamw_lr=0.002")
    tuned = run("train", "smollm2-135m-lora", "--base", teacher, *tuning, "--out", adapter)
    force = [] if tuned["beat_base"] else ["--force"]
    run("release", adapter, "--version", "0.1.0", *force, "--out", released_adapter, unless=released_adapter)

    prompt = " ".join(valid[0].parts[0].split()[:4])[:60].lstrip("-")
    sample = run("generate", student, prompt, "--max-tokens", 60, "--seed", 0)
    # Without the adapter, which is validated on other text, so that the curves can be compared.
    report = run("report", teacher, student, "--out", out / "report.html")
    models = [
        {"model": name, "parameters": read_json(out / name / "summary.json")["parameters"], "bpb": score["bpb"]}
        for name, score in scores.items()
    ]
    return {
        "models": models,
        "adapter": {"base_valid_bpb": tuned["base_valid_bpb"], "valid_bpb": tuned["valid_bpb"]},
        "sample": prompt + sample["text"],
        "gguf": str(next(released.glob("*.gguf"))),
        "report": report["out"],
        "task": _task(out, run, budget("task")),
    }


def _task(out: Path, run: Callable[..., dict[str, Any]], budget: tuple[str, float]) -> dict[str, Any]:
    """Distil a student that reads a shop's orders, and return its answers to messages that it has never seen."""
    rows, unseen = out / "orders.jsonl", out / "new-orders.jsonl"
    _write_rows(rows, orders(TASK_ROWS))
    _write_rows(unseen, orders(TASK_TEST_ROWS, unseen=True))
    made = run(
        "distill", "--data", rows, "--valid", unseen, *budget, "--set", "fields.encoder=false", "--out", out / "orders"
    )
    lines = Path(made["predictions"]).read_text("utf-8").splitlines()
    facts = {key: made["student"][key] for key in ("score", "n", "parameters", "file")}
    return facts | {"answers": [json.loads(line) for line in lines[:TASK_SHOWN]]}
