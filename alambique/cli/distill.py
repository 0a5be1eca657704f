"""Define the commands `shrink` and `distill`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Context, Option

from alambique import api
from alambique.cli.label import (
    TEACHERS,
    Concurrency,
    Examples,
    Labels,
    MaxRequests,
    RequestFields,
    SchemaFile,
    System,
    SystemFile,
    ToolsFile,
    request_fields,
)
from alambique.cli.shared import (
    ApiModel,
    Columns,
    Device,
    Json,
    Model,
    Out,
    Result,
    named_columns,
    positive,
    resumable,
    show,
)

commands = typer.Typer()

Size = Annotated[float | None, Option(metavar="N", help="At most N parameters, such as 5e6, embeddings included.")]


def _size(help: str) -> Any:
    return Option(min=1, metavar="N", help=help)


@commands.command()
def distill(
    context: Context,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write. The same command resumes it.")],
    data: Annotated[
        list[str] | None, Option(metavar="PATH", help="Rows, with or without answers, or a log of calls. Repeatable.")
    ] = None,
    from_: Annotated[
        Path | None, Option("--from", metavar="DIR", help="Make the next version of this finished job.")
    ] = None,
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
    shipped_as: Annotated[
        str | None, Option("--format", metavar="onnx|gguf", help="Only students that ship in this format compete.")
    ] = None,
    accuracy: Annotated[
        float | None,
        Option(metavar="A", help="What sure answers must reach.  [default: the teacher's, and at least 0.95]"),
    ] = None,
    task: Annotated[str | None, Option(metavar="N|all", help="Which task to learn, in a log that has several.")] = None,
    system: System = None,
    system_file: SystemFile = None,
    labels: Labels = None,
    schema: SchemaFile = None,
    tools: ToolsFile = None,
    api_model: ApiModel = None,
    max_requests: MaxRequests = None,
    write: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Have the teacher write N inputs.  [default: some, if rows are too few]"),
    ] = None,
    concurrency: Concurrency = None,
    request: RequestFields = None,
    quant: Annotated[str | None, Option(metavar="TYPE", help="Ship a GGUF of this type, such as q4_0.")] = None,
    licence: Annotated[
        Path | None, Option("--license", metavar="FILE", help="The licence's text, as for `release`.")
    ] = None,
    version: Annotated[
        str | None, Option(metavar="V", help="The release's version.  [default: 0.1.0, or the next after --from]")
    ] = None,
    columns: Columns = None,
    device: Device = "auto",
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a key of the student's recipe. Repeatable.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a small model that does your task: label, train, score beside the teacher, and release."""
    from alambique.config.overrides import parse_setting
    from alambique.distill.wording import outcome_lines

    def work() -> Result:
        return api.distill(
            data=data, out=out, teacher=teacher, examples=examples, valid=valid, base=base, size=size, minutes=minutes,
            format=shipped_as, accuracy=accuracy, task=task, system=system, system_file=system_file, labels=labels,
            schema=schema, tools=tools, api_model=api_model, max_requests=max_requests, concurrency=concurrency,
            request=request_fields(request), quant=quant, version=version,
            license=licence, columns=named_columns(columns),
            from_=from_, write=write, device=device, overrides=dict(map(parse_setting, settings or ())),
        )  # fmt: skip

    resumable(context, as_json, work, lambda result: ["", *outcome_lines(result)])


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
