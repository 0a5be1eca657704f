"""Define the commands `chat` and `serve`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from alambique.cli.shared import Device, Model, ModelOrGguf, finite, positive
from alambique.errors import InputError
from alambique.formatting import table

if TYPE_CHECKING:
    from alambique.serve.server import Listening

commands = typer.Typer()


@commands.command()
def chat(
    model: Model,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    judge: Annotated[
        str | None, Option(metavar="URL", help="An OpenAI-compatible address whose model assesses each reply.")
    ] = None,
    judge_model: Annotated[str | None, Option(metavar="NAME", help="Needed if the judge offers several.")] = None,
    max_tokens: Annotated[int, Option(min=1, metavar="N", help="For each reply.")] = 512,
    temperature: Annotated[float, Option(min=0, callback=finite, metavar="T", help="0 is greedy.")] = 0.8,
    top_p: Annotated[float, Option(max=1, callback=positive, metavar="P")] = 0.95,
    repetition_penalty: Annotated[float, Option(min=0.01, max=100, callback=finite, metavar="R")] = 1.0,
    seed: Annotated[int | None, Option(min=0, max=2**63 - 1, metavar="N")] = None,
    device: Device = "auto",
) -> None:
    """Talk to a chat model in the terminal, or pipe it a message a line.

    The judge's key, if it needs one, goes in ALAMBIQUE_JUDGE_KEY.
    """
    from alambique.data.files.data_file import is_unicode
    from alambique.models.resolve import resolve
    from alambique.serve.judge import Judge
    from alambique.serve.terminal import talk

    if judge_model and judge is None:
        raise InputError("--judge-model names a model of the judge. Give --judge URL too.")
    if not is_unicode(system or ""):
        raise InputError("--system is not valid UTF-8. Set the terminal's encoding to UTF-8.")
    if model.endswith(".gguf"):
        raise InputError(f"chat takes a run or a model's folder. For a GGUF, use: alambique serve {shlex.quote(model)}")
    found = resolve(model).check_language_model()
    if not found.vocabulary.chat_template:
        raise InputError(
            f"{model} has no chat template: it continues text, with `alambique generate`. To chat, tune it first:\n"
            f"  alambique train laptop-chat --base {shlex.quote(model)} --data CONVERSATIONS.jsonl --out RUN"
        )
    assessor = None if judge is None else Judge(judge, judge_model)

    from alambique.models.sampling import Sampling
    from alambique.serve.conversation import Conversation

    sampling = Sampling(max_tokens, temperature, top_p, repetition_penalty, seed)
    talk(Conversation(found, sampling, system, device), assessor)


@commands.command()
def serve(
    model: ModelOrGguf,
    host: Annotated[str, Option(metavar="ADDRESS", help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = 8080,
    fallback: Annotated[
        str | None, Option(metavar="URL", help="The OpenAI-compatible API that gets what a student cannot answer.")
    ] = None,
    api_model: Annotated[
        str | None, Option(metavar="NAME", help="The fallback's model, in place of the one that a request names.")
    ] = None,
    log: Annotated[Path | None, Option(metavar="FILE", help="Append the fallback's answers, for distill.")] = None,
    audit: Annotated[
        float, Option(min=0, max=1, callback=finite, metavar="SHARE", help="Of sure answers, to check by the fallback.")
    ] = 0.0,
    device: Device = "auto",
) -> None:
    """Serve a model over HTTP, with a page to try it on.

    A student of `distill` stands in for OpenAI's chat API. Another language model gets llama.cpp's server, and a
    decision model POST /v1/systemone. Set LLAMA_API_KEY to have it ask for that key. The fallback's key goes in
    ALAMBIQUE_API_KEY.
    """
    from alambique.serve.server import FallbackOptions
    from alambique.serve.server import serve as run_server

    for flag, value in (("--api-model", api_model), ("--log", log), ("--audit", audit)):
        if value and fallback is None:
            raise InputError(f"{flag} is about the big model's answers. Give --fallback URL too, or leave it out.")
    options = None if fallback is None else FallbackOptions(fallback, api_model, log, audit)
    run_server(model, host, port, device, _announce, options)


def _announce(server: "Listening") -> None:
    rows = [
        ("  endpoints", server.endpoints),
        ("  playground", server.url + "/" if server.playground else "none in this build of llama.cpp"),
        ("  key", "that of LLAMA_API_KEY" if server.needs_key else "none is asked for"),
        *([("  fallback", server.fallback)] if server.fallback else []),
    ]
    typer.echo("\n".join([f"Serving {server.name} at {server.url}/v1", *table(rows), "Ctrl-C stops it."]))
