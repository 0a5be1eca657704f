"""Write a field student's model folder: one ONNX graph with the parts that pay, and config.json."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from alambique.config.schema import Fields
from alambique.fields.dataset import Dataset
from alambique.fields.graph import Graph
from alambique.fields.linear import Linear, fit_linear
from alambique.fields.linear_graph import add_linear
from alambique.fields.mixing import Mixer, Outputs, best_mix
from alambique.files import write_json
from alambique.runtime.student import FORMAT, MODEL_FILE, open_session
from alambique.runtime.words import context_keys, text_keys

MODEL_TYPE = "field-student"


@dataclass(frozen=True)
class Part:
    outputs: Outputs
    parameters: int
    add_to: Callable[[Graph], None]
    tokenizer: str | None = None
    encoder_window: int = 0


def linear_part(linear: Linear, dataset: Dataset) -> Part:
    add_linear(graph := Graph(), linear)
    session, tags, labels = open_session(graph.serialised()), [], []
    for row in dataset.dev:
        given = {"context_keys": context_keys(row.keys)} if linear.tags else {}
        if linear.labels:
            given["text_keys"], given["text_counts"] = text_keys(row.text.text, row.keys)
        found = session.run(None, given)
        labels.append(found[0] if linear.labels else linear.bias)
        tags.append(found[-1] if linear.tags else np.zeros((len(row.keys), 1), np.float32))
    return Part(Outputs(tags, np.stack(labels), linear.moves), linear.parameters, partial(add_linear, linear=linear))


def learning_curve(dataset: Dataset, settings: Fields) -> list[list[float]]:
    """Return the linear part's dev score from an eighth, a quarter and half of the rows, with their number."""
    mixer, points = Mixer(dataset), []
    for rows in (dataset.train[::8], dataset.train[::4], dataset.train[::2]):
        linear = fit_linear(dataset.plan, rows, settings.linear_seconds, settings.linear_weights)
        points.append([len(rows), mixer.mix({"linear": linear_part(linear, dataset).outputs}).score])
    return points


def save_student(dataset: Dataset, parts: Mapping[str, Part], folder: Path) -> dict[str, Any]:
    """Write the student, and return its figures on the dev rows."""
    mixer, groups = Mixer(dataset), [[name] for name in parts] + [list(parts)] * (len(parts) > 1)
    mixes = [mixer.mix({name: parts[name].outputs for name in group}) for group in groups]
    chosen, graph = best_mix(mixes), Graph()
    kept = [parts[name] for name in chosen.parts]
    for part in kept:
        part.add_to(graph)
        if part.tokenizer:
            (folder / "tokenizer.json").write_bytes(part.tokenizer.encode())
    (folder / MODEL_FILE).write_bytes(graph.serialised())
    tried = [
        {"parts": mix.parts, "score": mix.score, "parameters": sum(parts[name].parameters for name in mix.parts)}
        for mix in mixes
    ]
    settings, score = mixer.settings(chosen, max(part.encoder_window for part in kept))
    student: dict[str, Any] = {
        "format": FORMAT,
        "kind": dataset.task.kind,
        "metric": dataset.task.metric,
        "parts": chosen.parts,
        "parameters": sum(part.parameters for part in kept),
        "tried": tried,
        "ceiling": mixer.ceiling(),
        "settings": asdict(settings),
        "plan": asdict(dataset.plan),
    }
    write_json(folder / "config.json", {"model_type": MODEL_TYPE, "student": student})
    figures = {"valid_loss": chosen.loss, "valid_accuracy": score, "dev_score": score, "dev_loss": chosen.loss}
    return figures | {key: student[key] for key in ("parameters", "ceiling", "parts")}
