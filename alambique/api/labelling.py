"""Have a teacher answer rows, from Python."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from alambique.api.arguments import Data, Location, data_paths, required_paths, whole_number
from alambique.api.messages import showing_messages
from alambique.errors import InputError

if TYPE_CHECKING:
    from alambique.teacher.labelling import TeacherOptions

MAX_CONCURRENCY = 512
OWN_FIELDS = {"model": "--api-model", "messages": "--system", "prompt": "--system", "tools": "--tools"}


@showing_messages()
def label(
    teacher: Location,
    *,
    data: Data,
    out: Location,
    examples: Data = None,
    system: str | None = None,
    system_file: Location | None = None,
    labels: Any = None,
    schema: Any = None,
    tools: Any = None,
    api_model: str | None = None,
    limit: int | None = None,
    max_requests: int | None = None,
    concurrency: int | None = None,
    request: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Have a teacher answer the rows, write them to the .jsonl file `out`, and return what `label --json` prints.

    The teacher is a model, a .gguf file or the URL of an OpenAI-compatible API. The same call resumes the work.
    `labels`, `schema` and `tools` are files or the values themselves, and `schema` may be a Pydantic model.
    """
    options = teacher_options(
        teacher, system=system, system_file=system_file, labels=labels, schema=schema, tools=tools,
        api_model=api_model, max_requests=max_requests, concurrency=concurrency, request=request, device=device,
    )  # fmt: skip
    from alambique.teacher.labelling import label as run_label

    most = whole_number(limit, "limit")
    return run_label(options, required_paths(data), Path(out), data_paths(examples), most, columns or None)


def teacher_options(
    teacher: Location,
    *,
    system: str | None = None,
    system_file: Location | None = None,
    labels: Any = None,
    schema: Any = None,
    tools: Any = None,
    api_model: str | None = None,
    max_requests: int | None = None,
    concurrency: int | None = None,
    request: Mapping[str, Any] | None = None,
    device: str = "auto",
    write: int | None = None,
) -> "TeacherOptions":
    """Check the teacher's keywords, which `label` and `distill` share, and read the files that they name."""
    from alambique.teacher.declared import read_shape, read_text

    if system is not None and system_file is not None:
        raise InputError("give either --system or --system-file.")
    if (whole_number(concurrency, "concurrency") or 0) > MAX_CONCURRENCY:
        raise InputError(f"--concurrency is {concurrency}, and the limit is {MAX_CONCURRENCY}.")
    fields = (
        system if system_file is None else read_text(system_file, "--system-file"), api_model, device,
        *read_shape(labels, schema, tools), whole_number(max_requests, "max_requests"),
        whole_number(concurrency, "concurrency"), _request_fields(request or {}),
        write and whole_number(write, "write"),
    )  # fmt: skip
    from alambique.teacher.labelling import TeacherOptions  # It loads torch, which a bad flag need not wait for.

    return TeacherOptions(os.fspath(teacher), *fields)


def _request_fields(request: Mapping[str, Any]) -> dict[str, Any]:
    for name in request:
        if name in OWN_FIELDS:
            raise InputError(f"--request cannot set {name}. Use {OWN_FIELDS[name]}.")
        if name in ("stream", "n"):
            raise InputError(f"--request cannot set {name}, since each row takes one whole answer.")
    try:
        return dict(json.loads(json.dumps(dict(request), allow_nan=False)))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"--request takes values that JSON can hold ({error}).") from error
