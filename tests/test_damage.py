"""Damage each stored file in each way. Every command gives the undamaged result, or fails and names that file.

By default the commands take turns, so that each file meets each damage and each command. With DAMAGE_SEED=N in the
environment, every combination is tried, at other places in the files.
"""

import io
import json
import os
import random
import shutil
from contextlib import redirect_stderr, redirect_stdout

import pytest

from alambique.cli.main import run as run_command
from alambique.digests import DamagedError
from alambique.files import sha256_file
from alambique.models.checking import check_downloaded
from tests.commands import alambique, log_of, refused, sets, weights_of
from tests.corpora import TINY_RECIPE, documents, write_rows
from tests.encoders import requests

SEED = os.environ.get("DAMAGE_SEED")
GATE = '[[gates]]\nname = "loose"\ntask = "text"\ndata = "held.jsonl"\nat_most = 99\n'
PAUSE = "--pause-after", 1e-6
OPTIONAL = ("log.jsonl", "scores.json")  # If these are deleted, a release does without them in its RECORDS.
RECORDS = ("log.jsonl", "README.md", "CHECKSUMS")


def damages(content, rng):
    """Yield each kind of damage with what it leaves of the file, which is None if it is deleted."""
    place = rng.randrange(len(content))
    yield "cut short", content[:place]
    yield "zeroed", content[:place] + bytes(len(content[place : place + 4096])) + content[place + 4096 :]
    yield "flipped", content[:place] + bytes([content[place] ^ 1 << rng.randrange(8)]) + content[place + 1 :]
    yield "emptied", b""
    yield "deleted", None


def files_in(folder):
    return {file: file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}


def attempt(arguments, result):
    """Run a command, and return its exit code, its messages, and `result` of its output if it succeeded."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = run_command([str(argument) for argument in arguments])
    return code, err.getvalue(), None if code else result(out.getvalue())


def assert_survives(work, folder, commands):
    """Try the commands on the damaged files of `folder`. All that they write is in `work`, which is put back."""
    whole, rng, faults = files_in(work), random.Random(int(SEED or 0)), []

    def restore():
        shutil.rmtree(work)
        for file, content in whole.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)

    targets = [file for file, content in whole.items() if content and file.is_relative_to(folder)]
    assert len(targets) >= 3
    for turn, (arguments, result) in enumerate(commands):
        restore()
        code, err, expected = attempt(arguments, result)
        assert code == 0, err
        for index, file in enumerate(targets):
            cases = list(damages(whole[file], rng))
            for kind, content in cases if SEED else cases[(index + turn) % len(commands) :: len(commands)]:
                restore()
                file.unlink() if content is None else file.write_bytes(content)
                code, err, found = attempt(arguments, result)
                same = found == expected
                if kind == "deleted" and file.name in OPTIONAL and isinstance(found, dict):
                    same = all(found[each] == expected[each] for each in expected if each.name not in RECORDS)
                if not (same if code == 0 else code in (1, 2) and file.name in err.splitlines()[-1]):
                    faults.append(f"{arguments[0]}, {file.relative_to(work)} {kind}: exit {code}, {err[-300:]}")
    assert not faults, "\n".join(faults)


def releasing(model, work, *more):
    return ("release", model, "--version", "1.0.0", "--out", work / "out", *more), lambda _: files_in(work / "out")


def generating(model):
    return ("generate", model, "A menina", "--max-tokens", 3, "--seed", 1), str


@pytest.fixture
def work(tmp_path):
    return tmp_path / "work"


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "a.jsonl", documents(8))


def test_a_finished_run(tmp_path, work, data):
    run, held = work / "run", write_rows(tmp_path / "held.jsonl", documents(1, seed=4))
    (tmp_path / "gated.toml").write_text(TINY_RECIPE + GATE, encoding="utf-8")
    train = "train", tmp_path / "gated.toml", "--data", data, "--steps", 2, "--out", run
    alambique(*train)
    alambique("eval", run, "--text", held, "--save")
    scoring = ("eval", run, "--text", held, "--json"), lambda out: json.loads(out)["results"][0]["bpb"]
    assert_survives(work, run, [(train, str), scoring, releasing(run, work, "--format", "transformers")])


def test_an_adapters_run(work, data, tiny_recipe, trained):
    run = work / "run"
    alambique("train", tiny_recipe, "--base", trained, "--data", data, "--steps", 2, *sets("lora.rank=2"), "--out", run)
    assert_survives(work, run / "model", [generating(run)])


def test_a_decision_run(tmp_path, work, bert):
    run, rows = work / "run", [{"text": text, "label": label} for text, label in requests(12)]
    data = write_rows(tmp_path / "a.jsonl", rows)
    alambique("train", "dinah-mini", "--base", bert, "--data", data, "--steps", 1, "--out", run)
    assert_survives(work, run / "model", [(("decide", run, "--state", "some jazz", "--json"), str)])


def test_a_paused_run(work, data, tiny_recipe):
    run = work / "run"
    train = "train", tiny_recipe, "--data", data, "--steps", 2, "--out", run
    alambique(*train, *PAUSE, expect=75)
    assert_survives(work, run, [(train, lambda _: (weights_of(run), log_of(run)[-1]["loss"]))])


def test_the_cache(work, data, tiny_recipe, trained, monkeypatch):
    def training(name, *more):
        return ("train", tiny_recipe, "--data", data, "--steps", 1, *more, "--out", work / name), (
            lambda _: weights_of(work / name)
        )

    commands = [training("plain"), training("taught", "--teacher", trained, *sets("distill.cache=true"))]
    alambique(*commands[0][0])  # This loads the kernels, whose damage tests/kernels/test_fast.py covers.
    shutil.rmtree(work)
    monkeypatch.setenv("ALAMBIQUE_CACHE", str(work / "cache"))
    for arguments, _ in commands:
        alambique(*arguments)
        shutil.rmtree(arguments[-1])
    assert {"shards", "teachers", "tokenizers"} <= {folder.name for folder in (work / "cache").iterdir()}
    assert_survives(work, work / "cache", commands)


def test_a_release(work, trained):
    release = work / "release"
    alambique("release", trained, "--version", "1.0.0", "--format", "transformers", "--out", release)
    assert_survives(work, release, [(("verify", release), str), generating(release)])


def test_an_edited_recipe_is_not_put_on_a_card(tmp_path, trained):
    recipe = shutil.copytree(trained, tmp_path / "run") / "recipe.toml"
    recipe.write_bytes(recipe.read_bytes().replace(b"muon_lr = 0.02", b"muon_lr = 0.5"))
    assert "muon_lr was 0.02 and is now 0.5" in refused(*releasing(recipe.parent, tmp_path)[0])


def test_a_log_that_an_editor_saved_resumes_whole(tmp_path, data, tiny_recipe):
    train = "train", tiny_recipe, "--data", data, "--steps", 3, "--out", tmp_path / "run"
    alambique(*train, *PAUSE, expect=75)
    log = tmp_path / "run" / "log.jsonl"
    log.write_bytes(b"\r\n" + log.read_bytes().replace(b"\n", b"\r\n"))
    alambique(*train)
    assert [json.loads(line)["step"] for line in log.read_bytes().splitlines() if line] == [1, 2, 3]


def test_a_deleted_model_is_written_again_from_the_checkpoint(tmp_path, data, tiny_recipe):
    run = tmp_path / "run"
    train = "train", tiny_recipe, "--data", data, "--steps", 2, "--out", run
    alambique(*train)
    model = files_in(run / "model")
    shutil.rmtree(run / "model")
    alambique(*train)
    assert files_in(run / "model") == model


def test_damaged_weights_in_the_hubs_cache_are_refused(tmp_path):
    (blob := tmp_path / "blob").write_bytes(b"weights")
    blob = blob.rename(tmp_path / sha256_file(blob))
    (tmp_path / "model.safetensors").symlink_to(blob.name)
    check_downloaded(tmp_path)
    blob.write_bytes(b"weigh\0\0")
    with pytest.raises(DamagedError, match=blob.name):
        check_downloaded(tmp_path)
