"""Choose and plan for accelerators that this machine lacks, from what torch would report of them."""

import subprocess
from types import SimpleNamespace

import pytest
import torch
from transformers import PreTrainedModel

from alambique.errors import InputError
from alambique.kernels import devices
from alambique.models.frozen import inference_precision
from alambique.models.pretrained import load_pretrained
from alambique.pipeline import plan
from tests.commands import alambique, sets

CUDA, GB = torch.device("cuda", 0), 10**9
T4, H100 = (7, 5), (9, 0)


def pretend_card(monkeypatch, capability, free, cached=0):
    reports = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": capability,
        "is_bf16_supported": capability >= (8, 0),
        "mem_get_info": (free, free + cached),
        "memory_reserved": cached,
        "memory_allocated": 0,
    }
    for name, value in reports.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(plan, "can_compile", lambda device: devices.is_cuda_from(devices.AMPERE, device))


def plan_of(*flags):
    return alambique("train", "mangaba-base-91m", "--dry-run", "--json", *flags).json


@pytest.mark.parametrize(
    ("capability", "free", "expected"),
    [(H100, 80 * GB, ("bf16", 32, True)), ((8, 6), 7.5 * GB, ("bf16", 8, True)), (T4, 15 * GB, ("fp16", 32, False))],
)
def test_the_teachers_recipe_is_fitted_to_the_card(monkeypatch, capability, free, expected):
    pretend_card(monkeypatch, capability, free)
    found = plan_of()
    assert (found["precision"], found["micro_batch"], found["compile"]) == expected
    assert found["fits"] and not found["recompute"] and found["memory_bytes"] < 0.8 * free


def test_a_short_run_is_not_compiled_and_a_long_row_is_recomputed(monkeypatch):
    pretend_card(monkeypatch, H100, 8 * GB)
    found = plan_of("--minutes", 2, *sets("data.context=16384"))
    assert (found["compile"], found["recompute"], found["micro_batch"], found["fits"]) == (False, True, 1, True)


def test_a_cpu_never_compiles_by_itself():
    assert plan_of("--device", "cpu")["compile"] is False


def test_memory_that_torch_has_cached_counts_as_free(monkeypatch):
    pretend_card(monkeypatch, H100, 2 * GB, cached=60 * GB)
    assert devices.free_memory(CUDA) == 62 * GB


def test_a_macs_gpu_gets_no_more_than_metal_allows(monkeypatch):
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: SimpleNamespace(available=14 * GB))
    reports = {"recommended_max_memory": 10 * GB, "current_allocated_memory": GB, "driver_allocated_memory": 2 * GB}
    for name, value in reports.items():
        monkeypatch.setattr(torch.mps, name, lambda value=value: value)
    assert devices.free_memory(torch.device("mps")) == 9 * GB


@pytest.mark.parametrize(("capability", "expected"), [(H100, "bf16"), (T4, "fp32")])
def test_a_model_made_in_bf16_is_never_read_in_fp16(monkeypatch, capability, expected):
    pretend_card(monkeypatch, capability, GB)
    assert inference_precision(CUDA, torch.bfloat16) == expected
    assert inference_precision(CUDA, torch.float16) == "fp16"
    assert inference_precision(torch.device("cpu"), torch.bfloat16) == "fp32"


def test_a_card_that_torch_cannot_use_is_reported_once(monkeypatch, caplog):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=b"GPU 0: Tesla T4 (UUID: GPU-1)\n"))
    devices._warn_of_unused_card.cache_clear()
    assert devices.choose_device("cpu").type == "cpu" and not caplog.text
    assert devices.choose_device().type != "cuda"
    with pytest.raises(InputError, match="no cuda device"):
        devices.choose_device("cuda")
    assert caplog.text.count("an NVIDIA GPU that torch cannot use") == 1


def test_a_loaded_model_never_asks_the_hub_for_kernels(monkeypatch, trained):
    asked = []
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, wanted, *__, **___: asked.append(wanted))
    load_pretrained(trained / "model", "tiny").train()
    assert asked == [False]
