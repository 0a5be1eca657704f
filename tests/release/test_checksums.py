import os
import shutil
import subprocess

import pytest

from alambique.errors import AlambiqueError, InputError
from alambique.release.checksums import verify, write_checksums
from tests.conftest import unavailable

NAMES = ["LICENSE", "README.md", "extras/ação 1.txt", "model.safetensors"]


@pytest.fixture
def release(tmp_path):
    folder = tmp_path / "release"
    (folder / "extras").mkdir(parents=True)
    for name in reversed(NAMES):
        (folder / name).write_bytes(name.encode())
    write_checksums(folder)
    return folder


def test_the_file_is_what_sha256sum_writes(release):
    if shutil.which("sha256sum") is None:
        unavailable("sha256sum is not on PATH")
    assert (release / "CHECKSUMS").read_bytes() == subprocess.check_output(["sha256sum", *NAMES], cwd=release)


def test_what_git_and_the_hub_add_is_ignored(release):
    for name in (".git/HEAD", ".gitattributes", ".cache/huggingface/x", "extras/.DS_Store"):
        (release / name).parent.mkdir(parents=True, exist_ok=True)
        (release / name).touch()
    assert verify(release) == NAMES


def test_a_snapshot_made_of_links_verifies(release, tmp_path):
    (release / "LICENSE").rename(tmp_path / "blob")
    (release / "LICENSE").symlink_to(tmp_path / "blob")
    assert verify(release) == NAMES


def test_every_fault_is_named_at_once(release, tmp_path):
    (release / "README.md").write_text("edited")
    (release / "LICENSE").unlink()
    (release / "model.safetensors").unlink()
    os.mkfifo(release / "model.safetensors")
    (release / ".env").touch()
    (release / "linked").symlink_to(tmp_path)
    faults = "changed: README.md, model.safetensors; missing: LICENSE; extra: .env, linked"
    with pytest.raises(AlambiqueError, match=faults) as raised:
        verify(release)
    assert raised.value.exit_code == 1


@pytest.mark.parametrize("name", ["../outside", "/outside", "a/../../b", "C:/x", "a\\..\\b", "a\x1b[2J", "LICENSE"])
def test_a_hostile_line_is_refused(release, name):
    with (release / "CHECKSUMS").open("a") as file:
        file.write(f"{'0' * 64}  {name}\n")
    with pytest.raises(AlambiqueError, match=r"line 5: .* Do not trust"):
        verify(release)


@pytest.mark.parametrize(("content", "message"), [(b"", "lists no file"), (b"\xff\xfe junk", "line 1")])
def test_a_damaged_list_fails(release, content, message):
    (release / "CHECKSUMS").write_bytes(content)
    with pytest.raises(AlambiqueError, match=message):
        verify(release)


@pytest.mark.parametrize(("name", "message"), [(".", "not a release"), ("absent", "no such folder")])
def test_another_folder_is_bad_input(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        verify(tmp_path / name)
