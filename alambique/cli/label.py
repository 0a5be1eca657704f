"""Define the command `label`, and the teacher's flags, which `distill` shares."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option

from alambique import api
from alambique.cli.shared import ApiModel, Columns, Device, Json, Result, named_columns, resumable
from alambique.errors import InputError
from alambique.formatting import counted, duration

commands = typer.Typer()

TEACHERS = "A model, a .gguf file, or the URL of an OpenAI-compatible API, whose key is ALAMBIQUE_API_KEY."
Rows = Annotated[list[str], Option(metavar="PATH", help="The task's rows, with or without answers. Repeatable.")]
Examples = Annotated[
    list[str] | None, Option(metavar="PATH", help="Rows with answers, to show the teacher and to check it. Repeatable.")
]
System = Annotated[str | None, Option(metavar="TEXT", help="What to tell the teacher about the task.")]
SystemFile = Annotated[Path | None, Option(metavar="FILE", help="The same, from a file.")]
Labels = Annotated[
    str | None, Option(metavar="A,B,C|FILE", help="The labels. A file has one on each line, as NAME or NAME: MEANING.")
]
SchemaFile = Annotated[Path | None, Option("--schema", metavar="FILE", help="The JSON Schema of an answer.")]
ToolsFile = Annotated[Path | None, Option("--tools", metavar="FILE", help="The tools to call, as OpenAI lists them.")]
MaxRequests = Annotated[
    int | None, Option(min=1, metavar="N", help="Send the teacher at most N requests, over all runs on this --out.")
]
Concurrency = Annotated[
    int | None, Option(min=1, metavar="N", help="Requests at a time.  [default: as many as suit the server]")
]
RequestFields = Annotated[
    list[str] | None,
    Option("--request", metavar="KEY=VALUE", help="A field of every request, such as max_tokens=8000. Repeatable."),
]


def request_fields(pairs: list[str] | None) -> dict[str, Any]:
    """Read each KEY=VALUE of --request. A value is JSON where it parses as that, and otherwise text."""
    fields = {}
    for pair in pairs or ():
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (key and equals and text):
            raise InputError(f"--request {pair}: expected KEY=VALUE, such as max_tokens=8000.")
        try:
            fields[key] = json.loads(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError) as error:
            if text[0] in "{[":
                raise InputError(
                    f"--request {key}: not valid JSON ({error}). Put the pair in single quotes."
                ) from error
            fields[key] = text
    return fields


@commands.command()
def label(
    context: Context,
    teacher: Annotated[str, Argument(metavar="TEACHER", help=TEACHERS)],
    data: Rows,
    out: Annotated[Path, Option(metavar="FILE", help="The .jsonl file to write. The same command resumes it.")],
    examples: Examples = None,
    system: System = None,
    system_file: SystemFile = None,
    labels: Labels = None,
    schema: SchemaFile = None,
    tools: ToolsFile = None,
    api_model: ApiModel = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="Label the first N rows only. Raise it later to go on.")
    ] = None,
    max_requests: MaxRequests = None,
    concurrency: Concurrency = None,
    request: RequestFields = None,
    columns: Columns = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Have a teacher answer your rows."""

    def work() -> Result:
        return api.label(
            teacher, data=data, out=out, examples=examples, system=system, system_file=system_file, labels=labels,
            schema=schema, tools=tools, api_model=api_model, limit=limit, max_requests=max_requests,
            concurrency=concurrency, request=request_fields(request), columns=named_columns(columns), device=device,
        )  # fmt: skip

    resumable(context, as_json, work, _labelled)


def _labelled(result: Result) -> Iterator[str]:
    yield f"Wrote {result['written']:,} of {counted(result['rows'], 'row')} to {result['out']}."
    if result["already_answered"]:
        yield f"{counted(result['already_answered'], 'row')} had an answer already, and kept it."
    if result["set_aside"]:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in result["set_aside"].items())
        yield f"Set aside in {result['set_aside_file']}: {causes}."
    if result["not_asked"]:
        yield f"Left out {counted(result['not_asked'], 'row')} past --max-requests. Raise it to go on."
    if result["asked"]:
        yield (
            f"The teacher answered {counted(result['asked'], 'row')} in {duration(result['seconds'])} "
            f"({result['rows_per_second']:,.1f} a second), reading {result['prompt_tokens']:,} tokens and writing "
            f"{result['completion_tokens']:,}."
        )
