"""When a run takes its products in 16-bit integers, and that it keeps to its choice."""

import pytest

from alambique.kernels.fast.int16 import beats_fp32
from alambique.pipeline import plan
from tests.commands import alambique, sets, summary_of, weights_of

WIDE = sets("model.hidden=128", "model.ffn=256", "model.heads=4", "model.head_dim=32")


@pytest.fixture
def train(monkeypatch, tiny_recipe, corpus, tmp_path):
    if not beats_fp32():
        pytest.skip("needs x86 with AVX2, and a compiler")
    monkeypatch.setattr(plan, "choose_precision", lambda *_: "fp32")

    def train(name, *flags, precision="auto", **options):
        flags = *flags, *sets(f"train.precision={precision}"), "--device", "cpu", "--out", tmp_path / name
        alambique("train", tiny_recipe, "--data", corpus, *flags, **options)
        return summary_of(tmp_path / name)

    return train


def test_a_wide_model_gets_int16_unless_the_user_says_otherwise_and_learns_the_same(train):
    chosen, refused = train("auto", *WIDE), train("off", *WIDE, *sets("train.int16=false"))
    assert chosen["choices"]["int16"] and not refused["choices"]["int16"]
    assert 0 < abs(chosen["valid_loss"] - refused["valid_loss"]) < 0.02
    assert not train("narrow")["choices"]["int16"] and not train("named", *WIDE, precision="fp32")["choices"]["int16"]


@pytest.mark.parametrize("width", [128, 129])
def test_a_paused_run_keeps_its_arithmetic(train, tmp_path, monkeypatch, width):
    monkeypatch.setattr(plan, "INT16_WIDTH", width)
    train("unbroken", *WIDE)
    assert train("paused", *WIDE, "--pause-after", 1e-6, expect=75)["status"] == "paused"
    monkeypatch.setattr(plan, "INT16_WIDTH", 257 - width)
    assert train("paused", *WIDE)["choices"]["int16"] == (width == 128)
    assert weights_of(tmp_path / "paused") == weights_of(tmp_path / "unbroken")
