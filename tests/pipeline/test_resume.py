"""No run is ever lost: every way of stopping, then the same command again."""

import itertools
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from alambique.data.rows import corpus as corpus_module
from alambique.pipeline import lm, opening
from alambique.recipes import builtin
from alambique.runs.folder import RunFolder
from alambique.runs.signals import Pause
from alambique.runs.state import State
from alambique.trainer.loop import Trainer
from tests.commands import alambique, log_of, refused, sets, summary_of, weights_of
from tests.corpora import TINY_RECIPE, documents, write_rows
from tests.decide.conftest import intents, mini, modernbert, train  # noqa: F401 (fixtures)
from tests.encoders import TOPICS, requests

PAUSE = "--pause-after", 1e-6  # The run pauses after one step.
HOLDING = """
import os, sys
from alambique.cli.main import main
from alambique.trainer.loop import Trainer

(step, arrived, released), take_step = (int(sys.argv.pop(1)) for _ in range(3)), Trainer._step

def held_step(trainer):
    if trainer.state.step == step:
        os.write(arrived, b".")
        os.read(released, 1)
    take_step(trainer)

Trainer._step = held_step
main()
"""


@contextmanager
def held_after(step, *arguments, **options):
    """Start a command in its own process, and keep it waiting after `step` until the block ends."""
    (arrival, arrived), (released, release) = os.pipe(), os.pipe()
    command = [sys.executable, "-c", HOLDING, *map(str, (step, arrived, released, *arguments))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "pass_fds": (arrived, released)}
    process = subprocess.Popen(command, encoding="utf-8", **pipes, **options)
    os.close(arrived)
    os.close(released)
    try:
        assert os.read(arrival, 1), process.communicate()
        yield process
    finally:
        os.close(arrival)
        os.close(release)


def without_time(log):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in log]


def assert_same_run(first, second):
    assert weights_of(first) == weights_of(second)
    assert without_time(log_of(first)) == without_time(log_of(second))


def language_command(request, folder, weights, loss):
    recipe, trained = map(request.getfixturevalue, ("tiny_recipe", "trained"))
    data = write_rows(folder / "a.jsonl", documents(5, seed=9))  # so small that steps cross epochs
    command = ["train", recipe, "--data", data, *([] if weights == "fresh" else ["--base", trained])]
    return command + (
        [] if loss == "ce" else ["--teacher", trained, *sets(f"distill.cache={str(loss == 'cached').lower()}")]
    )


def decision_command(request, folder, weights, loss):
    """An adapter goes on ModernBERT with joint attention, and every weight on BERT with separate."""
    recipe, base = ("dinah-0", "modernbert") if weights == "lora" else ("dinah-mini", "bert")
    rows = [
        {"state": text, "options": [*TOPICS], "label": label, "probabilities": [1, 2, 3, 4]}
        for text, label in requests(10)
    ]
    command = ["train", recipe, "--base", request.getfixturevalue(base), "--data", write_rows(folder / "a.jsonl", rows)]
    command += sets("train.batch=4", "train.device=cpu", "optimizer.adamw_lr=0.002")
    command += ["--teacher", request.getfixturevalue("mini")] if "live" in loss else []
    return command + (sets("distill.temperature=2") if "stored" in loss else [])


@pytest.mark.parametrize(
    ("weights", "loss", "optimizer"),
    [
        *itertools.product(["fresh", "base", "lora", "lora-int8"], ["ce", "live", "cached"], ["muon", "adamw"]),
        *itertools.product(["base", "lora"], ["decision", "decision-live", "decision-stored"], ["muon", "adamw"]),
    ],
)
def test_every_combination_trains_and_resumes_bit_for_bit(request, tmp_path, monkeypatch, weights, loss, optimizer):
    command = (decision_command if "decision" in loss else language_command)(request, tmp_path, weights, loss)
    command += ["--steps", 6, *sets(f"optimizer.name={optimizer}", "train.precision=auto", "train.valid_steps=2")]
    command += sets(f"lora.frozen={'int8' if 'int8' in weights else 'exact'}") if "lora" in weights else []
    alambique(*command, "--out", tmp_path / "whole")
    monkeypatch.setenv("ALAMBIQUE_CACHE", str(tmp_path / "another cache"))
    for _ in range(2):
        alambique(*command, *PAUSE, "--out", tmp_path / "cut", expect=75)
    alambique(*command, "--out", tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    log = log_of(tmp_path / "cut")
    assert [line["step"] for line in log] == [1, 2, 3, 4, 5, 6] and len({line["valid_loss"] for line in log[1::2]}) == 3
    assert State.read(RunFolder(tmp_path / "cut").checkpoint_file).position["corpus"]["epoch"] > 0


def test_signals_a_kill_and_a_full_disk_lose_nothing(tmp_path, tiny_recipe, corpus):
    run = tmp_path / "cut"
    command = "train", tiny_recipe, "--data", corpus, "--steps", 24, *sets("train.checkpoint_steps=4")
    alambique(*command, "--out", tmp_path / "whole")
    for step, number, code, saved in (
        (3, signal.SIGINT, 75, 3),
        (10, signal.SIGKILL, -9, 8),
        (14, signal.SIGTERM, 75, 14),
    ):
        with held_after(step, *command, "--out", run) as process:
            assert "in use by another process" in refused(*command, "--out", run)
            process.send_signal(number)
        _, err = process.communicate()
        assert process.returncode == code and "Traceback" not in err
        assert (summary_of(run)["steps"], len(log_of(run))) == (saved, step)
    checkpoint = RunFolder(run).checkpoint_file.read_bytes()

    def with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(checkpoint) // 2,) * 2)

    with held_after(14, *command, "--out", run, preexec_fn=with_little_room) as process:
        pass
    _, err = process.communicate()
    assert process.returncode == 1 and "Traceback" not in err
    assert RunFolder(run).checkpoint_file.read_bytes() == checkpoint
    alambique(*command, "--out", run)
    assert_same_run(tmp_path / "whole", run)


def test_a_closed_terminal_pauses_and_a_closed_pipe_or_nohup_stops_nothing(tmp_path, tiny_recipe, corpus):
    run = tmp_path / "run"
    command = "train", tiny_recipe, "--data", corpus, "--steps", 20, *sets("train.valid_steps=4"), "--out", run
    window, terminal = pty.openpty()

    def in_a_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
        os.close(window)
        os.login_tty(terminal)

    with held_after(5, *command, preexec_fn=in_a_terminal) as process:
        os.close(terminal)
        os.close(window)
    process.communicate()
    assert summary_of(run)["status"] == "paused" and summary_of(run)["steps"] == len(log_of(run)) == 5

    with held_after(7, *command, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)) as process:
        process.stderr.close()
        process.send_signal(signal.SIGHUP)
    with process.stdout:
        assert process.wait() == 0 and summary_of(run)["steps"] == 20


def test_a_pause_inside_validation_validates_that_step_again(tmp_path, monkeypatch, tiny_recipe, corpus):
    command = "train", tiny_recipe, "--data", corpus, *sets("train.valid_steps=4", "train.keep=best")
    alambique(*command, "--out", tmp_path / "whole")

    def interrupted(_):
        raise Pause

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_validate", interrupted)
        alambique(*command, "--out", tmp_path / "cut", expect=75)
    assert len(log_of(tmp_path / "cut")) == 4
    alambique(*command, "--out", tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_what_may_and_may_not_change(tmp_path, tiny_recipe, trained):
    data = write_rows(tmp_path / "data" / "a.jsonl", documents(30))
    command = "train", tiny_recipe, "--out", tmp_path / "run", "--data"
    alambique(*command, data.parent, *PAUSE, expect=75)
    assert "optimizer.muon_lr was 0.02 and is now 0.01" in refused(
        *command, data.parent, *sets("optimizer.muon_lr=0.01")
    )
    assert "budget.steps was 8 and is now 9" in refused(*command, data.parent, "--steps", 9)
    assert "[distill] was off" in refused(*command, data.parent, "--teacher", trained)
    moved = shutil.copytree(data.parent, tmp_path / "moved")
    write_rows(data, documents(31))
    assert "a.jsonl has changed" in refused(*command, data.parent)
    alambique(*command, moved, *sets("train.micro_batch=1", "train.checkpoint_steps=2"))
    before = (tmp_path / "run" / "summary.json").read_bytes()
    assert "already ended" in alambique(*command, moved).err
    assert (tmp_path / "run" / "summary.json").read_bytes() == before


def test_a_retuned_built_in_recipe_strands_nobody(tmp_path, monkeypatch, corpus):
    for module in (builtin, opening):
        monkeypatch.setattr(module, "FOLDER", tmp_path)
    (tmp_path / "tiny.toml").write_text(TINY_RECIPE)
    command = "train", "tiny", "--data", corpus, "--seed", 3, "--out"
    alambique(*command, tmp_path / "whole")
    alambique(*command, tmp_path / "cut", *PAUSE, expect=75)
    (tmp_path / "tiny.toml").write_text(TINY_RECIPE.replace("batch = 4", "batch = 6"))
    assert "train.seed was 3" in refused(*command, tmp_path / "cut", "--seed", 4)
    alambique(*command, tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_other_files_are_never_overwritten(tmp_path, tiny_recipe, corpus):
    (tmp_path / "summary.json").write_text('{"mine": true}')
    assert "holds other files" in refused("train", tiny_recipe, "--data", corpus, "--out", tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["summary.json"]


def test_a_bad_row_met_late_saves_the_run_and_fixing_it_resumes(tmp_path, monkeypatch, tiny_recipe):
    monkeypatch.setattr(corpus_module, "BLOCK_CHARS", 3000)
    monkeypatch.setattr(lm, "SNIFFED_ROWS", 10)
    texts = documents(100, seed=5)
    data = write_rows(tmp_path / "data" / "a.jsonl", [*texts[:80], {"texto_errado": "x"}, *texts[80:]])
    other = write_rows(tmp_path / "data" / "b.jsonl", documents(3, seed=6))
    command = "train", tiny_recipe, "--data", data.parent, "--steps", 90, "--out", tmp_path / "run"
    assert "a.jsonl, line 81" in refused(*command)
    stopped = summary_of(tmp_path / "run")
    assert stopped["status"] == "stopped" and stopped["steps"] > 0
    write_rows(data, texts)
    write_rows(other, documents(4, seed=6))
    assert "b.jsonl has changed" in refused(*command)
    write_rows(other, documents(3, seed=6))
    assert f"Resuming after step {stopped['steps']}" in alambique(*command).err
    assert [line["step"] for line in log_of(tmp_path / "run")] == list(range(1, 91))
