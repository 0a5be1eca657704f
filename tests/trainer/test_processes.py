"""Two real processes over gloo, on loopback."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.commands import alambique, log_of, sets, start, summary_of, wait_for_step
from tests.corpora import documents, write_rows

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


TORCHRUN = "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port"
ACCELERATE = "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port"


def launch(launcher, *arguments):
    command = [sys.executable, "-m", *launcher.split(), free_port(), "-m", "alambique", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, env=os.environ | LOOPBACK)
    assert done.returncode == 0, done.stderr
    return done


def two_machines(*arguments):
    """Started one by one, as a launcher on each machine would, so that a test can signal just one."""
    shared = os.environ | LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    return [start(*arguments, env=shared | {"RANK": str(rank), "LOCAL_RANK": "0"}) for rank in range(2)]


def assert_same_losses(first, second, steps=None):
    for key in ("loss", "valid_loss"):
        ours, theirs = ([line[key] for line in log_of(run)[:steps] if key in line] for run in (first, second))
        assert ours == pytest.approx(theirs, rel=2e-3)


def test_two_processes_take_up_one_processs_run_with_the_same_losses(tmp_path, tiny_recipe, corpus):
    command = "train", tiny_recipe, "--data", corpus, "--steps", 12, *sets("train.batch=5", "train.micro_batch=2")
    alambique(*command, "--out", tmp_path / "one")
    alambique(*command, "--out", tmp_path / "two", "--pause-after", 1e-6, expect=75)
    assert launch(ACCELERATE, *command, "--out", tmp_path / "two").stdout.count("Finished") == 1
    assert summary_of(tmp_path / "two")["choices"]["processes"] == 2
    assert_same_losses(tmp_path / "one", tmp_path / "two")


def test_an_adapter_distils_from_a_cache_with_fewer_rows_than_processes(tmp_path, tiny_recipe, trained):
    pairs = [{"prompt": text[:20], "completion": text[20:]} for text in documents(30, 3, sentences=1)]
    command = "train", tiny_recipe, "--data", write_rows(tmp_path / "a.jsonl", pairs), "--base", trained
    command += "--teacher", trained, *sets("train.batch=1", "lora.dropout=0", "distill.cache=true")
    launch(TORCHRUN, *command, "--out", tmp_path / "two")
    alambique(*command, "--out", tmp_path / "one")
    assert_same_losses(tmp_path / "one", tmp_path / "two")


def test_a_signal_to_one_process_pauses_both_and_they_end_a_clock_budget_together(tmp_path, tiny_recipe, corpus):
    run = tmp_path / "run"
    command = "train", tiny_recipe, "--data", corpus, "--minutes", 0.6, "--out", run, *sets("train.micro_batch=1")
    processes = two_machines(*command)
    wait_for_step(run, 1, processes[0])
    processes[1].send_signal(signal.SIGTERM)
    errors = [process.communicate(timeout=60)[1] for process in processes]
    assert [process.returncode for process in processes] == [75, 75], errors
    launch(TORCHRUN, *command)
    assert [line["step"] for line in log_of(run)] == list(range(1, summary_of(run)["steps"] + 1))
