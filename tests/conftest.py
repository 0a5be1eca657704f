import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from tests.commands import alambique
from tests.corpora import TINY_RECIPE, documents, write_rows

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


def unavailable(reason):
    """Skip on a laptop, but never let CI pass without the outside reference."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def pytest_configure(config):
    config.addinivalue_line("markers", "outside: needs llama.cpp or a model from the Hub, so `make quick` skips it")


def pytest_itemcollected(item):
    if {"llama_cpp", "ollama", "minilm", "smollm2", "smollm3"} & set(item.fixturenames):
        item.add_marker("outside")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALAMBIQUE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def build_once(private_cache, tmp_path_factory):
    """Return a function that has `build(path)` make a file or folder once for all xdist workers, and gives its path."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if os.environ.get("PYTEST_XDIST_WORKER") else root

    def once(name, build):
        folder, done = root / f"shared-{name}", root / f"shared-{name}.done"
        with FileLock(root / f"shared-{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)  # Another worker's attempt may have failed.
                folder.mkdir()
                build(folder / name)
                done.touch()
        return folder / name

    return once


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder that holds llama.cpp's programs."""
    found = shutil.which("llama-tokenize")
    if found is None:
        unavailable("llama.cpp is not on PATH; install it with `micromamba install -c conda-forge llama.cpp`")
    return Path(found).parent


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """An Ollama of the tests' own, on a free port of loopback and with an empty home."""
    from alambique.release.check.commands import own_ollama

    if not shutil.which("ollama"):
        unavailable("Ollama is not on PATH; `.ci/run` shows how to install it, apart from llama.cpp")
    with own_ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="session")
def smollm2():
    """A snapshot of a real pretrained model."""
    from huggingface_hub import snapshot_download

    try:
        wanted = ["*.json", "model.safetensors", "README.md"]
        return Path(snapshot_download(SMOLLM2, revision=SMOLLM2_COMMIT, allow_patterns=wanted))
    except OSError as error:
        unavailable(f"{SMOLLM2} cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def minilm():
    """The real encoder of the default student."""
    from alambique.errors import InputError
    from alambique.models.resolve import resolve

    try:
        return resolve("sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41").fetch()
    except InputError as error:
        unavailable(f"MiniLM cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def smollm3():
    """The tokenizer and chat template of a real model that reasons and calls tools."""
    from huggingface_hub import snapshot_download

    try:
        wanted = ["config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template.jinja"]
        return Path(snapshot_download("HuggingFaceTB/SmolLM3-3B", allow_patterns=wanted))
    except OSError as error:
        unavailable(f"SmolLM3's tokenizer cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def corpus(build_once):
    return build_once("contos.jsonl", lambda path: write_rows(path, documents(150)))


@pytest.fixture(scope="session")
def tiny_recipe(build_once):
    return build_once("tiny.toml", lambda path: path.write_text(TINY_RECIPE, "utf-8"))


@pytest.fixture(scope="session")
def trained(build_once, corpus, tiny_recipe):
    """A finished run of a tiny model that has learned the corpus's grammar. Tests must not change it."""
    command = "train", tiny_recipe, "--data", corpus, "--steps", 120, "--set", "data.context=64"
    return build_once("mestre", lambda run: alambique(*command, "--out", run))


@pytest.fixture(scope="session")
def bert(build_once):
    """A tiny encoder with random weights."""
    from tests.encoders import write_encoder  # It imports torch, which many tests do without.

    return build_once("bert", lambda folder: write_encoder(folder, "bert"))
