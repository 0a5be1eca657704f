import pytest

from tests.commands import alambique, sets
from tests.encoders import requests, write_encoder, write_labelled

QUICK = sets("optimizer.adamw_lr=0.005", "train.batch=16", "train.device=cpu", "train.precision=fp32")
QUICK += sets("decision.scale=20")  # so that retuning a recipe moves no test


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(scope="session")
def modernbert(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("modernbert"), "modernbert")


@pytest.fixture(scope="session")
def intents(tmp_path_factory):
    return write_labelled(tmp_path_factory.mktemp("intents") / "intents.csv", requests(400))


@pytest.fixture(scope="session")
def unseen(tmp_path_factory):
    return write_labelled(tmp_path_factory.mktemp("unseen") / "unseen.csv", requests(200, seed=1))


@pytest.fixture(scope="session")
def train(private_cache, bert, intents):
    """The words of a quick `train` command."""

    def command(out, *more, recipe="dinah-mini", base=bert, data=intents, steps=40):
        return "train", recipe, "--base", base, "--data", data, "--steps", steps, "--out", out, *QUICK, *more

    return command


@pytest.fixture(scope="session")
def mini(tmp_path_factory, train):
    run = tmp_path_factory.mktemp("runs") / "mini"
    alambique(*train(run, steps=100))  # one layer of random weights is slow to start
    return run


@pytest.fixture(scope="session")
def joint(tmp_path_factory, train, modernbert):
    run = tmp_path_factory.mktemp("runs") / "joint"
    alambique(*train(run, recipe="dinah-0", base=modernbert))
    return run
