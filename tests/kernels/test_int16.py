import pytest
import torch

from alambique.kernels.fast import int16, kernels, kernels_in_use, products
from alambique.kernels.fast.products import linear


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
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).norm() < 5e-4 * exact.norm()  # bf16 is at 3e-3.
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


def test_zero_stays_zero_and_a_divergence_shows():
    x, weight = torch.randn(4, 64), torch.randn(64, 32)
    x[0], x[1, 3], x[2, 60], weight[5, 7] = 0, torch.nan, torch.inf, torch.nan
    found = int16.multiply(x, weight)
    assert not found[0, :7].any() and not found[1:3].isfinite().any()
    assert found[3].isnan().nonzero().tolist() == [[7]]
