"""Have a teacher answer rows, from Python."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from alambique.api.arguments import Data, Location, data_paths, required_paths, whole_number
from alambique.api.messages import showing_messages


@showing_messages()
def label(
    teacher: Location,
    *,
    data: Data,
    out: Location,
    examples: Data = None,
    system: str | None = None,
    api_model: str | None = None,
    limit: int | None = None,
    columns: Mapping[str, str] | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Have a teacher answer the rows, write them to the .jsonl file `out`, and return what `label --json` prints.

    The teacher is a model, a .gguf file or the URL of an OpenAI-compatible API. The same call resumes the work.
    """
    from alambique.teacher.labelling import TeacherOptions
    from alambique.teacher.labelling import label as run_label

    options = TeacherOptions(os.fspath(teacher), system, api_model, device)
    most = whole_number(limit, "limit")
    return run_label(options, required_paths(data), Path(out), data_paths(examples), most, columns or None)
