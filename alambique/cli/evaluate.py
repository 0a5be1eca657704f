"""Define the `eval` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Context, Option

from alambique import api
from alambique.cli.shared import ApiModel, Columns, Device, Json, named_columns, one_line, show
from alambique.formatting import table

commands = typer.Typer()

AnyModel = Annotated[
    str, Argument(metavar="MODEL", help="A run, release or model folder, OWNER/NAME, a .gguf file, or an API's URL.")
]
Paths = list[str] | None


def _paths(help: str) -> Any:
    return Option(metavar="PATH", help=f"{help} Repeatable.")


@commands.command("eval")
def evaluate(
    context: Context,
    model: AnyModel,
    text: Annotated[Paths, _paths("Bits per byte, and tokens per word.")] = None,
    choices: Annotated[Paths, _paths("Multiple choice, by likelihood.")] = None,
    last_word: Annotated[Paths, _paths("Write the last word of each text.")] = None,
    answers: Annotated[Paths, _paths("Generate answers and match them.")] = None,
    reply_language: Annotated[Paths, _paths("The share of replies in the language expected.")] = None,
    decisions: Annotated[Paths, _paths("Labelled decisions, for a decision model.")] = None,
    suite: Annotated[Path | None, Option(metavar="FILE", help="A TOML list of tasks; adds their mean.")] = None,
    shots: Annotated[int | None, Option(min=0, max=100, metavar="N", help="Solved examples before each item.")] = None,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="A template for each item, such as '{question}\\nResposta:'.")
    ] = None,
    match: Annotated[
        Literal["exact", "number", "json"] | None, Option(help="For --answers. By default, as the answers look.")
    ] = None,
    language: Annotated[str | None, Option(metavar="CODE", help="The reply language, for rows that name none.")] = None,
    against: Annotated[str | None, Option(metavar="MODEL", help="Give the difference from this model too.")] = None,
    limit: Annotated[int | None, Option(min=1, max=10**15, metavar="N", help="Score the first N items only.")] = None,
    save: Annotated[bool, Option("--save", help="Add the results to the run, and so to its card.")] = False,
    predictions: Annotated[
        Path | None, Option(metavar="FILE", help="Write each row's input and answers (.jsonl, .csv or .xlsx).")
    ] = None,
    api_model: ApiModel = None,
    columns: Columns = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Score a model."""
    results = api.evaluate(
        model, text=text, choices=choices, last_word=last_word, answers=answers, reply_language=reply_language,
        decisions=decisions, suite=suite, shots=shots, prompt=prompt and prompt.replace("\\n", "\n"), match=match,
        language=language, against=against, limit=limit, save=save, columns=named_columns(columns), device=device,
        predictions=predictions, api_model=api_model,
    )  # fmt: skip
    show(context, {"results": results}, as_json, _lines(results))


def _lines(results: list[dict[str, Any]]) -> Iterator[str]:
    from alambique.evals import wording

    yield from table([("task", "data", "n", "result", "95% interval", "chance"), *map(wording.cells, results)])
    for result in results:
        if details := "; ".join(wording.details(result)):
            yield f"{result['data']}: {details}."
        if fields := result.get("fields"):
            yield from table([(f"  {one_line(name)}", f"{share:.1%}") for name, share in fields.items()])
        if "against" in result:
            yield f"{result['data']}: {wording.comparison(result)}."
    if any(result.get("leak", True) is None for result in results):
        yield "Leaks were not checked: that needs a run whose training text is still in place."
