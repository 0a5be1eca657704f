"""Check which kernel each kind of CPU gets, by describing that CPU to torch's own queries."""

import platform

import pytest
import torch

from alambique.kernels.devices import choose_precision
from alambique.kernels.fast import int16, kernels, products
from alambique.kernels.frozen import int8, int8_kernel

VNNI, BF16, AMX = ["avx512_vnni"], ["avx512_bf16"], ["amx_int8", "amx_bf16"]
CPUS = {  # Each has its vector width and features, and gets a precision, int16 or not, an int8 kernel and a last flag.
    "Haswell, Zen 3": ("AVX2", [], "fp32", True, "ours", "-mfma"),
    "Alder Lake": ("AVX2", ["avx_vnni"], "fp32", True, "oneDNN", "-mfma"),
    "Skylake-X": ("AVX512", [], "fp32", False, "oneDNN", "-mavx512vl"),
    "Ice Lake": ("AVX512", VNNI, "fp32", True, "ours", "-mavx512vnni"),
    "Zen 4": ("AVX512", VNNI + BF16, "bf16", True, "ours", "-mavx512vnni"),
    "Zen 4 held to AVX2": ("AVX2", VNNI + BF16, "fp32", True, "ours", "-mfma"),
    "Sapphire Rapids": ("AVX512", VNNI + BF16 + AMX, "bf16", True, "oneDNN", "-mavx512vnni"),
    "x86 without AVX2": ("DEFAULT", [], "fp32", False, None, None),
    "ARM": ("SVE256", ["bf16", "i8mm"], "fp32", False, None, None),
}


@pytest.fixture
def pretend(monkeypatch):
    if not int8.has_onednn_int8():
        pytest.skip("needs an x86 build of torch")
    for module in (int16, int8_kernel):
        monkeypatch.setattr(module, "kernels_in_use", lambda: True)

    def pretend(width, features, machine="x86_64"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: width)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True), raising=False)
        monkeypatch.setattr(platform, "machine", lambda: machine)

    return pretend


def choices():
    kernel = "ours" if int8_kernel.beats_onednn() else "oneDNN" if int8.has_onednn_int8() else None
    return [choose_precision(torch.device("cpu")), int16.beats_fp32(), kernel, [None, *kernels._target()][-1]]


@pytest.mark.parametrize("name", CPUS)
def test_each_cpu_gets_kernels_that_it_can_run(name, pretend):
    width, features, *expected = CPUS[name]
    pretend(width, features, "aarch64" if name == "ARM" else "x86_64")
    assert choices() == expected


def test_a_torch_without_the_private_operators_takes_the_plain_path(pretend, monkeypatch):
    pretend("AVX512", [])
    monkeypatch.delattr(torch.cpu, "get_capabilities")
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert choices() == ["fp32", False, None, "-mavx512vl"]
    x, weight = torch.randn(8, 5), torch.randn(3, 5)
    torch.testing.assert_close(products.linear(x, weight), x @ weight.T)
