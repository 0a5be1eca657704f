"""Run each of Alambique's paths on a device, and compare the results with the CPU's in fp32."""

import os
import shutil
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from accelerator_inputs import Inputs
from harness import read_log
from safetensors.torch import load_file

from alambique import api
from alambique.api.arguments import Run
from alambique.files import cache_folder
from alambique.kernels.compiling import can_compile
from alambique.kernels.devices import choose_device, choose_precision
from alambique.runs.folder import RunFolder

# These are the largest relative errors allowed in a loss and in a gradient.
TOLERANCES = {"fp32": (1e-4, 2e-3), "bf16": (1e-2, 0.1), "fp16": (1e-2, 0.1)}
# Rounding changes which tokens a cached teacher draws, so its gradient is allowed more.
SAMPLED_TOLERANCES = {"fp32": (1e-3, 0.02), "bf16": (1e-2, 0.25), "fp16": (1e-2, 0.25)}
LEARNING_TOLERANCE = 0.02
STEPS, LEARNING_STEPS = 2, 30
# The weights barely move, so the optimizers' first moments are an average of gradients at the same point.
STILL = {"optimizer.muon_lr": 1e-6, "optimizer.adamw_lr": 1e-6, "optimizer.clip": 1e6}
LORA = {"lora.targets": ["all-linear"], "lora.dropout": 0.0}
COMPILED = ("fresh model", "packed examples", "LoRA")
PLAIN_CPU = mock.patch.dict(os.environ, ALAMBIQUE_KERNELS="0")


class Mismatch(Exception):
    pass


class Paths:
    def __init__(self, inputs: Inputs, work: Path, device: str) -> None:
        self._inputs, self._device, self._references = inputs, device, {}
        self._folders = (work / str(number) for number in count())

    def checks(self) -> Iterator[tuple[str, Callable[[], str]]]:
        device = choose_device(self._device)
        own = choose_precision(device)
        yield f"learning, {own}", self._learning
        for path in (*COMPILED, "fine-tuning", "recomputing", "live teacher", "cached teacher", "decision model"):
            for precision in dict.fromkeys(("fp32", own)):
                yield f"{path}, {precision}", partial(self._gradients, path, precision, False)
            if path in COMPILED and can_compile(device):
                yield f"{path}, {own}, compiled", partial(self._gradients, path, own, True)
        yield from {"pause and resume": self._resuming, "eval": self._scoring, "generate": self._generating}.items()
        yield from {"decide": self._deciding, "release": self._releasing}.items()

    def _train(self, device: str, overrides: dict[str, Any], **keywords: Any) -> Run:
        shutil.rmtree(cache_folder() / "teachers", ignore_errors=True)  # Each run has to fill its own.
        usual = {"recipe": self._inputs.recipe, "data": self._inputs.text, "steps": STEPS, "out": next(self._folders)}
        return api.train(**usual | keywords, device=device, overrides=overrides)

    @cached_property
    def _base(self) -> Run:
        with PLAIN_CPU:
            return self._train("cpu", {"train.precision": "fp32"}, steps=LEARNING_STEPS)

    @cached_property
    def _learned(self) -> Run:
        return self._train(self._device, {}, steps=LEARNING_STEPS)

    def _path(self, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the overrides and the keywords of `train` that make a path."""
        inputs, base = self._inputs, self._base
        return {
            "fresh model": ({}, {}),
            "packed examples": ({"data.pack": True}, {"base": base, "data": inputs.pairs}),
            "LoRA": (LORA, {"base": base, "data": inputs.pairs}),
            "fine-tuning": ({}, {"base": base}),
            "recomputing": (LORA | {"train.recompute": True}, {"base": base}),
            "live teacher": ({}, {"teacher": base}),
            "cached teacher": ({"distill.cache": True}, {"teacher": base}),
            "decision model": ({}, {"recipe": "dinah-mini", "base": inputs.encoder, "data": inputs.labelled}),
        }[name]

    def _reference(self, path: str) -> Run:
        if path not in self._references:
            overrides, keywords = self._path(path)
            plain = {"train.precision": "fp32", "train.recompute": False}
            with PLAIN_CPU:
                self._references[path] = self._train("cpu", overrides | STILL | plain, **keywords)
        return self._references[path]

    def _gradients(self, path: str, precision: str, compiles: bool) -> str:
        (overrides, keywords), reference = self._path(path), self._reference(path)
        overrides = overrides | STILL | {"train.precision": precision, "train.compile": compiles}
        run = self._train(self._device, overrides, **keywords)
        if compiles and not run.summary["choices"]["compile"]:
            raise Mismatch("torch.compile failed")
        losses, gradients = (SAMPLED_TOLERANCES if path == "cached teacher" else TOLERANCES)[precision]
        return (
            f"{_within('loss', _loss_error(run, reference), losses)}, "
            f"{_within('gradient', _gradient_error(run, reference), gradients)}"
        )

    def _learning(self) -> str:
        return _within("loss", _loss_error(self._learned, self._base), LEARNING_TOLERANCE)

    def _resuming(self) -> str:
        train = partial(self._train, self._device, {}, steps=LEARNING_STEPS, out=next(self._folders))
        if train(pause_after=1e-9).summary["status"] != "paused":
            raise Mismatch("the run did not pause")
        return _within("loss", _loss_error(train(), self._learned), LEARNING_TOLERANCE / 2)

    def _on_both(self, call: Callable[[str], Any]) -> tuple[Any, Any]:
        with PLAIN_CPU:
            expected = call("cpu")
        return call(self._device), expected

    def _scoring(self) -> str:
        found, expected = self._on_both(lambda on: api.evaluate(self._base, text=self._inputs.held_out, device=on)[0])
        return _within("bits per byte", abs(found["bpb"] / expected["bpb"] - 1), TOLERANCES["fp32"][0])

    def _generating(self) -> str:
        greedy = {"max_tokens": 12, "temperature": 0, "repetition_penalty": 2.0}
        found, expected = self._on_both(lambda on: api.load(self._base, device=on).generate(["ba", "dito"], **greedy))
        if found != expected:
            raise Mismatch(f"it wrote {found}, and the CPU {expected}")
        return "the same text"

    def _deciding(self) -> str:
        model = self._reference("decision model")
        found, expected = self._on_both(lambda on: api.load(model, device=on).decide("ba north")[0].probabilities)
        return _within("probability", max(abs(found[key] - expected[key]) for key in expected), TOLERANCES["fp32"][1])

    def _releasing(self) -> str:
        out = next(self._folders)
        api.release(self._learned, version="0.1.0", out=out, name="check", format=("transformers", "gguf"))
        released, trained = (api.evaluate(model, text=self._inputs.held_out, device=on)[0]["bpb"]
                             for model, on in ((out, "cpu"), (self._learned, self._device)))  # fmt: skip
        return _within("bits per byte", abs(released / trained - 1), TOLERANCES["fp32"][0])


def _within(what: str, error: float, limit: float) -> str:
    if not error <= limit:
        raise Mismatch(f"{what} is off by {error:.1e}, and at most {limit:.0e} is allowed")
    return f"{what} off by {error:.0e}"


def _loss_error(run: Run, reference: Run) -> float:
    lines = list(zip(read_log(run.path), read_log(reference.path), strict=True))
    ratios = [ours[key] / theirs[key] for ours, theirs in lines for key in ("loss", "valid_loss") if key in theirs]
    return float((torch.tensor(ratios, dtype=torch.float64) - 1).abs().max())


def _gradient_error(run: Run, reference: Run) -> float:
    """Return the largest relative error among the weights. Those with a faint gradient are held to a typical size."""
    ours, theirs = (load_file(RunFolder(each.path).checkpoint_file) for each in (run, reference))
    keys = [key for key in theirs if key.startswith(("optimizer/exp_avg/", "optimizer/momentum_buffer/"))]
    sizes = torch.stack([theirs[key].norm() for key in keys])
    errors = torch.stack([(ours[key] - theirs[key]).norm() for key in keys])
    return float((errors / sizes.clamp(min=0.1 * sizes.mean())).max())
