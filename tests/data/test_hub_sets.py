"""Hub data sets by config and split, on a stand-in for the Hub."""

import json
import shutil
from contextlib import closing

import pytest
from huggingface_hub import constants

from alambique.data.files import finding as files
from alambique.data.files.finding import find_files, pin_data
from alambique.data.rows import corpus as corpus_module
from alambique.data.rows.corpus import Corpus
from alambique.data.rows.readers import Reading
from alambique.data.rows.split import split_off
from alambique.data.tokens.batches import Mixture, Stream
from alambique.data.tokens.shards import Shards
from alambique.errors import InputError
from tests.corpora import documents
from tests.data.conftest import with_template
from tests.stand_in_hub import stand_in_hub  # noqa: F401

SET = "hf://datasets/ana/web"
CARD = """---
configs:
- config_name: por_Latn
  data_files:
  - {split: train, path: data/por/a/*}
  - {split: test, path: [data/por/b/0.txt]}
- config_name: eng_Latn
  data_dir: en
- config_name: chat
  data_files: [{split: train_sft, path: chat/0.txt}, {split: test_sft, path: chat/1.txt}]
- {config_name: exam, data_files: [{split: test, path: 'c#.txt'}]}
---
"""
PATHS = ["data/por/a/0.txt", "data/por/b/0.txt", "en/train-0.txt", "en/dev.txt", "chat/0.txt", "chat/1.txt", "c#.txt"]


@pytest.fixture
def declared(hub):
    return hub.repository("ana/web", "dataset").commit({path: path for path in PATHS} | {"README.md": CARD})


def read(spec, *more, **options):
    return [file.path.read_text() for file in find_files(pin_data(spec), *more, **options)]


@pytest.mark.parametrize(
    ("ending", "purpose", "wanted"),
    [
        ("#por_Latn", "train", 0),
        ("#por_Latn", "validation", 1),
        ("@main#por_Latn:test", "train", 1),
        ("#eng_Latn", "train", 2),
        ("#eng_Latn:valid", "train", 3),
        ("/en#:train", "test", 2),
        ("#chat", "train", 4),
        ("#chat", "test", 5),
        ("/c#.txt", "train", 6),
    ],
)
def test_only_the_files_of_the_config_and_split_are_fetched(hub, declared, ending, purpose, wanted):
    assert read(SET + ending, purpose) == [PATHS[wanted]]
    assert len(hub.seen(r"GET .*/resolve/.*\.txt")) == 1


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("", "several configs, and no default .found: por_Latn, eng_Latn, chat, exam"),
        ("#ENG", "no config 'ENG'.*ana/web#eng_Latn"),
        ("#chat:dev", "no split 'dev' .found: train_sft, test_sft"),
        ("#exam", "no single train split.*#exam:test"),
    ],
)
def test_a_config_or_split_that_is_not_settled_is_refused(declared, ending, words):
    with pytest.raises(InputError, match=words):
        read(SET + ending)


def test_without_a_card_the_files_names_give_the_splits(hub, caplog):
    names = ["data/test-00000-of-00001.txt", "data/train-00000-of-00001.txt"]
    hub.repository("ana/web", "dataset").commit({name: name for name in names})
    assert (read(SET), read(f"{SET}#:test"), read(SET, "test")) == (names[1:], names[:1], names[:1])
    assert read(SET, None) == names and "trained on" not in caplog.text
    assert read(f"{SET}/data") == names and "they will be trained on. End the path with #:train" in caplog.text


def test_a_split_is_known_by_a_name_with_accents_and_settings_are_not_data(hub):
    hub.repository("ana/web", "dataset").commit({name: name for name in ("dados.csv", "validação.csv", "config.json")})
    assert (read(SET), read(SET, "validation")) == (["dados.csv"], ["validação.csv"])


def test_a_large_set_is_fetched_as_the_batches_need_it_and_resumes(hub, monkeypatch, tmp_path):
    monkeypatch.setattr(files, "WHOLE_DOWNLOAD_BYTES", 0)
    monkeypatch.setattr(corpus_module, "BLOCK_CHARS", 2000)
    monkeypatch.setenv("ALAMBIQUE_CACHE", str(tmp_path / "cache"))
    parts = {f"{seed}.jsonl": documents(40, seed) for seed in range(4)}
    repository = hub.repository("ana/web", "dataset")
    repository.commit({name: "\n".join(map(json.dumps, texts)) for name, texts in parts.items()})
    pinned = pin_data(SET)

    def batches(steps, position=None):
        corpus = Corpus("web", find_files(pinned), Reading())
        shards = Shards(corpus, split_off([corpus], [], 10).held_out, with_template(None), 64)
        with closing(Mixture({"web": Stream(shards, 0)}, [(0, {"web": 1})], 8)) as source:
            source.seek(position or {})
            return [tuple(inputs) for _ in range(steps) for inputs, _ in source.next_batch(0).rows], source.position()

    first, position = batches(1)
    assert len(hub.seen("GET .*/resolve/")) == 1
    unbroken, _ = batches(60)
    repository.commit({"0.jsonl": '"the branch moved"'})
    shutil.rmtree(tmp_path / "cache")
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert first + batches(59, position)[0] == unbroken
    blocks = Corpus("web", find_files(pinned), Reading()).blocks({})
    assert {document.text for block in blocks for document in block.documents} == set().union(*parts.values())
