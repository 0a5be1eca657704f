"""Define the commands `label`, `shrink` and `distill`."""

import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option

from alambique import api
from alambique.cli.shared import ApiModel, Columns, Device, Json, Model, Out, named_columns, positive, show
from alambique.errors import PAUSED_EXIT_CODE
from alambique.formatting import counted, duration

commands = typer.Typer()

TEACHERS = "A model, a .gguf file, or the URL of an OpenAI-compatible API, whose key is ALAMBIQUE_API_KEY."
Rows = Annotated[list[str], Option(metavar="PATH", help="The task's rows, with or without answers. Repeatable.")]
Examples = Annotated[
    list[str] | None, Option(metavar="PATH", help="Rows with answers, to show the teacher and to check it. Repeatable.")
]
System = Annotated[str | None, Option(metavar="TEXT", help="What to tell the teacher about the task.")]
Size = Annotated[float | None, Option(metavar="N", help="At most N parameters, such as 5e6, embeddings included.")]
Result = dict[str, Any]


def _size(help: str) -> Any:
    return Option(min=1, metavar="N", help=help)


def _resumable(context: Context, as_json: bool, work: Callable[[], Result], lines: Callable[[Result], Any]) -> None:
    from alambique.runs.signals import on_stop_signals

    def stop(*_: object) -> None:
        raise KeyboardInterrupt

    try:
        with on_stop_signals(stop):
            result = work()
    except KeyboardInterrupt:
        show(context, {"status": "paused"}, as_json, ["Paused, and nothing is lost. The same command goes on."])
        raise typer.Exit(PAUSED_EXIT_CODE) from None
    show(context, {"status": "finished"} | result, as_json, lines(result))


@commands.command()
def distill(
    context: Context,
    data: Rows,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write. The same command resumes it.")],
    teacher: Annotated[str | None, Option(metavar="TEACHER", help=TEACHERS)] = None,
    examples: Examples = None,
    valid: Annotated[
        list[str] | None, Option(metavar="PATH", help="Rows with answers to score on. By default some are held out.")
    ] = None,
    base: Annotated[str | None, Option(metavar="MODEL", help="Start from this model, cut to --size if given.")] = None,
    size: Size = None,
    minutes: Annotated[
        float, Option(metavar="M", callback=positive, help="Time to train, score and release. Labelling is extra.")
    ] = 10,
    system: System = None,
    api_model: ApiModel = None,
    quant: Annotated[str | None, Option(metavar="TYPE", help="The GGUF's type, such as q4_0.  [default: q8_0]")] = None,
    version: Annotated[str, Option(metavar="V", help="The release's version.")] = "0.1.0",
    columns: Columns = None,
    device: Device = "auto",
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a key of the student's recipe. Repeatable.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a small model that does your task: label, train, score beside the teacher, and release."""
    from alambique.config.overrides import parse_setting
    from alambique.distill.verdict import outcome_lines

    def work() -> Result:
        return api.distill(
            data=data, out=out, teacher=teacher, examples=examples, valid=valid, base=base, size=size, minutes=minutes,
            system=system, api_model=api_model, quant=quant, version=version, columns=named_columns(columns),
            device=device, overrides=dict(map(parse_setting, settings or ())),
        )  # fmt: skip

    _resumable(context, as_json, work, lambda result: ["", *outcome_lines(result)])


@commands.command()
def label(
    context: Context,
    teacher: Annotated[str, Argument(metavar="TEACHER", help=TEACHERS)],
    data: Rows,
    out: Annotated[Path, Option(metavar="FILE", help="The .jsonl file to write. The same command resumes it.")],
    examples: Examples = None,
    system: System = None,
    api_model: ApiModel = None,
    limit: Annotated[int | None, _size("Label the first N rows only. Raise it later to go on.")] = None,
    columns: Columns = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Have a teacher answer your rows."""

    def work() -> Result:
        return api.label(
            teacher, data=data, out=out, examples=examples, system=system, api_model=api_model, limit=limit,
            columns=named_columns(columns), device=device,
        )  # fmt: skip

    _resumable(context, as_json, work, _labelled)


def _labelled(result: Result) -> Iterator[str]:
    yield f"Wrote {result['written']:,} of {counted(result['rows'], 'row')} to {result['out']}."
    if result["already_answered"]:
        yield f"{counted(result['already_answered'], 'row')} had an answer already, and kept it."
    if result["set_aside"]:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in result["set_aside"].items())
        yield f"Set aside in {result['set_aside_file']}: {causes}."
    if result["asked"]:
        yield (
            f"The teacher answered {counted(result['asked'], 'row')} in {duration(result['seconds'])} "
            f"({result['rows_per_second']:,.1f} a second), reading {result['prompt_tokens']:,} tokens and writing "
            f"{result['completion_tokens']:,}."
        )


@commands.command()
def shrink(
    context: Context,
    model: Model,
    data: Annotated[list[str], Option(metavar="PATH", help="Text or rows to measure importance on. Repeatable.")],
    out: Out,
    size: Size = None,
    layers: Annotated[int | None, _size("Keep N layers.")] = None,
    hidden: Annotated[int | None, _size("Keep N channels of the hidden size.")] = None,
    ffn: Annotated[int | None, _size("Keep N neurons in each feed-forward layer.")] = None,
    kv_heads: Annotated[int | None, _size("Keep N key-value heads, with their query heads.")] = None,
    columns: Columns = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Cut a Llama, Qwen2 or Qwen3 model in depth and width, keeping what matters on your data."""
    result = api.shrink(
        model, data=data, out=out, size=size, layers=layers, hidden=hidden, ffn=ffn, kv_heads=kv_heads,
        columns=named_columns(columns), device=device,
    )  # fmt: skip
    before, after = result["before"], result["after"]
    sources = [word for path in data for word in ("--data", path)]
    named = [word for pair in columns or () for word in ("--column", pair)]
    healing = ["train", "heal", "--base", str(out), "--teacher", model, *sources, *named, "--out", f"runs/{out.name}"]
    lines = [
        f"Wrote {out}, with {after['parameters']:,} parameters in place of {before['parameters']:,}.",
        f"Held-out text went from {before['bpb']:.3f} to {after['bpb']:.3f} bits per byte.",
        f"Heal it: alambique {shlex.join(healing)}",
    ]
    show(context, result, as_json, lines)
