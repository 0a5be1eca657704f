"""generate."""

from typing import Annotated

import typer
from typer import Argument, Context, Option

from alambique.cli.shared import Json, Model, finite, positive, show
from alambique.errors import InputError

commands = typer.Typer()


@commands.command()
def generate(
    context: Context,
    model: Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue.")],
    max_tokens: Annotated[int, Option(min=1, metavar="N")] = 100,
    temperature: Annotated[float, Option(min=0, callback=finite, metavar="T", help="0 is greedy.")] = 0.8,
    top_p: Annotated[float, Option(max=1, callback=positive, metavar="P")] = 0.95,
    repetition_penalty: Annotated[float, Option(metavar="R")] = 1.0,
    seed: Annotated[int | None, Option(min=0, max=2**63 - 1, metavar="N")] = None,
    as_json: Json = False,
) -> None:
    """Continue a prompt."""
    from alambique.data.decoding import is_unicode
    from alambique.models.resolve import resolve

    if not 0.01 <= repetition_penalty <= 100:
        raise InputError("--repetition-penalty must lie between 0.01 and 100; 1 turns it off.")
    if not is_unicode(prompt):
        raise InputError("PROMPT is not valid UTF-8. Set the terminal's encoding to UTF-8.")
    found = resolve(model).check_language_model()

    from alambique.models.generation import Sampling
    from alambique.models.generation import generate as continue_prompt

    text = continue_prompt(found, prompt, Sampling(max_tokens, temperature, top_p, repetition_penalty, seed))
    show(context, {"prompt": prompt, "text": text}, as_json, [prompt + text])
