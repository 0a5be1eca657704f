"""chat and serve."""

import typer

commands = typer.Typer()
