"""generate and eval."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option

from alambique.cli.shared import Json, Model, finite, positive, show, table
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
    found = resolve(model).check_model()

    from alambique.models.generation import Sampling
    from alambique.models.generation import generate as continue_prompt

    text = continue_prompt(found, prompt, Sampling(max_tokens, temperature, top_p, repetition_penalty, seed))
    show(context, {"prompt": prompt, "text": text}, as_json, [prompt + text])


@commands.command("eval")
def evaluate(
    context: Context,
    model: Model,
    text: Annotated[list[str] | None, Option(metavar="PATH", help="Score bits per byte on it. Repeatable.")] = None,
    against: Annotated[str | None, Option(metavar="MODEL", help="Give the difference from this model too.")] = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Score the first N documents only.")] = None,
    save: Annotated[bool, Option("--save", help="Add the results to the run, and so to its card.")] = False,
    as_json: Json = False,
) -> None:
    """Score a model."""
    from alambique.evals.text import read_texts, score_texts
    from alambique.models.resolve import resolve

    if not text:
        raise InputError("nothing to score. Give --text PATH.")
    found, other = resolve(model).check_model(), resolve(against).check_model() if against else None
    if save and not found.run:
        raise InputError(f"--save adds results to a run, and {model} is not one. Leave it out.")
    results = score_texts(found, read_texts(text, limit, found), other)
    if save and found.run:
        found.run.add_scores(results)
    rows = [(r["data"], f"{r['n']:,}", f"{r['tokens']:,}", f"{r['bpb']:.4f}") for r in results]
    lines = table([("data", "documents", "tokens", "bits per byte"), *rows])
    show(context, {"results": results}, as_json, [*lines, *_comparisons(results)])


def _comparisons(results: list[dict[str, Any]]) -> Iterator[str]:
    for result in results:
        if other := result.get("against"):
            interval = " (95% interval {:+.4f} to {:+.4f})".format(*other["interval"]) if other["interval"] else ""
            yield (
                f"{result['data']}: {other['difference']:+.4f} against {other['model']}'s {other['bpb']:.4f}"
                f"{interval}: {other['verdict']}."
            )
