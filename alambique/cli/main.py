"""The `alambique` program. Commands import what they need when they run, so --help and most errors need no torch."""

import gc
import os
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from safetensors import SafetensorError
from typer import Context, Option

from alambique import __version__
from alambique.api.messages import showing_messages
from alambique.cli import (
    decide,
    distill,
    evaluate,
    generate,
    label,
    predict,
    release,
    report,
    serve,
    tokenizer,
    train,
    vocab,
)
from alambique.cli.process import collect_rarely, keep_freed_memory, keep_interrupts, prepare_streams
from alambique.cli.shared import Device, Invocation, Json, one_line, positive, show
from alambique.errors import AlambiqueError
from alambique.formatting import table
from alambique.runs.launch import COMMAND_STARTED

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def top(context: Context, version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Train, distil, adapt and release small language models on the hardware you already have."""
    if version or context.invoked_subcommand is None:
        typer.echo(f"alambique {__version__}" if version else context.get_help())
        raise typer.Exit


@app.command()
def demo(
    context: Context,
    data: Annotated[str | None, Option(metavar="PATH", help="Your own text, instead of the Python manual.")] = None,
    out: Annotated[Path, Option(help="The folder to write.")] = Path("alambique-demo"),
    minutes: Annotated[float, Option(metavar="M", callback=positive, help="About how long to take.")] = 4,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Make a teacher, a student, an adapter, a report and a model for one task, without a network."""
    from alambique.cli.demo import demo as run_demo

    def command(arguments: list[str]) -> dict[str, Any]:
        invocation = Invocation(nested=True)
        COMMAND_STARTED.set(None)  # Each of the demo's commands has a clock of its own.
        if code := app(arguments, prog_name="alambique", standalone_mode=False, obj=invocation):
            raise typer.Exit(code)
        return invocation.result

    result = run_demo(data, out, minutes, device, command)
    rows = [(model["model"], f"{model['parameters']:,}", f"{model['bpb']:.3f}") for model in result["models"]]
    adapter, task = result["adapter"], result["task"]
    predicting = "predict", Path(task["file"]).parent, "--data", out / "new-orders.jsonl", "--out", out / "answers.csv"
    lines = [
        "",
        *table([("language model", "parameters", "bits per byte on held-out text"), *rows]),
        f"\nOn a Portuguese sample, the adapter took the teacher from {adapter['base_valid_bpb']:.3f} "
        f"to {adapter['valid_bpb']:.3f} bits per byte.",
        f"Curves, scores and samples are in {result['report']}: open it in a browser.",
        *([] if data else ["For a language model of your own text, give the demo --data PATH."]),
        f"\nA model of {task['parameters']:,} parameters learned to read a shop's orders. It gets {task['score']:.0%} "
        f"of {task['n']} messages exactly right, whose names, products and cities it never saw:",
        *(f"\n  {each['input']}\n  {one_line(each['got'], 200)}" for each in task["answers"]),
        f"\nIt answers a file with:\n  alambique {shlex.join(map(str, predicting))}",
        f"\nTry next:\n  {result['next']}\n  alambique distill --data YOUR-ROWS.csv --out my-task",
    ]
    show(context, result, as_json, lines)


for group in (distill, predict, label, tokenizer, train, vocab, generate, evaluate, report, serve, decide, release):
    app.add_typer(group.commands)


def run(arguments: Sequence[str], started: float | None = None) -> int:
    """Run one command and return its exit code."""
    clock = COMMAND_STARTED.set(started)
    try:
        with showing_messages():
            return app(list(arguments), prog_name="alambique", standalone_mode=False, obj=Invocation()) or 0
    except AlambiqueError as error:
        message, code = str(error), error.exit_code
    except typer.Abort:
        message, code = "interrupted.", 130
    except typer.TyperException as error:
        message, code = error.format_message().rstrip("."), 2
        message += (
            ". Put a glob or a prompt in quotes, or repeat the flag." if "extra arg" in message else ". See --help."
        )
    except (OSError, SafetensorError) as error:
        place = f"{error.filename}: " if isinstance(error, OSError) and error.filename else ""
        cause = getattr(error, "strerror", None) or error
        message, code = f"{place}{cause}. What was saved before is intact. Fix that, then run the command again.", 1
    finally:
        COMMAND_STARTED.reset(clock)
    print(f"error: {message}", file=sys.stderr)
    return code


def main() -> None:
    # --minutes counts from the start of the process, which has done nothing but compute so far.
    started = time.monotonic() - time.process_time()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    prepare_streams()
    keep_interrupts()
    keep_freed_memory()
    collect_rarely()
    code = run(sys.argv[1:], started)
    gc.freeze()  # Otherwise Python searches all of torch's and transformers' objects for garbage as it exits.
    sys.exit(code)
