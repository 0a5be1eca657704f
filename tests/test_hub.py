import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download

from alambique.data.files.finding import find_files, pin_data
from alambique.errors import InputError
from alambique.hub import fetch_model, missing_bytes, pin_model
from tests.stand_in_hub import READ_TOKEN, stand_in_hub  # noqa: F401

MODEL = "ana/base"
DESCRIPTION = ["LICENSE.txt", "NOTICE", "README.md", "chat_template.jinja", "config.json", "tokenizer.json"]
UNWANTED = ["pytorch_model.bin", "modeling.py", "tokenizer.pkl", "onnx/config.json", "consolidated.safetensors"]
DATA = ["a.jsonl", "pt/b.jsonl", "pt/deep/c.jsonl.gz", "pt-br/d [1].jsonl"]
NOT_DATA = ["README.md", "pt/readme.md", ".hidden/e.jsonl", "pt/.f.jsonl", "load.py", "dataset_infos.json"]


@pytest.fixture
def commit(hub):
    return hub.repository(MODEL).commit(
        {name: name for name in DESCRIPTION + UNWANTED} | {"model.safetensors": "w" * 5000}
    )


@pytest.fixture
def corpus(hub):
    return hub.repository("ana/corpus", "dataset").commit({name: name for name in DATA + NOT_DATA})


def names(folder):
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def test_a_pin_outlives_the_branch_that_it_came_from(hub, commit):
    hub.repository(MODEL).tags["v1"] = commit
    assert pin_model(MODEL, None) == commit
    moved = hub.repository(MODEL).commit({"config.json": "new"})
    assert (pin_model(MODEL, "main"), pin_model(MODEL, "v1")) == (moved, commit)
    assert (fetch_model(MODEL, commit, weights=False) / "config.json").read_text() == "config.json"


def test_a_full_commit_needs_no_network(hub):
    assert pin_model(MODEL, "AB" * 20) == "ab" * 20
    assert not hub.requests


def test_only_what_we_read_is_fetched_and_only_once(hub, commit):
    assert names(fetch_model(MODEL, commit, weights=False)) == DESCRIPTION
    assert missing_bytes(MODEL, commit) == 5000
    folder = fetch_model(MODEL, commit, weights=True)
    assert names(folder) == sorted([*DESCRIPTION, "model.safetensors"])
    hub.requests.clear()
    assert (fetch_model(MODEL, commit, weights=True), missing_bytes(MODEL, commit)) == (folder, 0)
    assert not hub.requests


@pytest.mark.parametrize("outage", ["offline", "503", "closed"])
def test_without_the_hub_the_last_pin_is_used_with_a_warning(hub, commit, outage, monkeypatch, caplog):
    pin_model(MODEL, None)
    if outage == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif outage == "503":
        hub.fail("", 503, times=9)
    else:
        hub.shutdown()
        hub.server_close()
    assert pin_model(MODEL, None) == commit
    assert "cannot be reached" in caplog.text
    with pytest.raises(InputError, match="not in the cache"):
        pin_model(MODEL, "other")
    with pytest.raises(InputError, match="not in the cache"):
        fetch_model(MODEL, commit, weights=True)


def test_a_cache_filled_by_another_tool_serves_offline(hub, commit, monkeypatch):
    for name in ("config.json", "model.safetensors"):
        hf_hub_download(MODEL, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert names(fetch_model(MODEL, pin_model(MODEL, None), weights=True)) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("ana/bsae", None, "no such model"),
        ("a/b/c", None, "OWNER/NAME"),
        (MODEL, "mian", "no branch, tag or commit 'mian'"),
        (MODEL, "../../x", "not a branch"),
    ],
)
def test_mistakes_get_one_line(commit, name, revision, message):
    with pytest.raises(InputError, match=message) as raised:
        pin_model(name, revision)
    assert "\n" not in str(raised.value)


def test_a_gated_model_asks_for_a_token(hub, commit, monkeypatch):
    hub.repository(MODEL).gated = True
    with pytest.raises(InputError, match=r"gated.*HF_TOKEN"):
        fetch_model(MODEL, commit, weights=False)
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    assert names(fetch_model(MODEL, commit, weights=False)) == DESCRIPTION


def test_pickled_weights_are_refused(hub):
    commit = hub.repository(MODEL).commit({"config.json": "{}", "pytorch_model.bin": "pickle"})
    with pytest.raises(InputError, match="no safetensors"):
        fetch_model(MODEL, commit, weights=True)


def test_a_full_disk_is_noticed_before_downloading(hub, commit, corpus, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(InputError, match=r"needs 5\.1 kB of disk"):
        fetch_model(MODEL, commit, weights=True)
    with pytest.raises(InputError, match="HF_HUB_CACHE"):
        find_files("hf://datasets/ana/corpus")
    assert not hub.seen("/resolve/(?!.*README)")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("", DATA),
        ("/pt/", DATA[1:3]),
        ("/*.jsonl", DATA[:1]),
        ("/**/*.jsonl", [DATA[0], DATA[1], DATA[3]]),
        ("/pt*", DATA[1:]),
        ("/pt-br/d [1].jsonl", DATA[3:]),
    ],
)
def test_a_data_set_is_a_file_a_folder_or_a_glob(hub, corpus, path, expected):
    pinned = pin_data(f"hf://datasets/ana/corpus{path}")
    assert pinned == f"hf://datasets/ana/corpus@{corpus}{path.rstrip('/')}"
    hub.repository("ana/corpus", "dataset").commit({"a.jsonl": "the branch moved"})
    assert [file.path.read_text() for file in find_files(pinned)] == sorted(expected)
    hub.requests.clear()
    find_files(pinned)
    assert not hub.requests


@pytest.mark.parametrize("revision", ["refs/convert/parquet", "refs%2Fconvert%2Fparquet"])
def test_a_revision_may_hold_slashes(hub, revision):
    commit = hub.repository("ana/corpus", "dataset").commit({"pt/0.parquet": "x"}, "refs/convert/parquet")
    assert pin_data(f"hf://datasets/ana/corpus@{revision}/pt") == f"hf://datasets/ana/corpus@{commit}/pt"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("hf://ana/corpus", "Write hf://datasets/OWNER"),
        ("hf://datasets/ana/other", "no such dataset"),
        ("hf://datasets/ana/corpus/en", "nothing matches.*pt-br"),
        ("hf://datasets/ana/corpus/load.py", "no file ends in .txt"),
    ],
)
def test_a_wrong_data_set_is_named(corpus, spec, message):
    with pytest.raises(InputError, match=message):
        find_files(spec)
