"""The private llama-server that `eval` and `label` start for a GGUF file."""

import json
import urllib.request
from pathlib import Path

import psutil
import pytest

from alambique.backends.llama_server import llama_server
from alambique.errors import AlambiqueError
from alambique.serve.weights import find_weights, prepare

BARELY_TRAINED = Path(__file__).parents[1] / "stored" / "format-1" / "teacher"


@pytest.fixture(scope="module")
def gguf(llama_cpp):
    return prepare(find_weights(str(BARELY_TRAINED))).file


@pytest.mark.parametrize("context", [None, 24])
def test_it_ignores_the_users_settings_gives_each_slot_its_context_and_stops(gguf, monkeypatch, capfd, context):
    monkeypatch.setenv("LLAMA_API_KEY", "abre-te")
    monkeypatch.setenv("LLAMA_ARG_API_PREFIX", "/elsewhere")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    capfd.readouterr()
    with llama_server(gguf, slots=3, context=context) as url, urllib.request.urlopen(f"{url}/slots") as response:
        slots = json.load(response)
        (child,) = [child for child in psutil.Process().children() if url.rsplit(":")[-1] in child.cmdline()]
    whole = json.loads((BARELY_TRAINED / "model" / "config.json").read_text())["max_position_embeddings"]
    assert len(slots) == 3 and all(slot["n_ctx"] >= (context or whole) for slot in slots)
    assert not child.is_running() and capfd.readouterr() == ("", "")


def test_a_file_that_cannot_be_loaded_is_reported_with_llama_cpps_reason(gguf, tmp_path):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(gguf.read_bytes()[:5000])
    with (
        pytest.raises(AlambiqueError, match=r"(?s)ended with code 1 while loading .*cut\.gguf.*failed"),
        llama_server(cut),
    ):
        pass
