import io
import itertools
import re
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from subprocess import Popen

import openai
import pytest

from alambique.serve.weights import find_weights, prepare
from tests.commands import alambique, sets, start
from tests.corpora import write_rows

# The emoji has no token of its own, so it comes a byte at a time.
ANSWERS = {
    "João": "um pão",
    "A avó": "o café 🍵",
    "O médico": "a\x1b[2J\x07",
    "A menina": "a canção",
    "O irmão": "o violão",
}


@pytest.fixture(scope="session")
def answers():
    return ANSWERS


@pytest.fixture(scope="session")
def tuned(tmp_path_factory, trained, tiny_recipe):
    """The tiny base, tuned until it knows ANSWERS, in first turns and in second ones."""

    def conversation(*questions):
        turns = [(("user", question), ("assistant", ANSWERS[question])) for question in questions]
        return {"messages": [{"role": role, "content": text} for role, text in itertools.chain(*turns)]}

    folder = tmp_path_factory.mktemp("chat")
    chats = write_rows(folder / "chats.jsonl", [conversation(*pair) for pair in itertools.product(ANSWERS, repeat=2)])
    valid = write_rows(folder / "valid.jsonl", [conversation(question) for question in ANSWERS])
    settings = sets("data.context=64", "train.batch=8", "train.valid_steps=1000", "optimizer.adamw_lr=0.02")
    data = "--data", chats, "--valid", valid
    alambique("train", tiny_recipe, "--base", trained, *data, "--steps", 200, *settings, "--out", folder / "conversa")
    return folder / "conversa"


@pytest.fixture
def chat(monkeypatch):
    """Pipe text or bytes to a greedy `alambique chat`."""

    def run(model, piped, *flags, expect=0, typed=False):
        stdin = io.TextIOWrapper(io.BytesIO(piped if isinstance(piped, bytes) else piped.encode()), "utf-8")
        stdin.isatty = lambda: typed
        monkeypatch.setattr(sys, "stdin", stdin)
        return alambique("chat", model, "--temperature", 0, *flags, expect=expect)

    return run


@dataclass
class Server:
    process: Popen
    url: str
    said: str

    def client(self, key="none"):
        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0)


@pytest.fixture(scope="session")
def serving(llama_cpp):
    """`alambique serve` in its own process, on a free port of loopback."""

    @contextmanager
    def serve(model, *flags, **environment):
        prepare(find_weights(str(model)))  # It is exported here, where torch is already imported.
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("LLAMA_API_KEY", raising=False)
            for name, value in ({"LLAMA_ARG_THREADS": "1"} | environment).items():
                patch.setenv(name, value)
            process = start("serve", model, "--port", 0, *flags)
        try:
            said = "".join(itertools.takewhile(lambda line: "Ctrl-C" not in line, process.stdout))
            assert said, process.communicate()
            yield Server(process, re.search(r"http://\S+/v1", said)[0], said)
        finally:
            process.terminate()
            process.communicate(timeout=30)

    return serve
