"""vocab."""

import typer

commands = typer.Typer()
