"""Score a model from Python."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from alambique.api.arguments import Data, Location, data_paths, location
from alambique.api.messages import showing_messages
from alambique.errors import InputError

FLAGS = {"last-word": "--last-word", "language": "--reply-language"}  # The other tasks' flags are their names.


@showing_messages()
def evaluate(
    model: Location,
    *,
    text: Data = None,
    choices: Data = None,
    last_word: Data = None,
    answers: Data = None,
    reply_language: Data = None,
    decisions: Data = None,
    suite: Location | None = None,
    shots: int | None = None,
    prompt: str | None = None,
    match: str | None = None,
    language: str | None = None,
    against: Location | None = None,
    limit: int | None = None,
    save: bool = False,
    predictions: Location | None = None,
    api_model: str | None = None,
    columns: Mapping[str, str] | None = None,
    device: str = "auto",
) -> list[dict[str, Any]]:
    """Score a model on each task that is given data, and return the results that `eval --json` prints."""
    from alambique.config.exams import TASK_KEYS
    from alambique.config.loading import build_suite
    from alambique.evals.run import EvalOptions
    from alambique.evals.run import evaluate as run_evaluation

    data = {"text": text, "choices": choices, "last-word": last_word, "answers": answers}
    data |= {"language": reply_language, "decisions": decisions}
    settings = {"shots": shots, "prompt": prompt, "match": match, "language": language}
    settings = {key: value for key, value in settings.items() if value is not None}
    tasks = [
        {"task": task, "data": path, "columns": dict(columns) if columns else None}
        | {key: value for key, value in settings.items() if task in TASK_KEYS[key]}
        for task, given in data.items()
        for path in data_paths(given)
    ]
    if not (tasks or suite):
        raise InputError("nothing to score. Give --text PATH, --choices PATH or another task; see --help.")
    if limit is not None and limit < 1:
        raise InputError(f"limit is {limit}. Give 1 or more.")
    for key in settings:
        if not any(key in task for task in tasks):
            flags = " or ".join(FLAGS.get(task, f"--{task}") for task in TASK_KEYS[key])
            raise InputError(f"--{key} goes with {flags}. In a suite, set {key} on each task.")
    specs = build_suite({"tasks": tasks}, "eval").tasks if tasks else []
    options = EvalOptions(
        Path(suite) if suite else None, location(against), limit, save, Path(predictions) if predictions else None,
        api_model, columns, device,
    )  # fmt: skip
    return run_evaluation(os.fspath(model), specs, options)
