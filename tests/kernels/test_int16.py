import pytest
import torch

from alambique.kernels.fast import int16, kernels, kernels_in_use, products
from alambique.kernels.fast.products import linear, stacked_product
from alambique.kernels.frozen import exact
from alambique.muon import orthogonalize


@pytest.fixture(autouse=True, params=["AVX512", "AVX2"])
def width(request, monkeypatch):
    """Run each test with the kernel built for each vector width that this CPU has."""
    if not (products.is_wide_x86() and kernels_in_use()) or request.param > torch.backends.cpu.get_cpu_capability():
        pytest.skip(f"needs {request.param} and a compiler")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: request.param)
    monkeypatch.setattr(int16, "beats_fp32", lambda: True)
    torch.manual_seed(0)
    kernels._library.cache_clear()
    yield
    kernels._library.cache_clear()


def results(function, x, weight, d_out):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    out = function(x, weight)
    return out, *torch.autograd.grad(out, (x, weight), d_out)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 32, 32), (301, 288, 96), (47, 64, 544)])
def test_a_linear_layer_and_its_gradients_are_near_float64(rows, inputs, outputs):
    tensors = torch.randn(rows, inputs) * 1e6, torch.randn(outputs, inputs), torch.randn(rows, outputs) * 1e-12
    with int16.int16_products():
        found = results(linear, *tensors)
    expected = results(torch.nn.functional.linear, *(tensor.double() for tensor in tensors))
    for ours, true in zip(found, expected, strict=True):
        assert (ours - true).norm() < 5e-4 * true.norm()  # bf16 is at 3e-3.
    assert (found[0] - expected[0]).norm() > 1e-5 * expected[0].norm()  # fp32 would be nearer.


def test_fp32_is_kept_unless_asked_and_for_widths_that_do_not_fit():
    x, weight = torch.randn(5, 64), torch.randn(33, 64)
    with int16.int16_products():
        torch.testing.assert_close(linear(x, weight), x @ weight.T)
    torch.testing.assert_close(linear(x, weight[:32]), x @ weight[:32].T)


def test_factors_that_point_the_same_way_overflow_no_sum():
    x = torch.ones(512, 512).tril() * torch.randn(512).sign()
    for a, b in ((x, x.T), (x.T, x), (x, -x.T.contiguous())):
        torch.testing.assert_close(int16.multiply(a, b), a @ b, rtol=1e-3, atol=0.05)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("tails", [1, 9])
def test_seven_products_give_the_bits_of_eight(seed, tails, monkeypatch):
    """With heavy tails, some sums of quarters leave 16 bits."""
    torch.manual_seed(seed)
    rows, columns, depth = (32 * torch.randint(8, 20, (3,))).tolist()
    a, b = torch.randn(2, rows, depth) ** tails, torch.randn(2, depth, columns) ** tails
    a_by_columns, b_by_rows = a.mT.contiguous().mT, b.mT.contiguous().mT
    cases = (a[0, :-7], b[0]), (a, b_by_rows), (a_by_columns[1, :, :-3], b[1, :-3]), (a, a.mT, True)
    found = [int16.multiply(*case) for case in cases]
    monkeypatch.setattr(int16, "STRASSEN_ROWS", 1 << 30)
    for ours, case in zip(found, cases, strict=True):
        assert torch.equal(ours, int16.multiply(*case))


def test_zero_stays_zero_and_a_divergence_shows():
    x, weight = torch.randn(4, 64), torch.randn(64, 32)
    x[0], x[1, 3], x[2, 60], weight[5, 7] = 0, torch.nan, torch.inf, torch.nan
    found = int16.multiply(x, weight)
    assert not found[0, :7].any() and not found[1:3].isfinite().any()
    assert found[3].isnan().nonzero().tolist() == [[7]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(5, 32, 32), (301, 544, 160), (128, 96, 800)])
def test_a_frozen_weight_and_its_transpose_multiply_near_float64(rows, inputs, outputs, dtype):
    weight = torch.randn(outputs, inputs).to(dtype)
    for x, matrix in ((torch.randn(rows, inputs), weight), (torch.randn(rows, outputs), weight.T)):
        with int16.int16_products():
            found = exact.multiply(x, matrix, torch.float32)
        true = x.double() @ matrix.double().T
        assert 1e-5 * true.norm() < (found - true).norm() < 5e-4 * true.norm()


@pytest.mark.parametrize("count", [1, 3, 8])
def test_stacks_and_symmetric_results_do_not_depend_on_the_threads(count):
    x, threads, found = torch.randn(count, 288, 320), torch.get_num_threads(), []
    try:
        for number in (1, 2):
            torch.set_num_threads(number)
            found.append(int16.multiply(x, x.mT, symmetric=True))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*found) and (found[0] - x @ x.mT).norm() < 5e-4 * found[0].norm()


@pytest.mark.parametrize("shape", [(96, 96), (64, 288), (288, 64)])
@pytest.mark.parametrize("decay", [0, 1, 4])
def test_muon_in_integers_is_nearer_the_quintic_than_in_bf16_even_at_a_low_rank(shape, decay):
    u, s, vh = torch.linalg.svd(torch.randn(2, *shape).double(), full_matrices=False)
    s = s * torch.arange(1.0, min(shape) + 1) ** -decay
    matrices, s = (u * s[:, None] @ vh).float(), s / s.norm(dim=-1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    with int16.int16_products():
        found = orthogonalize(matrices, torch.float32, stacked_product), orthogonalize(matrices, torch.bfloat16)
    ours, in_bf16 = ((each - u * s[:, None] @ vh).norm() for each in found)
    assert ours < 0.7 * in_bf16
