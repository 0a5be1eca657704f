"""decide."""

import typer

commands = typer.Typer()
