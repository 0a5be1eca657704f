import pytest

from alambique.backends import requests
from tests.corpora import write_rows
from tests.stand_in_teacher import stand_in_teacher
from tests.teacher.outputs import TEXTS


@pytest.fixture
def teacher(monkeypatch):
    monkeypatch.setattr(requests, "FIRST_WAIT", 0.001)
    monkeypatch.setattr(requests, "LONGEST_WAIT", 0.01)
    with stand_in_teacher() as server:
        yield server


@pytest.fixture
def command(teacher, tmp_path):
    data = write_rows(tmp_path / "frases.jsonl", [{"id": n, "text": text} for n, text in enumerate(TEXTS)])
    return "label", teacher.url, "--data", data, "--out", tmp_path / "out.jsonl"
