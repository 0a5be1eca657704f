import os
import shutil
from pathlib import Path

import pytest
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


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALAMBIQUE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder that holds llama.cpp's programs."""
    found = shutil.which("llama-tokenize")
    if found is None:
        unavailable("llama.cpp is not on PATH; install it with `micromamba install -c conda-forge llama.cpp`")
    return Path(found).parent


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
def corpus(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("corpus") / "contos.jsonl", documents(150))


@pytest.fixture(scope="session")
def tiny_recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "tiny.toml"
    path.write_text(TINY_RECIPE)
    return path


@pytest.fixture(scope="session")
def trained(private_cache, tmp_path_factory, corpus, tiny_recipe):
    """A finished run of a tiny model that has learned the corpus's grammar. Tests must not change it."""
    run = tmp_path_factory.mktemp("runs") / "mestre"
    alambique("train", tiny_recipe, "--data", corpus, "--steps", 120, "--set", "data.context=64", "--out", run)
    return run
