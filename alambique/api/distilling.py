"""Shrink a model, and do the whole job of distilling, from Python."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from alambique.api.arguments import Data, Location, data_paths, location, required_paths, whole_number
from alambique.api.messages import showing_messages
from alambique.errors import InputError
from alambique.runs.launch import clock_start, processes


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
    data: Data,
    out: Location,
    teacher: Location | None = None,
    examples: Data = None,
    valid: Data = None,
    base: Location | None = None,
    size: float | None = None,
    minutes: float = 10,
    system: str | None = None,
    api_model: str | None = None,
    quant: str | None = None,
    version: str = "0.1.0",
    columns: Mapping[str, str] | None = None,
    device: str = "auto",
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Make a small model that does the task of the rows, and return what `distill --json` prints.

    The student's run is `out/student` and its release `out/release`. The same call resumes the work at any stage.
    """
    from alambique.distill.run import DistillOptions, run_stages

    started = clock_start()
    if not 0 < minutes < math.inf:
        raise InputError(f"minutes is {minutes}. Give a number above zero.")
    if teacher is None and (system or api_model):
        raise InputError(
            f"--{'system' if system else 'api-model'} is for the teacher. Give --teacher, or leave it out."
        )
    if processes() > 1:
        raise InputError("distill runs in one process. Start it without a launcher.")
    options = DistillOptions(
        required_paths(data), data_paths(examples), data_paths(valid), location(teacher), location(base),
        whole_number(size, "size"), minutes, system, api_model, quant and quant.lower(), version, dict(columns or {}),
        device, {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in (overrides or {}).items()},
    )  # fmt: skip
    return run_stages(options, Path(out), started)
