"""Define the command `label`, and the teacher's flags, which `distill` shares."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Option

from alambique import api
from alambique.cli.shared import ApiModel, Columns, Device, Json, Result, named_columns, resumable
from alambique.formatting import counted, duration

commands = typer.Typer()

TEACHERS = "A model, a .gguf file, or the URL of an OpenAI-compatible API, whose key is ALAMBIQUE_API_KEY."
Rows = Annotated[list[str], Option(metavar="PATH", help="The task's rows, with or without answers. Repeatable.")]
Examples = Annotated[
    list[str] | None, Option(metavar="PATH", help="Rows with answers, to show the teacher and to check it. Repeatable.")
]
System = Annotated[str | None, Option(metavar="TEXT", help="What to tell the teacher about the task.")]


@commands.command()
def label(
    context: Context,
    teacher: Annotated[str, Argument(metavar="TEACHER", help=TEACHERS)],
    data: Rows,
    out: Annotated[Path, Option(metavar="FILE", help="The .jsonl file to write. The same command resumes it.")],
    examples: Examples = None,
    system: System = None,
    api_model: ApiModel = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="Label the first N rows only. Raise it later to go on.")
    ] = None,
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

    resumable(context, as_json, work, _labelled)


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
