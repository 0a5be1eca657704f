"""What a call does to the process that makes it."""

import csv
import itertools
import logging
import os
import random
import shutil
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch._dynamo  # noqa: F401 (Its import sets an environment variable, and any torch optimizer imports it.)
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers.utils import logging as transformers_logging

from alambique.api import evaluate, load, release, train
from alambique.errors import AlambiqueError
from alambique.trainer.distributed import own_accelerate_state
from tests.commands import log_of, start, summary_of, weights_of
from tests.corpora import write_rows
from tests.encoders import requests

ADAPTER = {"lora.rank": 2, "lora.dropout": 0.1, "data.context": 32, "data.valid_tokens": 100, "train.precision": "fp32"}


def process_state():
    logger = logging.getLogger("alambique")
    return {
        "torch's generator": torch.get_rng_state().tolist(),
        "numpy's generator": np.random.get_state()[1].tolist() + list(np.random.get_state()[2:]),
        "Python's generator": random.getstate(),
        "torch's settings": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "transformers' logging": (transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()),
        "our logging": (logger.level, logger.propagate, list(logger.handlers), list(logging.root.handlers)),
        "csv's limit": csv.field_size_limit(),
        "accelerate": (dict(AcceleratorState._shared_state), dict(PartialState._shared_state)),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "environment": dict(os.environ),
        "folder": os.getcwd(),
    }


@contextmanager
def leaves_no_trace():
    before, threads = process_state(), set(threading.enumerate())
    yield
    after = process_state()
    assert [name for name in before if after[name] != before[name]] == []
    for thread in set(threading.enumerate()) - threads:
        thread.join(2)  # transformers shuts its loading threads down without waiting for them.
    assert set(threading.enumerate()) <= threads


@pytest.fixture
def callers_settings():
    """Set the process up as a caller might have, so that going back to the defaults would not pass."""
    limit, verbosity = csv.field_size_limit(54_321), transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_info()
    with own_accelerate_state():
        Accelerator(cpu=True, mixed_precision="bf16")
        yield
    csv.field_size_limit(limit)
    transformers_logging.set_verbosity(verbosity)


@pytest.fixture
def labelled(tmp_path):
    return write_rows(tmp_path / "intents.jsonl", [{"text": text, "label": label} for text, label in requests(16)])


def test_calls_on_a_language_model_leave_no_trace(callers_settings, tmp_path, tiny_recipe, corpus):
    with leaves_no_trace():
        base = train(tiny_recipe, data=corpus, out=tmp_path / "base", steps=2)
    with leaves_no_trace():
        tuned = train("smollm2-135m-lora", base=base, data=corpus, out=tmp_path / "tuned", steps=2, overrides=ADAPTER)
    with leaves_no_trace():
        evaluate(tuned, text=corpus, limit=10, against=base)
    with leaves_no_trace():
        load(tuned).generate(["A"], max_tokens=2)
    with leaves_no_trace():
        release(tuned, version="1.0.0", out=tmp_path / "release", format=["transformers", "gguf"])


def test_calls_on_a_decision_model_leave_no_trace(callers_settings, tmp_path, bert, labelled):
    with leaves_no_trace():
        run = train("dinah-mini", base=bert, data=labelled, out=tmp_path / "run", steps=2)
    with leaves_no_trace():
        evaluate(run, decisions=labelled)
    with leaves_no_trace():
        load(run).decide(["some jazz"])
    with leaves_no_trace():
        release(run, version="1.0.0", out=tmp_path / "release", format="transformers")


def test_divergence_raises_with_the_summary_and_leaves_no_trace(tmp_path, tiny_recipe, corpus):
    with leaves_no_trace(), pytest.raises(AlambiqueError, match="diverged") as caught:
        train(tiny_recipe, data=corpus, out=tmp_path, overrides={"optimizer.adamw_lr": 1e30})
    assert caught.value.result["status"] == "diverged"


def test_ctrl_c_saves_then_raises_and_the_same_call_resumes(tmp_path, tiny_recipe, corpus):
    settings = {"data": corpus, "overrides": {"optimizer.name": "adamw"}}
    steps = itertools.count(1)
    hook = register_optimizer_step_post_hook(
        lambda *_: signal.raise_signal(signal.SIGINT) if next(steps) == 3 else None
    )
    with hook, leaves_no_trace(), pytest.raises(KeyboardInterrupt):
        train(tiny_recipe, out=tmp_path / "cut", **settings)
    assert (summary_of(tmp_path / "cut")["status"], summary_of(tmp_path / "cut")["steps"]) == ("paused", 3)
    resumed, unbroken = (train(tiny_recipe, out=tmp_path / name, **settings) for name in ("cut", "whole"))
    assert weights_of(resumed.path) == weights_of(unbroken.path) and len(log_of(resumed.path)) == 8


def test_a_run_after_another_gives_what_it_gives_in_a_process_of_its_own(tmp_path, tiny_recipe, corpus):
    alone = start("train", tiny_recipe, "--data", corpus, "--seed", 5, "--out", tmp_path / "alone")
    first = train(tiny_recipe, data=corpus, seed=4, out=tmp_path / "first", overrides={"train.precision": "bf16"})
    second = train(tiny_recipe, data=corpus, seed=5, out=tmp_path / "second")
    _, said = alone.communicate()
    assert alone.returncode == 0, said
    assert weights_of(tmp_path / "alone") == weights_of(second.path) != weights_of(first.path)


def test_load_reads_the_weights_once(tmp_path, trained, bert, labelled):
    writer = load(shutil.copytree(trained / "model", tmp_path / "writer"))
    decider = load(train("dinah-mini", base=bert, data=labelled, out=tmp_path / "decider", steps=1))

    def use():
        return writer.generate(["A menina"], max_tokens=5, seed=1), decider.decide(["some jazz"])

    first = use()
    for folder in (tmp_path / "writer", tmp_path / "decider" / "model"):
        (folder / "model.safetensors").unlink()  # Writing in place would change the pages that are mapped.
        (folder / "model.safetensors").write_bytes(b"no weights")
    assert use() == first


def test_progress_goes_to_stderr_unless_the_caller_handles_it(tmp_path, tiny_recipe, corpus, capsys, caplog):
    train(tiny_recipe, data=corpus, out=tmp_path / "shown", steps=2)
    shown = capsys.readouterr()
    assert "step 2/2" in shown.err and not shown.out
    logger = logging.getLogger("alambique")
    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.INFO, "alambique"):
            train(tiny_recipe, data=corpus, out=tmp_path / "handled", steps=2)
    finally:
        logger.removeHandler(caplog.handler)
    assert "step 2/2" in caplog.text and "step" not in capsys.readouterr().err
