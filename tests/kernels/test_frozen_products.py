import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from alambique.kernels.fast import kernels_in_use
from alambique.kernels.frozen import exact
from alambique.kernels.frozen.int8 import BLOCK, Int8Matrix, hadamard
from alambique.kernels.frozen.int8_kernel import KernelMatrix, TransposedMatrix
from alambique.kernels.frozen.pages import release_pages
from alambique.kernels.frozen.sparse import without_faint_columns

needs_onednn = pytest.mark.skipif(not exact.has_onednn(), reason="needs x86 with AVX2")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=[Int8Matrix, KernelMatrix])
def pack(request):
    if not exact.has_onednn() or (request.param is KernelMatrix and not kernels_in_use()):
        pytest.skip("needs x86 with AVX2, and a compiler")
    return request.param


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


@pytest.mark.parametrize(("rows", "outputs", "width"), [(1, 1, 32), (1, 193, 576), (4, 66, 96)])
def test_a_few_rows_by_a_bf16_weight_give_the_float64_product(rows, outputs, width):
    x, weight = torch.randn(width, rows).T, torch.randn(outputs, width).bfloat16()
    torch.testing.assert_close(exact.multiply(x, weight, torch.float32), (x.double() @ weight.double().T).float())


@pytest.mark.parametrize("width", [256, 96, 37])
@pytest.mark.parametrize("rows", [1, 130])
def test_int8_is_near_the_float64_product_at_any_scale(pack, rows, width):
    weight, x = torch.randn(300, width), torch.randn(rows, width) * torch.logspace(-25, 25, rows)[:, None]
    original = x.clone()
    assert worst_row_error(pack(weight).multiply(x), original, weight) < 0.025
    assert torch.equal(x, original)


@pytest.mark.parametrize(("rows", "outputs", "rank"), [(1, 7, 1), (13, 48, 5), (100, 300, 48)])
def test_int8_writes_its_product_and_an_adapters_over_what_was_there(pack, rows, outputs, rank):
    matrix, x = pack(torch.randn(outputs, 96)), torch.randn(rows, 96)
    low, up = torch.randn(rows, 2 * rank)[:, rank:], torch.randn(outputs, rank).T
    wider = torch.full((rows, outputs + 2), torch.nan)
    matrix.write_product(matrix.round(x), wider[:, 1:-1], low, up)
    assert torch.allclose(wider[:, 1:-1].double() - matrix.multiply(x), low.double() @ up.double(), atol=1e-4)
    assert wider[:, [0, -1]].isnan().all()


def test_int8_reads_and_adds_to_some_columns_of_wider_matrices(pack):
    weight, x, before = torch.randn(70, 21).bfloat16().T, torch.randn(103, 90), torch.randn(103, 30)
    matrix, after = pack(weight), before.clone()
    matrix.add_product(matrix.round(x[:, 3:73]), after[:, 5:26])
    assert worst_row_error((after - before)[:, 5:26], x[:, 3:73], weight) < 0.04
    assert torch.equal(after[:, :5], before[:, :5]) and torch.equal(after[:, 26:], before[:, 26:])


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 7, 37), (45, 600, 192)])
def test_one_packed_copy_also_gives_the_transposed_product(rows, outputs, inputs):
    if not (exact.has_onednn() and kernels_in_use()):
        pytest.skip("needs x86 with AVX2, and a compiler")
    weight, x = torch.randn(outputs, inputs) * torch.logspace(-1, 1, outputs)[:, None], torch.randn(rows, outputs)
    matrix, low, up = TransposedMatrix(KernelMatrix(weight)), torch.randn(rows, 3), torch.randn(3, inputs)
    assert worst_row_error(matrix.multiply(x), x, weight.T) < 0.02
    total = torch.full((rows, inputs), torch.nan)
    matrix.write_product(matrix.round(x), total, low, up)
    torch.testing.assert_close(total, matrix.multiply(x) + low @ up)


def test_factors_that_point_the_same_way_overflow_no_sum(pack):
    # Once turned, each row has from 1 to 64 equal magnitudes a block: its product with itself is the largest there is.
    turned = torch.randn(2 * BLOCK, BLOCK).sign() * torch.ones(BLOCK, BLOCK).tril().repeat(2, 1)
    turned[BLOCK:] = turned[BLOCK:].abs()
    x = (turned @ hadamard(BLOCK)).repeat(1, 3)
    for sign in (1, -1):
        torch.testing.assert_close(pack(x).multiply(sign * x).diag(), sign * x.square().sum(1), rtol=0.04, atol=0)


def test_an_outlier_channel_does_not_drown_the_others(pack):
    weight, x = torch.randn(300, 256), torch.randn(16, 256)
    weight[:, 5], x[:, 5] = 0, 100  # rounded as they are, these rows would be 23% off
    assert worst_row_error(pack(weight).multiply(x), x, weight) < 0.12


def test_int8_rows_do_not_affect_each_other(pack):
    matrix, x = pack(torch.randn(64, 128)), torch.randn(8, 128)
    before = matrix.multiply(x)
    x[0], x[1, 0], x[2, 0], x[3, 70] = 0, torch.nan, 1e6, torch.inf
    after = matrix.multiply(x)
    assert torch.equal(after[4:], before[4:])
    assert not after[0].any() and after[1].isnan().all() and not after[3].isfinite().any()


def test_a_weight_that_is_not_a_number_shows_in_the_result(pack):
    weight = torch.randn(20, 200)
    weight[3, 70] = torch.nan
    assert pack(weight).multiply(torch.randn(5, 200)).isnan().all(0).nonzero().tolist() == [[3]]


@needs_onednn
def test_the_largest_products_do_not_saturate_without_vnni():
    script = """
import torch
from alambique.kernels.frozen.int8 import BLOCK, Int8Matrix
x = torch.zeros(32, 4 * BLOCK)
x[:, ::BLOCK] = 1  # the rotation makes every element the largest
x[::2] *= -1
torch.testing.assert_close(Int8Matrix(x).multiply(x), x @ x.T)
"""
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the tests above ran the AVX2 kernel")
def test_sums_in_16_bits_give_what_sums_in_32_do(tmp_path):
    script = """
import sys, torch
from alambique.kernels.frozen.int8_kernel import KernelMatrix
x, weight = torch.load(sys.argv[1])
torch.save(KernelMatrix(weight).multiply(x), sys.argv[1])
"""
    if not kernels_in_use():
        pytest.skip("needs a compiler")
    x, file = torch.randn(50, 200), tmp_path / "tensors.pt"
    torch.save((x, x), file)
    subprocess.run([sys.executable, "-c", script, file], env={**os.environ, "ATEN_CPU_CAPABILITY": "avx2"}, check=True)
    torch.testing.assert_close(torch.load(file), KernelMatrix(x).multiply(x))


def test_a_peaked_gradient_needs_few_tokens_and_changes_little():
    logits, weight = torch.randn(40, 5000) - 14, torch.randn(5000, 32)
    logits[:, 100:130] = torch.randn(40, 30)
    gradient = logits.softmax(1) - torch.eye(5000)[100:140]
    kept, rows = without_faint_columns(gradient, weight)
    assert 40 <= len(rows) < 200
    assert worst_row_error(kept @ rows, gradient, weight.T) < 0.002


@pytest.mark.parametrize("first", [0.0, 1.0, torch.inf, torch.nan])
def test_a_flat_or_broken_gradient_is_left_whole(first):
    gradient, weight = torch.rand(4, 300) * (first != 0), torch.randn(300, 8)
    gradient[0, 0] = first
    kept, rows = without_faint_columns(gradient, weight)
    assert kept is gradient and rows is weight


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
