"""Define the `generate` command."""

from typing import Annotated

import typer
from typer import Argument, Context, Option

from alambique import api
from alambique.cli.shared import Device, Json, ModelOrGguf, finite, positive, show

commands = typer.Typer()


@commands.command()
def generate(
    context: Context,
    model: ModelOrGguf,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue.")],
    max_tokens: Annotated[int, Option(min=1, metavar="N")] = 100,
    temperature: Annotated[float, Option(min=0, callback=finite, metavar="T", help="0 is greedy.")] = 0.8,
    top_p: Annotated[float, Option(max=1, callback=positive, metavar="P")] = 0.95,
    repetition_penalty: Annotated[float, Option(metavar="R")] = 1.0,
    seed: Annotated[int | None, Option(min=0, max=2**63 - 1, metavar="N")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Continue a prompt."""
    (text,) = api.load(model, device=device).generate(
        [prompt],
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    show(context, {"prompt": prompt, "text": text}, as_json, [prompt + text])
