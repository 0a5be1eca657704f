"""Shrink a model, and do the whole job of distilling, from Python."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from alambique.api.arguments import Data, Location, data_paths, required_paths, whole_number
from alambique.api.labelling import teacher_options
from alambique.api.messages import showing_messages
from alambique.config.schema import SHAPE_KEYS
from alambique.errors import InputError
from alambique.runs.launch import clock_start, processes

GENERATOR_KEYS = (*(f"model.{key}" for key in SHAPE_KEYS), "tokenizer.", "data.swap", "data.pack", "train.quantize")


@showing_messages()
def shrink(
    model: Location,
    *,
    data: Data,
    out: Location,
    size: float | None = None,
    layers: int | None = None,
    hidden: int | None = None,
    ffn: int | None = None,
    kv_heads: int | None = None,
    columns: Mapping[str, str] | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Cut a model to `size` parameters, or to the sizes given, and return what `shrink --json` prints."""
    from alambique.models.resolve import resolve
    from alambique.shrink.run import shrink as run_shrink

    given = {"layers": layers, "hidden": hidden, "ffn": ffn, "kv_heads": kv_heads}
    sizes = {key: count for key, value in given.items() if (count := whole_number(value, key))}
    if bool(sizes) == (size is not None):
        raise InputError("give either --size, or some of --layers, --hidden, --ffn and --kv-heads.")
    wanted = whole_number(size, "size") or sizes
    return run_shrink(resolve(os.fspath(model)), required_paths(data), Path(out), wanted, columns or None, device)


@showing_messages()
def distill(
    *,
    data: Data = None,
    out: Location,
    from_: Location | None = None,
    teacher: Location | None = None,
    examples: Data = None,
    valid: Data = None,
    base: Location | None = None,
    size: float | None = None,
    minutes: float = 10,
    format: str | None = None,
    accuracy: float | None = None,
    task: str | int | None = None,
    system: str | None = None,
    system_file: Location | None = None,
    labels: Any = None,
    schema: Any = None,
    tools: Any = None,
    api_model: str | None = None,
    max_requests: int | None = None,
    write: int | None = None,
    concurrency: int | None = None,
    request: Mapping[str, Any] | None = None,
    quant: str | None = None,
    license: Location | None = None,
    version: str | None = None,
    columns: Mapping[str, str] | None = None,
    device: str = "auto",
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Make a small model that does the task of the rows, and return what `distill --json` prints.

    The student's run is `out/student` and its release `out/release`. The same call resumes the work at any stage.
    """
    started = clock_start()
    if not 0 < minutes < math.inf:
        raise InputError(f"minutes is {minutes}. Give a number above zero.")
    if accuracy is not None and not 0 < accuracy < 1:
        raise InputError(f"--accuracy is {accuracy}. Give a number between 0 and 1: write 95% as 0.95.")
    if processes() > 1:
        raise InputError("distill runs in one process. Start it without a launcher.")
    asking: dict[str, Any] = {
        "system": system, "system_file": system_file, "api_model": api_model, "max_requests": max_requests,
        "write": write, "concurrency": concurrency, "request": request or None,
    }  # fmt: skip
    if teacher is None and (given := next((name for name, value in asking.items() if value is not None), None)):
        raise InputError(f"--{given.replace('_', '-')} is for the teacher. Give --teacher, or leave it out.")
    # A teacher that is told the task can write all of the inputs.
    is_told = teacher is not None and any(each is not None for each in (system, system_file, labels, tools, examples))
    paths = (data_paths if is_told or from_ else required_paths)(data), data_paths(examples), data_paths(valid)
    settings = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in (overrides or {}).items()}

    from alambique.distill.run import Options
    from alambique.distill.run import distill as run_distill
    from alambique.models.resolve import resolve
    from alambique.students.protocol import Wishes
    from alambique.task.spec import AnswerShape
    from alambique.teacher.declared import read_shape

    start = resolve(os.fspath(base)).check_model() if base else None
    shipped_as = _shipped_as(format, quant, settings)
    wishes = Wishes(
        minutes,
        shipped_as,
        start,
        whole_number(size, "size"),
        quant and quant.lower(),
        device,
        settings,
        Path(license) if license else None,
    )
    shape = {"labels": labels, "schema": schema, "tools": tools}
    taught_by = None if teacher is None else teacher_options(teacher, **asking, **shape, device=device)
    declared = taught_by.declared if taught_by else AnswerShape.declared(*read_shape(**shape))
    options = Options(*paths, dict(columns or {}), (task and str(task)) or None, taught_by, wishes, accuracy, version)
    options = replace(options, from_=Path(from_) if from_ else None, declared=declared)
    return run_distill(options, Path(out), started)


def _shipped_as(format: str | None, quant: str | None, settings: Mapping[str, Any]) -> Any:
    """Return the format that is asked for. --quant, and recipe keys that only a generator has, ask for GGUF."""
    if (format := format and format.lower()) not in (None, "onnx", "gguf"):
        raise InputError(f"unknown --format {format!r:.40}. Choose onnx or gguf.")
    if quant and format == "onnx":
        raise InputError("--quant is a type of GGUF. Leave out it or --format onnx.")
    return format or ("gguf" if quant or any(key.startswith(GENERATOR_KEYS) for key in settings) else None)
