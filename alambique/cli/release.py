"""Define the commands release, verify, publish and init."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option

from alambique import api
from alambique.cli.shared import Json, Model, Out, show
from alambique.errors import InputError
from alambique.formatting import counted, human_size, table

commands = typer.Typer()

Folder = Annotated[Path, Argument(metavar="DIR")]
Repo = Annotated[str, Option(metavar="OWNER/NAME", help="The repository on the Hugging Face Hub.")]


class Format(StrEnum):
    ADAPTER = "adapter"
    TRANSFORMERS = "transformers"
    GGUF = "gguf"
    GGUF_ADAPTER = "gguf-adapter"
    ONNX = "onnx"


class Quant(StrEnum):
    Q8_0 = "q8_0"
    F16 = "f16"
    Q4_0 = "q4_0"
    Q4_K_M = "q4_k_m"
    Q5_K_M = "q5_k_m"
    IQ4_NL = "iq4_nl"


@commands.command()
def release(
    context: Context,
    model: Model,
    version: Annotated[str, Option(metavar="X.Y.Z")],
    out: Out,
    formats: Annotated[
        list[Format] | None,
        Option(
            "--format", help="Repeatable. By default adapter, or transformers and gguf (onnx for a decision model)."
        ),
    ] = None,
    quant: Annotated[
        list[Quant] | None,
        Option(case_sensitive=False, help="The GGUF's type. Repeatable. By default the run's train.quantize, or q8_0."),
    ] = None,
    name: Annotated[str | None, Option(help="By default the repository's, or the run's.")] = None,
    repo: Annotated[str | None, Option(metavar="OWNER/NAME", help="Where it will be published, for the card.")] = None,
    licence: Annotated[Path | None, Option("--license", metavar="FILE", help="The licence's text.")] = None,
    description: Annotated[str | None, Option(metavar="TEXT", help="What the model is for. It opens the card.")] = None,
    force: Annotated[
        bool, Option("--force", help="Release despite a failed gate or check, or an adapter no better than its base.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only check version, names and licence. MODEL may then be a recipe's file.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a release folder with its card, licence and checksums, and check that it behaves as the model does."""
    result = api.release(
        model, version=version, out=out, format=[kind.value for kind in formats or ()],
        quant=[kind.value for kind in quant or ()], name=name, repo=repo, license=licence, description=description,
        force=force, dry_run=dry_run,
    )  # fmt: skip
    if dry_run:
        show(context, result, as_json, [f"Version {result['version']} can be released, under {result['license']}."])
    else:
        files = table([(f"  {file}", human_size(size)) for file, size in result["files"].items()])
        checks = (
            ["Checked against the model:", *table(list(map(_checked, result["checks"])))] if result["checks"] else []
        )
        show(context, result, as_json, [f"Released {result['name']} {result['version']} in {out}:", *files, *checks])


def _checked(check: dict[str, Any]) -> tuple[str, str]:
    tokens = "as many tokens" if check["runtime"] == "Ollama" else "the same token ids"  # Ollama only counts them.
    same = f"{tokens}, and the same answer on {check['same']} of {counted(check['rows'], 'row')}"
    return f"  {check['subject']} in {check['runtime']}", "FAILED" if check["problem"] else same


@commands.command()
def verify(context: Context, folder: Folder, as_json: Json = False) -> None:
    """Check a release against its CHECKSUMS: no file changed, missing or extra."""
    from alambique.release import checksums

    files = checksums.verify(folder)
    show(context, {"ok": True, "files": files}, as_json, [f"{folder}: all {len(files)} files match CHECKSUMS."])


@commands.command()
def publish(
    context: Context,
    folder: Folder,
    repo: Repo,
    private: Annotated[bool, Option("--private", help="Create the repository as private.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be done.")] = False,
    as_json: Json = False,
) -> None:
    """Upload a release to the Hugging Face Hub, as one commit and a tag."""
    from alambique.release.publish import publish as upload

    result = upload(folder, repo, private=private, dry_run=dry_run)
    facts = [(key, ", ".join(value) if isinstance(value, list) else value) for key, value in result.items() if value]
    show(context, result, as_json, table(facts))


@commands.command()
def init(
    context: Context,
    folder: Folder,
    repo: Repo,
    recipe: Annotated[str, Option(metavar="NAME", help="The built-in LoRA recipe to start from.")] = "tucano-2b4-lora",
    as_json: Json = False,
) -> None:
    """Write a GitHub repository that trains and publishes an adapter on every version tag."""
    from alambique.config.loading import read_table
    from alambique.recipes.builtin import builtin_file
    from alambique.scaffold.init import init_repository

    file = builtin_file(recipe)
    if "lora" not in read_table(file):
        raise InputError(f"--recipe {recipe} trains no adapter. Choose tucano-2b4-lora or smollm2-135m-lora.")
    written = [str(path) for path in init_repository(folder, repo, file.read_text("utf-8"))]
    lines = ["Wrote:", *(f"  {path}" for path in written), f"{folder / 'README.md'} says what to do next."]
    show(context, {"files": written}, as_json, lines)
