import subprocess
import sys

import pytest

from tests.commands import alambique, refused, sets

WATCHED = """
import sys
from alambique.cli.main import run
code = run(sys.argv[1:])
sys.exit(99 if "torch" in sys.modules else code)
"""


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--help", None),
        ("train --help", None),
        ("recipes", None),
        ("train mangaba-nano --data . --out run", "Did you mean mangaba-nano-1m"),
        ("train mangaba-nano-1m --out run", "Give --data"),
        ("train mangaba-nano-1m --data nada --out run", "nada: no such file"),
        ("train mangaba-nano-1m --data a.csv --out run", "(found: id, frase). Name the field with --set data.field="),
        ("train mangaba-nano-1m --data a.csv --out a.csv/run", "is a file"),
        ("train mangaba-nano-1m --data a.csv --out run --minutes -1", "budget.minutes"),
        ("train mangaba-nano-1m --data a.csv --out run --stpes 1", "--steps"),
        ("train mangaba-nano-1m-distill --data a.csv --out run", "--teacher"),
        ("train mangaba-nano-1m-distill --data a.csv --teacher runs/mestr --out run", "runs/mestr: no such folder"),
        ("sweep mangaba-nano-1m --data a.csv --over train.batch=1,0 --out run", "train.batch"),
        ("generate runs/mestr oi", "runs/mestr: no such folder"),
        ("eval runs --text a.csv", "not a run"),
        ("release ./nada --version 1.0.0 --out run", "no such folder"),
        ("verify runs", "not a release"),
        ("demo --data a.csv --out run", "Rename the field"),
    ],
)
def test_help_and_bad_input_need_no_torch_and_leave_nothing(tmp_path, command, message):
    (tmp_path / "a.csv").write_text("id,frase\n1,oi\n")
    (tmp_path / "runs").mkdir()
    done = subprocess.run(
        [sys.executable, "-c", WATCHED, *command.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == (2 if message else 0), done.stderr
    if message:
        assert message in done.stderr and done.stderr.count("\n") == 1 and not done.stdout
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("recipe", "parameters"),
    [("mangaba-base-91m", 91_250_176), ("mangaba-nano-1m", 1_410_432), ("mangaba-nano-1m-distill", 1_410_432)],
)
def test_the_published_sizes(recipe, parameters):
    plan = alambique("train", recipe, "--dry-run", "--json").json
    assert plan["parameters"] == plan["trainable_parameters"] == parameters
    assert (plan["tokens_per_step"] == 262_144) == ("91m" in recipe)


@pytest.mark.parametrize(
    ("recipe", "low", "high"), [("laptop-teacher", 4e6, 10e6), ("mangaba-mid-10m-distill", 9e6, 11e6)]
)
def test_the_sizes_that_are_ours(recipe, low, high):
    assert low <= alambique("train", recipe, "--dry-run", "--json").json["parameters"] <= high


def test_sampling_follows_its_seed_and_the_context_is_a_limit(trained):
    first, again, other = (alambique("generate", trained, "", "--seed", seed).out for seed in (1, 1, 2))
    assert first == again != other
    assert "context is 64" in refused("generate", trained, "ñ" * 100)


def test_an_unfinished_run_is_no_model(tmp_path, tiny_recipe, corpus):
    alambique("train", tiny_recipe, "--data", corpus, "--pause-after", 1e-6, "--out", tmp_path / "run", expect=75)
    assert "has not finished" in refused("generate", tmp_path / "run", "A")


def test_a_sweep_ranks_its_runs_survives_one_that_diverges_and_grows(tmp_path, tiny_recipe, corpus):
    command = "sweep", tiny_recipe, "--data", corpus, "--out", tmp_path, *sets("train.seed=1"), "--json"
    runs = alambique(*command, "--over", "optimizer.adamw_lr=1e30,0.0001,0.01").json["runs"]
    ranked = [(run["settings"]["optimizer.adamw_lr"], run["status"]) for run in runs]
    assert ranked == [(0.01, "finished"), (0.0001, "finished"), (1e30, "diverged")]
    wider = alambique(*command, "--over", "optimizer.adamw_lr=0.01,0.003")
    assert wider.err.count("already ended") == 1 and runs[0] in wider.json["runs"]
