"""Which files of a folder are read."""

import pytest

from alambique.data.files.finding import find_files
from alambique.errors import InputError


@pytest.fixture
def found(tmp_path):
    def found(names, purpose="train", spec=""):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text("{}")
        return [file.name for file in find_files(str(tmp_path / spec), purpose)]

    return found


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "valid.jsonl", "test.jsonl.gz"],
        ["chamados.csv", "Validação.csv", "TESTE.csv"],
        ["news-train.txt", "news-dev.txt", "news_test.txt"],
        ["train/a.txt", "dev/a.txt", "test/a.txt"],
        ["data/a.csv", "data/validation-00000-of-00001.csv", "data/test-00000-of-00001.csv"],
    ],
)
def test_a_folder_has_splits_as_a_hub_set_does(found, names, caplog):
    assert [found(names, purpose) for purpose in ("train", "validation", "test")] == [[name] for name in names]
    assert "left out" in caplog.text and found(names, spec=names[2]) == [names[2].rpartition("/")[2]]


def test_a_keyword_in_a_title_marks_no_split(found):
    names = ["conto.txt", "dev/notes.md", "teste-de-fogo.txt"]
    assert found([*names, "config.json"]) == names


def test_a_test_file_is_trained_on_only_if_it_is_named(found, caplog):
    with pytest.raises(InputError, match="only test or validation files"):
        found(["test.csv"])
    assert found(["a.csv"], spec="*.csv") == ["a.csv", "test.csv"] and "will be trained on" in caplog.text


def test_a_job_inside_its_data_folder_is_not_read_back(found):
    assert found(["a.csv", "job/distill.json", "job/labelled.jsonl"]) == found([], spec="**/*.*") == ["a.csv"]
    assert found([], spec="job/labelled.jsonl") == ["labelled.jsonl"]
    with pytest.raises(InputError, match="a job's folder"):
        found([], spec="job")
