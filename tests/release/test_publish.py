import json
import logging
import random
import time
import traceback
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.utils._runtime import is_xet_available

from alambique.errors import AlambiqueError, InputError
from alambique.release.checksums import verify, write_checksums
from alambique.release.publish import check_can_publish, check_repo_name, publish
from tests.stand_in_hub import READ_TOKEN, WRITE_TOKEN, stand_in_hub  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:Use .content=:DeprecationWarning")  # the client's own LFS upload

REPO = "ana/adapter"
WEIGHTS = {"adapter_model.safetensors": b"small", "model.gguf": random.Random(0).randbytes(250_000)}


@pytest.fixture(autouse=True)
def waits(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    return slept


@pytest.fixture
def release(tmp_path_factory):
    def make(version="1.0.0", files=WEIGHTS):
        folder = tmp_path_factory.mktemp("release")
        (folder / "README.md").write_text(f"---\nlicense: apache-2.0\nversion: {version}\n---\n")
        for name, content in files.items():
            (folder / name).write_bytes(content)
        write_checksums(folder)
        return folder

    return make


def send(folder, repo=REPO, private=False, dry_run=False):
    return publish(folder, repo, private=private, dry_run=dry_run)


def test_a_release_goes_by_lfs_even_with_xet_installed_and_verifies_when_downloaded(hub, release):
    assert is_xet_available()
    result = json.loads(json.dumps(send(release())))
    assert result == {
        "repo": REPO,
        "tag": "v1.0.0",
        "commit": hub.repository(REPO).tags["v1.0.0"],
        "url": f"{hub.url}/{REPO}/tree/v1.0.0",
        "files": ["CHECKSUMS", "README.md", *WEIGHTS],
        "removed": [],
        "action": "published",
    }
    assert (len(hub.seen("/commit/")), len(hub.seen("PUT /lfs/")), hub.seen("xet")) == (1, 1 + 3, [])
    assert is_xet_available()
    assert verify(Path(snapshot_download(REPO, revision="v1.0.0"))) == ["README.md", *WEIGHTS]


def test_the_next_release_removes_stale_files_but_not_strangers(hub, release, caplog):
    first = send(release())
    repository = hub.repository(REPO)
    repository.commit(repository.files() | {"logo.png": b"png"})
    second = send(release("1.1.0", {"adapter_model.safetensors": b"newer"}))
    assert second["removed"] == ["model.gguf"]
    assert set(repository.files("v1.1.0")) == {".gitattributes", "logo.png", *second["files"]}
    assert "logo.png" in caplog.text

    hub.requests.clear()
    assert send(release()) == first | {"action": "unchanged"}
    assert not hub.seen("POST|PUT")


def test_the_same_version_with_other_bytes_is_refused(hub, release):
    send(release())
    hub.requests.clear()
    with pytest.raises(AlambiqueError, match=r"v1.0.0 with other bytes.*adapter_model"):
        send(release(files=WEIGHTS | {"adapter_model.safetensors": b"SMALL"}))
    assert not hub.seen("POST|PUT")


def test_an_older_version_warns_that_main_goes_back(release, caplog):
    send(release("2.0.0"))
    send(release("1.0.0"))
    assert "main branch will hold v1.0.0" in caplog.text


def test_a_run_cut_off_before_its_tag_is_completed(hub, release):
    hub.fail("/tag/", 500, times=6)
    with pytest.raises(AlambiqueError, match=r"HTTP 500.*again later"):
        send(release())
    assert send(release(), dry_run=True)["action"] == "would tag"
    assert send(release())["action"] == "tagged"
    assert len(hub.seen("/commit/")) == 1


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("step", ["GET", "/create", "/refs", "/validate-yaml", "/batch", "PUT", "/commit/", "/tag/"])
def test_a_server_error_at_any_step_still_gives_one_commit(hub, release, step, after):
    hub.fail(step, 502, after=after)
    assert send(release())["action"] == "published"
    assert not hub.faults
    assert len(hub.repository(REPO).commits) == 2  # the repository's first, and ours
    assert hub.repository(REPO).files("v1.0.0").items() >= WEIGHTS.items()


@pytest.mark.parametrize("headers", [{"Retry-After": "42"}, {"RateLimit": '"api";r=0;t=42'}])
def test_a_rate_limit_is_waited_out(hub, release, waits, headers):
    hub.fail("/commit/", 429, headers=headers)
    assert send(release())["action"] == "published"
    assert waits == [42]


def test_a_long_rate_limit_is_reported_instead(hub, release, waits):
    hub.fail("/commit/", 429, headers={"Retry-After": "3600"})
    with pytest.raises(AlambiqueError, match=r"limiting requests.*in 3600 s"):
        send(release())
    assert not waits


def test_a_hub_that_is_down_fails_after_backing_off(hub, release, waits):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(AlambiqueError, match="not answering"):
        send(release())
    assert waits == [1, 2, 4, 8, 16]


@pytest.mark.parametrize(
    ("token", "message"),
    [("", "No Hub token"), ("hf_secret", "401"), ("hf_secret é", "a space"), (READ_TOKEN, "may not write to ana/")],
)
def test_a_bad_token_is_explained_at_once_and_never_shown(release, monkeypatch, caplog, capfd, waits, token, message):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match=message) as raised:
        send(release())
    shown = "".join([*traceback.format_exception(raised.value), caplog.text, *capfd.readouterr()])
    assert "hf_secret" not in shown and READ_TOKEN not in shown
    assert not waits


def test_a_token_echoed_by_the_server_is_hidden(hub, release):
    hub.fail("/commit/", 400, headers={"X-Error-Message": f"bad header: Bearer {WRITE_TOKEN}"})
    with pytest.raises(AlambiqueError, match=r"Bearer \*\*\*"):
        send(release())


def test_a_file_that_the_hub_ignored_is_not_tagged(hub, release):
    hub.repository(REPO).commit({".gitignore": "model.gguf"})
    with pytest.raises(AlambiqueError, match=r"did not take model\.gguf"):
        send(release())
    assert not hub.repository(REPO).tags


def test_private_files_never_reach_a_public_repository(hub, release):
    send(release(), private=True)
    assert hub.repository(REPO).private
    hub.repository(REPO).private = False
    with pytest.raises(InputError, match="is public"):
        send(release("1.1.0"), private=True)


def test_a_dry_run_writes_nothing(hub, release, monkeypatch):
    assert send(release(), dry_run=True)["action"] == "would publish"
    assert not hub.repositories
    send(release())
    hub.requests.clear()
    assert send(release("1.1.0", {}), dry_run=True)["removed"] == list(WEIGHTS)
    monkeypatch.delenv("HF_TOKEN")
    assert send(release("1.1.0"), dry_run=True)["commit"] is None
    assert not hub.seen("POST|PUT")


def test_a_damaged_or_unversioned_release_is_never_sent(hub, release):
    (folder := release()).joinpath("model.gguf").write_bytes(b"cut")
    with pytest.raises(AlambiqueError, match=r"changed: model\.gguf"):
        send(folder)
    with pytest.raises(InputError, match="not a semantic version"):
        send(release("1.0"))
    assert not hub.requests


def test_what_publish_would_refuse_can_be_known_before_training(release, monkeypatch):
    check_can_publish(REPO, "1.0.0", private=False)
    send(release())
    with pytest.raises(InputError, match=r"already has v1\.0\.0"):
        check_can_publish(REPO, "1.0.0", private=False)
    with pytest.raises(InputError, match="not to bia/adapter"):
        check_can_publish("bia/adapter", "1.0.0", private=False)
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    with pytest.raises(InputError, match="read-only"):
        check_can_publish(REPO, "1.1.0", private=False)


@pytest.mark.parametrize("repo", ["name", "a/b/c", "a/", "a/b c", "a/b\n", "a/ç", "a/b--c", "a/b.git", "a/${{x}}"])
def test_a_repository_name_is_checked(repo):
    with pytest.raises(InputError, match="OWNER/NAME"):
        check_repo_name(repo)
