"""recipes, train and sweep."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option

from alambique.cli.findings import planned_rows, review_lines
from alambique.cli.shared import Invocation, Json, positive, show, table
from alambique.errors import PAUSED_EXIT_CODE, AlambiqueError
from alambique.files import counted, human_size, read_json
from alambique.runs.team import is_main

commands = typer.Typer()

RecipeName = Annotated[str, Argument(metavar="RECIPE", help="A built-in recipe's name, or a .toml file.")]
Data = Annotated[
    list[str] | None, Option(metavar="PATH", help="A file, folder, glob or hf://datasets/ path. Repeatable.")
]
Valid = Annotated[str | None, Option(metavar="PATH", help="Validation text. By default it is split off the data.")]
Tokenizer = Annotated[str | None, Option(metavar="MODEL", help="Use this tokenizer instead of training one.")]
Teacher = Annotated[str | None, Option(metavar="MODEL", help="Distil from this model.")]
Base = Annotated[str | None, Option(metavar="MODEL", help="Start from this model's weights.")]
Steps = Annotated[float | None, Option(metavar="N", help="Budget in optimizer steps.")]
Tokens = Annotated[float | None, Option(metavar="N", help="Budget in tokens, such as 2e10.")]
Minutes = Annotated[float | None, Option(metavar="M", help="Budget in wall-clock minutes, over all resumes.")]
Seed = Annotated[int | None, Option(metavar="N", help="Seeds the weights and the order of the data.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set any recipe key. Repeatable.")]

FLAG_KEYS = {
    "valid": "data.valid",
    "tokenizer": "tokenizer.source",
    "teacher": "distill.teacher",
    "base": "model.base",
    "steps": "budget.steps",
    "tokens": "budget.tokens",
    "minutes": "budget.minutes",
    "seed": "train.seed",
}


def _request(context: Context) -> Any:
    from alambique.config.overrides import from_flags
    from alambique.recipes.opening import Request

    given = context.params
    flags = {key: given[flag] for flag, key in FLAG_KEYS.items()}
    return Request(given["recipe"], from_flags(flags, given["data"] or (), given["settings"] or ()))


@commands.command()
def recipes(context: Context, name: Annotated[str | None, Argument()] = None, as_json: Json = False) -> None:
    """List the built-in recipes, or print one as TOML to copy and edit."""
    from alambique.recipes.builtin import builtin_file, descriptions

    if name:
        toml = builtin_file(name).read_text("utf-8")
        show(context, {"name": name, "toml": toml}, as_json, [toml.rstrip()])
    else:
        listed = [{"name": name, "description": text} for name, text in descriptions().items()]
        show(context, {"recipes": listed}, as_json, table(list(descriptions().items())))


@commands.command()
def train(
    context: Context,
    recipe: RecipeName,
    out: Annotated[Path | None, Option(metavar="RUN", help="The run's folder. The same command resumes it.")] = None,
    data: Data = None,
    valid: Valid = None,
    tokenizer: Tokenizer = None,
    teacher: Teacher = None,
    base: Base = None,
    steps: Steps = None,
    tokens: Tokens = None,
    minutes: Minutes = None,
    pause_after: Annotated[
        float | None, Option(metavar="MINUTES", callback=positive, help="Save and exit 75 after this long.")
    ] = None,
    seed: Seed = None,
    settings: Settings = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the recipe and the data, and print the plan.")] = False,
    as_json: Json = False,
) -> None:
    """Train a recipe, or resume its run."""
    from alambique.recipes import training
    from alambique.runs.gates import objections

    if dry_run:
        plan = training.dry_run(_request(context), out)
        rows = [_plan_row(key, value) for key, value in plan.items() if not isinstance(value, list | None)]
        show(context, plan, as_json, table([*rows, *planned_rows(plan)]))
        return
    if out is None:
        raise typer.BadParameter("a run needs a folder.", param_hint="--out")
    summary = training.train(_request(context), out, context.ensure_object(Invocation).started, pause_after)
    if summary["status"] == "diverged":
        if as_json:
            show(context, summary, as_json, [])
        raise AlambiqueError(summary["error"])
    if summary["status"] == "paused":
        show(context, summary, as_json, [f"Paused after step {summary['steps']}. The same command resumes the run."])
        raise typer.Exit(PAUSED_EXIT_CODE)
    show(context, summary, as_json, _outcome(summary, out))
    if is_main() and (failed := objections(summary.get("gates", []))):
        raise AlambiqueError(f"{'; '.join(failed)}. The model is kept, and `release` takes it only with --force.")


def _plan_row(key: str, value: Any) -> tuple[str, str]:
    if key.endswith("_bytes"):
        return key.removesuffix("_bytes"), f"about {human_size(value)}" if value else "none"
    return key, ("yes" if value else "no") if isinstance(value, bool) else value if isinstance(
        value, str
    ) else f"{value:,}"


def _outcome(summary: dict[str, Any], out: Path) -> list[str]:
    steps = counted(summary["steps"], "step")
    before = f" (the base had {summary['base_valid_loss']:.4f})" if "base_valid_loss" in summary else ""
    decides = "valid_accuracy" in summary
    key, quality = (
        "valid_accuracy" if decides else "valid_bpb",
        _accuracy(summary) if decides else f"{summary['valid_bpb']:.4f} bits per byte",
    )
    lines = [
        f"Finished {steps} and {summary['tokens']:,} tokens in {summary['seconds']:,.0f} s.",
        f"Validation loss {summary['valid_loss']:.4f}{before}, {quality}.",
    ]
    if len(summary["sources"]) > 1:
        rows = [
            (
                name,
                f"{source['share']:.1%}" if "share" in source else "",
                f"{source[key]:.4f}" if key in source else "",
            )
            for name, source in summary["sources"].items()
        ]
        lines += table([("source", "share of tokens", key), *rows])
    if cache := summary.get("teacher_cache"):
        lines.append(
            f"Filling the teacher cache took {cache['fill_seconds']:,.0f} s, for {cache['filled_tokens']:,} tokens."
        )
    return [*lines, *review_lines(summary), f"The model is in {out / 'model'}. Try: alambique {_use(out, decides)}"]


def _accuracy(summary: dict[str, Any]) -> str:
    rows = counted(summary["valid_decisions"], "decision" if summary["held_out"] else "training row")
    return f"accuracy {summary['valid_accuracy']:.1%} ({summary['base_valid_accuracy']:.1%}) on {rows}"


def _use(out: Path, decides: bool) -> str:
    run = shlex.quote(str(out))
    if decides:
        labelled = read_json(out / "model" / "config.json")["decision"]["options"]
        return f"decide {run} --state 'some text'" + ("" if labelled else " --option yes --option no")
    return f"chat {run}" if (out / "model" / "chat_template.jinja").exists() else f"generate {run} 'Era uma vez'"


@commands.command()
def sweep(
    context: Context,
    recipe: RecipeName,
    over: Annotated[list[str], Option(metavar="KEY=A,B,C", help="One axis of the grid. Repeatable.")],
    out: Annotated[Path, Option(help="A folder for the runs. The same command resumes them.")],
    data: Data = None,
    valid: Valid = None,
    tokenizer: Tokenizer = None,
    teacher: Teacher = None,
    base: Base = None,
    steps: Steps = None,
    tokens: Tokens = None,
    minutes: Minutes = None,
    seed: Seed = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Train a recipe over a grid of settings, each with the whole budget, and rank the runs."""
    from alambique.recipes.sweep import sweep as run_sweep

    result = run_sweep(_request(context), over, out)
    first = result["runs"][0]
    keys = ["valid_loss", "valid_accuracy"] if "valid_accuracy" in first else ["valid_bpb"]
    rows: list[list[object]] = [["rank", *first["settings"], *keys, "steps", "seconds"]]
    for rank, run in enumerate(result["runs"], 1):
        done = run["status"] == "finished"
        scores = [f"{run[key]:.4f}" if done else run["status"] for key in keys]
        rows.append(
            [rank if done else "", *run["settings"].values(), *scores, run["steps"], round(run["seconds"] or 0)]
        )
    if any("failed_gates" in run for run in result["runs"]):
        failed = ["failed gates", *(", ".join(run.get("failed_gates", ())) for run in result["runs"])]
        rows = [[*row, names] for row, names in zip(rows, failed, strict=True)]
    show(context, result, as_json, table(rows))
    if result["status"] == "diverged":
        raise AlambiqueError("every run of the sweep diverged. Try lower learning rates.")
    if result["status"] == "paused":
        raise typer.Exit(PAUSED_EXIT_CODE)
