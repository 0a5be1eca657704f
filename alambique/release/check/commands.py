"""Run what a card tells its reader to run: the Modelfile in Ollama, and the schema's grammar in llama.cpp.

The weights are sound even if one of these fails, so the release is kept, and only loses that advice.
"""

import json
import logging
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from alambique.backends.llama_server import ANY_TEXT, LOOPBACK, child_process, llama_server, post_json, wait_until_ready
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import AlambiqueError
from alambique.files import scratch_folder
from alambique.release.check.expected import Answer, Expected, Row
from alambique.release.contents import Check, Contents
from alambique.release.extras import SCHEMA_FILE
from alambique.release.gguf.ollama import MODELFILE
from alambique.task.fields import parse_structure

SPARE_TOKENS = 8
CHECKED = "checked"  # This is the model's name in the check's own Ollama.

log = logging.getLogger(__name__)


def check_commands(contents: Contents, folder: Path, expected: Expected) -> Contents:
    """Return `contents` with the checks that passed, and without the advice whose check failed."""
    if not contents.gguf_files or contents.problems:
        return contents
    has_schema = SCHEMA_FILE in contents.extras and shutil.which("llama-server")
    if has_schema and (fault := _schema_fault(contents, folder, expected)):
        log.warning("The card does not advise --json-schema-file, because %s.", fault)
        contents = replace(contents, takes_schema=False)
    if contents.has_modelfile and shutil.which("ollama"):
        check = _check_in_ollama(contents, folder, expected)
        if not check.problem:
            return replace(contents, checks=[*contents.checks, check])
        log.warning("The release has no Modelfile, because in Ollama %s. It runs in llama.cpp.", check.problem)
        (folder / MODELFILE).unlink()
        contents = replace(contents, has_modelfile=False)
    return contents


def _schema_fault(contents: Contents, folder: Path, expected: Expected) -> str | None:
    """Say how the schema's grammar spoils an answer that the GGUF gets right without it, if it does."""
    vocabulary = contents.model.vocabulary
    rows = [row for row in expected.rows if parse_structure(row.answer) is not None]
    lengths = [len(vocabulary.encode(row.answer)) + SPARE_TOKENS for row in rows]
    context = max((len(row.ids) + length for row, length in zip(rows, lengths, strict=True)), default=SPARE_TOKENS)
    options = ["--temp", "0", "--json-schema-file", str(folder / SCHEMA_FILE)]

    def is_right(url: str, row: Row, **settings: Any) -> bool:
        reply = post_json(url, "/completion", {"prompt": row.ids} | settings)["content"]
        return parse_structure(reply) == json.loads(row.answer)

    try:
        with llama_server(folder / contents.gguf_files[0].name, context=context, options=options) as url:
            for row, length in zip(rows, lengths, strict=True):
                if not is_right(url, row, n_predict=length) and is_right(url, row, n_predict=length, grammar=ANY_TEXT):
                    return f"llama.cpp's grammar for {SCHEMA_FILE} turns a right answer into a wrong one"
    except AlambiqueError as error:
        return f"llama.cpp cannot use {SCHEMA_FILE} ({' '.join(str(error).split()):.300})"
    return None


@dataclass(frozen=True)
class Ollama:
    url: str
    environment: dict[str, str]

    def command(self, *words: str, folder: Path | None = None) -> str:
        """Run the `ollama` program against this server, and return what it prints."""
        done = subprocess.run(
            ["ollama", *words], cwd=folder, env=self.environment, stdin=subprocess.DEVNULL, capture_output=True
        )
        if done.returncode:
            raise AlambiqueError(f"`ollama {words[0]}` failed: {done.stderr.decode(errors='replace').strip()[-300:]}")
        return done.stdout.decode(errors="replace")

    def post(self, path: str, name: str, tokens: int, **body: Any) -> dict[str, Any]:
        options = {"temperature": 0, "num_predict": tokens, "num_thread": torch.get_num_threads()}
        return post_json(self.url, path, {"model": name, "stream": False, "options": options} | body)


@contextmanager
def own_ollama(home: Path) -> Iterator[Ollama]:
    """Start an Ollama that keeps its models in `home`, so that the user's own server and models are never touched."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")}
    environment |= dict.fromkeys(("HOME", "USERPROFILE"), str(home.absolute()))
    environment |= {"OLLAMA_HOST": f"{LOOPBACK}:{port}", "OLLAMA_NO_CLOUD": "1"}
    with child_process(["ollama", "serve"], environment, subprocess.DEVNULL) as child:
        if not wait_until_ready(child, LOOPBACK, port):
            raise AlambiqueError("`ollama serve` did not start.")
        yield Ollama(f"http://{LOOPBACK}:{port}", environment)


def _check_in_ollama(contents: Contents, folder: Path, expected: Expected) -> Check:
    file, vocabulary = contents.gguf_files[0], contents.model.vocabulary
    answers = [
        each for each in expected.answers if each.prompt == each.row.ids and (each.row.messages or each.row.prompt)
    ]
    # Rounding may change an answer. It is Ollama's fault only if llama.cpp got the model's answers from the same file.
    exact = any(check.subject == file.name and check.same == check.rows for check in contents.checks)
    problems, same = [], 0
    try:
        with scratch_folder(folder / "ollama") as home, own_ollama(home) as ollama:
            ollama.command("create", CHECKED, "-f", MODELFILE, folder=folder)
            for answer in answers:
                text, count = _ask(ollama, answer)
                place = _first_difference(text, answer, vocabulary)
                same += place is None
                if count != len(answer.prompt):
                    problems.append(f"a prompt of {len(answer.prompt)} tokens becomes {count}")
                elif exact and place is not None and len(answer.near_ties[place]) == 1:
                    problems.append(f"it answers {text!r:.80} in place of {vocabulary.decode(answer.ids)!r:.80}")
    except AlambiqueError as error:
        problems.append(f"it cannot be run ({str(error).removeprefix('llama-server '):.300})")
    return Check(MODELFILE, "Ollama", len(answers), same, next(iter(problems), None))


def _ask(ollama: Ollama, answer: Answer) -> tuple[str, int]:
    """Return Ollama's reply to the answer's row, and the number of tokens that it made of the prompt."""
    if answer.row.messages:
        reply = ollama.post("/api/chat", CHECKED, len(answer.ids), messages=answer.row.messages)
    else:
        reply = ollama.post("/api/generate", CHECKED, len(answer.ids), prompt=answer.row.prompt, raw=True)
    return reply["message"]["content"] if answer.row.messages else reply["response"], reply.get("prompt_eval_count", 0)


def _first_difference(text: str, answer: Answer, vocabulary: Vocabulary) -> int | None:
    """Return the place of the first token of `answer` that `text` does not follow. Ollama gives no ids."""
    for place in range(len(answer.ids)):
        if not text.lstrip().startswith(vocabulary.decode(answer.ids[: place + 1]).rstrip("\ufffd").strip()):
            return place
    return None
