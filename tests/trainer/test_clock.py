"""Train with --minutes against a clock that only the model's forward passes move."""

import time

import pytest

from alambique.errors import InputError
from alambique.schedules.budget import Budget, Pace, Planner
from alambique.trainer import scoring
from alambique.trainer.forecast import Forecast
from alambique.trainer.objective import CrossEntropy
from tests.commands import alambique, log_of, sets, summary_of


class Clock:
    def __init__(self):
        self.now, self.step_seconds, self.token_seconds = 0.0, lambda: 2.0, 0.0


@pytest.fixture
def clock(monkeypatch):
    clock, forward, token_losses = Clock(), CrossEntropy.forward, scoring.token_losses

    def timed_forward(self, batch, progress):
        clock.now += clock.step_seconds()
        return forward(self, batch, progress)

    def timed_losses(head, hidden, labels):
        clock.now += clock.token_seconds * len(labels)
        return token_losses(head, hidden, labels)

    monkeypatch.setattr(CrossEntropy, "forward", timed_forward)
    monkeypatch.setattr(scoring, "token_losses", timed_losses)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def command(tmp_path, tiny_recipe, corpus):
    return "train", tiny_recipe, "--data", corpus, "--minutes", 2, "--out", tmp_path


def last_rate(run):
    rates = [line["lr"] for line in log_of(run)]
    return rates[-1] / max(rates)


def test_a_run_cools_down_within_its_minutes_across_a_resume(tmp_path, clock, command):
    clock.step_seconds = lambda: 1.0 if clock.now < 60 else 2.5  # A core is taken half-way.
    alambique(*command, "--pause-after", 0.5, expect=75)
    assert 28 <= clock.now <= 30
    alambique(*command)
    assert 108 <= clock.now == summary_of(tmp_path)["seconds"] <= 120 and last_rate(tmp_path) < 0.1


@pytest.mark.parametrize("token_seconds", [0.001, 0.012])
def test_a_validation_that_costs_far_from_the_guess_is_timed_before_the_end(tmp_path, clock, command, token_seconds):
    clock.step_seconds, clock.token_seconds = lambda: 0.8, token_seconds
    alambique(*command, *sets("train.batch=1", "train.valid_steps=1000", "data.valid_tokens=1500"))
    assert 108 <= summary_of(tmp_path)["seconds"] <= 120 and last_rate(tmp_path) < 0.05


def test_a_run_that_is_suspended_until_past_its_minutes_still_cools_down(tmp_path, clock, command):
    clock.step_seconds = lambda: 3600.0 if clock.now == 40 else 2.0
    assert "stood still" in alambique(*command).err
    assert 108 <= summary_of(tmp_path)["seconds"] <= 120 and last_rate(tmp_path) < 0.1


def test_a_run_that_wakes_with_no_time_left_says_that_it_did_not_cool_down(tmp_path, clock, command):
    clock.step_seconds = lambda: 79.0 if clock.now == 40 else 2.0
    assert "before the learning rate had cooled down" in alambique(*command).err
    assert last_rate(tmp_path) == 1


def test_too_few_steps_are_foreseen_within_the_first(caplog):
    forecast = Forecast(Planner(Budget(seconds=600), Pace()), rows=512, alone=True)
    forecast.during_first_step(1 / 64, 12.0)
    forecast.during_first_step(2 / 64, 13.5)
    assert "96.0 s a step, 6 steps fit" in caplog.text and "train.batch=32" in caplog.text
    forecast = Forecast(Planner(Budget(seconds=60), Pace()), rows=512, alone=True)
    forecast.during_first_step(1 / 64, 12.0)
    with pytest.raises(InputError, match=r"0 steps fit.*train\.batch=4"):
        forecast.during_first_step(2 / 64, 13.5)
