from types import SimpleNamespace

import pytest

from tests.corpora import write_rows
from tests.vocab.tasks import adapt, make_base, orders


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("task") / "pedidos.jsonl", orders(120))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base") / "base")


@pytest.fixture(scope="session")
def adapted(private_cache, tmp_path_factory, base, task):
    """The tiny base with all three changes. Tests must not change it."""
    folder = tmp_path_factory.mktemp("adapted") / "adaptado"
    return SimpleNamespace(folder=folder, result=adapt(base, task, folder, "--vocab-size", 520, "--merges", 40))
