"""Time a recipe on a device, against a plain matmul and transformers' Trainer, and compare its memory with the plan."""

import gc
import io
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from accelerator_inputs import Inputs
from harness import tokens_per_second
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from alambique import api
from alambique.api.arguments import Run
from alambique.api.training import make_request
from alambique.kernels.compiling import can_compile
from alambique.kernels.devices import DTYPES, choose_device, choose_precision
from alambique.models.load import fresh_config
from alambique.pipeline.train import dry_run
from alambique.trainer.distributed import own_accelerate_state

STEP_SECONDS, GUESSED_UTILISATION = 1.5, 0.3
SMALL_CARD_BYTES = 7.2e9  # This is what a card of 8 GB leaves after the driver and a desktop.


class Speed:
    def __init__(
        self, inputs: Inputs, work: Path, device: str, small: bool, batch: int | None, peak_tflops: float | None
    ) -> None:
        self._inputs, self._work, self._wanted, self._device = inputs, work, device, choose_device(device)
        self._name, self._steps = ("mangaba-nano-1m", 3) if small else ("mangaba-base-91m", 10)
        self._recipe = make_request(self._name, None, {}).new_recipe()
        self._precision, self._compiles = choose_precision(self._device), can_compile(self._device)
        self._peak = 1e12 * peak_tflops if peak_tflops else matmul_flops(self._device, DTYPES[self._precision], small)
        self._parameters = self._plan({})["parameters"]
        fitting = STEP_SECONDS * GUESSED_UTILISATION * self._peak / self._token_flops() / self._recipe.data.context
        self._rows = batch or min(self._recipe.train.batch, 2 if small else 1 << max(int(fitting), 1).bit_length() - 1)
        self._overrides = {"train.batch": self._rows, "train.compile": self._compiles, "data.valid_tokens": 512}
        self._speed = self._micro_batch = 0

    def checks(self) -> Iterator[tuple[str, Callable[[], str]]]:
        yield f"speed of {self._name}", self._ours
        yield "speed of transformers' Trainer", self._trainer
        if self._device.type == "cuda":
            yield "a card of 8 GB", self._small_card

    def _plan(self, overrides: dict[str, Any]) -> dict[str, Any]:
        return dry_run(make_request(self._name, self._inputs.text, overrides, device=self._wanted), None)

    def _token_flops(self) -> float:
        """Return the usual count: attention in full, though half is masked, and no optimizer."""
        shape = self._recipe.model
        return 6 * self._parameters + 12 * shape.layers * shape.heads * shape.head_dim * self._recipe.data.context

    def _train(self, name: str, steps: int, overrides: dict[str, Any]) -> Run:
        where = {"data": self._inputs.text, "out": self._work / name, "device": self._wanted}
        return api.train(self._name, steps=steps, overrides=self._overrides | overrides, **where)

    def _ours(self) -> str:
        planned = self._plan(self._overrides)["memory_bytes"]
        self._free_memory()
        run = self._train("ours", self._steps, {})
        self._speed, choices = tokens_per_second(run.path), run.summary["choices"]
        self._micro_batch, share = choices["micro_batch"], self._speed * self._token_flops() / self._peak
        return (
            f"{self._speed:,.0f} tokens/s, {share:.0%} of {self._peak / 1e12:.3g} TFLOP/s; "
            f"peak {peak_memory(self._device) / 1e9:.1f} GB, planned {planned / 1e9:.1f}; "
            f"{self._rows} rows a step, {self._micro_batch} at once{', compiled' if choices['compile'] else ''}"
        )

    def _trainer(self) -> str:
        """Time the Trainer at our micro-batch, or at the largest half of it that fits."""
        size = self._micro_batch or 1
        while True:
            self._free_memory()
            try:
                speed = self._trainer_speed(size)
                break
            except torch.OutOfMemoryError:
                if not (size := size // 2):
                    raise
        return (
            f"{speed:,.0f} tokens/s, so Alambique makes {self._speed / speed:.2f}× that; "
            f"{size} rows at once{', compiled' if self._compiles else ''}"
        )

    def _trainer_speed(self, size: int) -> float:
        context, vocabulary, accumulated = (
            self._recipe.data.context,
            self._recipe.tokenizer.vocab_size,
            self._rows // size,
        )
        model = AutoModelForCausalLM.from_config(fresh_config(self._recipe.model, vocabulary, 0, context))
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(vocabulary, (size * accumulated, context))]
        clock = _Clock(self._device)
        with own_accelerate_state(), redirect_stdout(io.StringIO()):
            settings = TrainingArguments(
                str(self._work / "trainer"),
                per_device_train_batch_size=size,
                gradient_accumulation_steps=accumulated,
                max_steps=self._steps,
                bf16=self._precision == "bf16",
                fp16=self._precision == "fp16",
                torch_compile=self._compiles,
                use_cpu=self._device.type not in ("cuda", "mps"),
                save_strategy="no",
                logging_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            settings._n_gpu = min(settings.n_gpu, 1)  # Otherwise it spreads the batch over every GPU.
            Trainer(model, settings, train_dataset=rows, callbacks=[clock]).train()
        return len(rows) * context / median(end - start for start, end in pairwise(clock.marks))

    def _small_card(self) -> str:
        """Cap torch's allocator without telling the plan, so that the run has to find a micro-batch that fits."""
        self._free_memory()
        total = torch.cuda.get_device_properties(self._device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, SMALL_CARD_BYTES / total), self._device)
        try:
            run = self._train("small", 2, {"train.compile": False, "train.batch": min(self._rows, 64)})
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, self._device)
        return f"peak {peak_memory(self._device) / 1e9:.1f} GB, {run.summary['choices']['micro_batch']} rows at once"

    def _free_memory(self) -> None:
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._device)


class _Clock(TrainerCallback):
    def __init__(self, device: torch.device) -> None:
        self.device, self.marks = device, []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        torch.zeros(1, device=self.device).item()  # This waits for the device.
        self.marks.append(time.perf_counter())


def matmul_flops(device: torch.device, dtype: torch.dtype, small: bool) -> float:
    size = 8192 if device.type == "cuda" else 1024 if small else 2048
    matrix, times = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # It has no peak to read, but keeps the blocks that it has used.
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
