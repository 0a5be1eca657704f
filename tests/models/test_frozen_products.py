import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from alambique.models.frozen import exact
from alambique.models.frozen.int8 import Int8Matrix
from alambique.models.frozen.pages import release_pages

needs_onednn = pytest.mark.skipif(not exact.has_onednn(), reason="needs x86 with AVX2")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def worst_row_error(ours, x, weight):
    truth = x.double() @ weight.double().T
    return ((ours - truth).norm(dim=1) / truth.norm(dim=1)).max().item()


@pytest.mark.parametrize("onednn", [False, pytest.param(True, marks=needs_onednn)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 33])
def test_ragged_tiles_give_the_float64_product(monkeypatch, rows, transposed, onednn):
    monkeypatch.setattr(exact, "TILE_ELEMENTS", 1)
    monkeypatch.setattr(exact, "FEW_ROWS_TILE_ELEMENTS", 1)
    monkeypatch.setattr(exact, "TRANSPOSED_TILE", (64, 100))
    monkeypatch.setattr(exact, "has_onednn", lambda: onednn)
    weight = torch.randn(193, 150).bfloat16()
    weight = weight.T if transposed else weight
    x = torch.randn(rows, weight.shape[1])
    assert worst_row_error(exact.multiply(x, weight, torch.float32), x, weight) < 1e-6


@needs_onednn
@pytest.mark.parametrize("width", [256, 96, 37])
@pytest.mark.parametrize("rows", [1, 130])
def test_int8_is_near_the_float64_product_at_any_scale(rows, width):
    weight, x = torch.randn(300, width), torch.randn(rows, width) * torch.logspace(-12, 6, rows)[:, None]
    original = x.clone()
    assert worst_row_error(Int8Matrix(weight).multiply(x), original, weight) < 0.025
    assert torch.equal(x, original)


@needs_onednn
def test_an_outlier_channel_does_not_drown_the_others():
    weight, x = torch.randn(300, 256), torch.randn(16, 256)
    weight[:, 5], x[:, 5] = 0, 100  # rounded as they are, these rows would be 23% off
    assert worst_row_error(Int8Matrix(weight).multiply(x), x, weight) < 0.12


@needs_onednn
def test_int8_rows_do_not_affect_each_other():
    matrix, x = Int8Matrix(torch.randn(64, 128)), torch.randn(8, 128)
    before = matrix.multiply(x)
    x[0], x[1, 0], x[2, 0] = 0, torch.nan, 1e6
    after = matrix.multiply(x)
    assert torch.equal(after[3:], before[3:])
    assert not after[0].any() and after[1].isnan().all()


@needs_onednn
def test_the_largest_products_do_not_saturate_without_vnni():
    script = """
import torch
from alambique.models.frozen.int8 import BLOCK, Int8Matrix
x = torch.zeros(32, 4 * BLOCK)
x[:, ::BLOCK] = 1  # the rotation makes every element the largest
x[::2] *= -1
torch.testing.assert_close(Int8Matrix(x).multiply(x), x @ x.T)
"""
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)


def test_released_weights_keep_their_values(tmp_path):
    values = torch.randn(100_000)
    save_file({"weight": values}, tmp_path / "weights")
    for weight in (
        load_file(tmp_path / "weights")["weight"],
        values.clone(),
        torch.from_numpy(np.array(values.numpy())),
    ):
        release_pages(weight)
        assert torch.equal(weight, values)
