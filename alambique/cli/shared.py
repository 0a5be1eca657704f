"""What the commands have in common: their flags, and how a result is printed."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from alambique.errors import PAUSED_EXIT_CODE
from alambique.runs.launch import is_main

Result = dict[str, Any]


@dataclass
class Invocation:
    """Each command's typer context holds one."""

    result: dict[str, Any] = field(default_factory=dict)
    nested: bool = False  # run by the demo, whose own result is the one for stdout


def positive(value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and value > 0):
        raise typer.BadParameter(f"{value} is not a number above zero.")
    return value


def finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a number.")
    return value


Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, release or model folder, or OWNER/NAME[@revision].")
]
ModelOrGguf = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, release or model folder, a .gguf file, or OWNER/NAME[@revision].")
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column", metavar="ROLE=NAME", help="The column that fills a role, such as text=Mensagem. Repeatable."
    ),
]
DeviceName = Literal["auto", "cpu", "cuda", "mps"]
Device = Annotated[DeviceName, typer.Option(case_sensitive=False, help="Where the model runs.")]
ApiModel = Annotated[str | None, typer.Option(metavar="NAME", help="The model to ask for, if an API offers several.")]
Out = Annotated[Path, typer.Option(help="The folder to write.")]


def show(context: typer.Context, result: dict[str, Any], as_json: bool, lines: Iterable[str]) -> None:
    invocation = context.ensure_object(Invocation)
    invocation.result = result
    if is_main():
        typer.echo(json.dumps(result) if as_json else "\n".join(lines), err=invocation.nested)


def resumable(
    context: typer.Context, as_json: bool, work: Callable[[], Result], lines: Callable[[Result], Any]
) -> None:
    """Do the work and print its result, or exit as paused if a signal stops it."""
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


def named_columns(pairs: list[str] | None) -> dict[str, str]:
    from alambique.config.overrides import parse_columns

    return parse_columns(pairs or ())


def one_line(text: str, most: int = 60) -> str:
    """Return text from a user or a model as one short line that cannot move the terminal's cursor."""
    line = " ".join("".join(letter if letter.isprintable() else " " for letter in text[: 4 * most]).split())
    return line if len(line) <= most else line[: most - 1] + "…"
