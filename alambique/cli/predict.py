"""Define the `predict` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Context, Option

from alambique import api
from alambique.cli.shared import Columns, Device, Json, Model, named_columns, show
from alambique.formatting import counted

commands = typer.Typer()


@commands.command()
def predict(
    context: Context,
    model: Model,
    data: Annotated[list[str], Option(metavar="PATH", help="The rows to answer. Repeatable.")],
    out: Annotated[Path, Option(metavar="FILE", help="The .jsonl, .csv or .xlsx file to write.")],
    columns: Columns = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Answer a file of rows with a student, and write them with each prediction and its confidence."""
    result = api.predict(model, data=data, out=out, columns=named_columns(columns) or None, device=device)
    line = f"Wrote {counted(result['rows'], 'row')} to {result['out']}. The student is sure of {result['sure']:,}."
    show(context, result, as_json, [line])
