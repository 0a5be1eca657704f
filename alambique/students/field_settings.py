"""Size a field student to its rows, the machine and the seconds that there are."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from alambique.config.schema import Fields
from alambique.errors import InputError
from alambique.fields.graph import FLOAT, Graph
from alambique.fields.sizes import FEATURE_WIDTH, Size, size_of
from alambique.runtime.plan import Plan
from alambique.runtime.student import open_session, usable_cores
from alambique.runtime.words import split_words
from alambique.students.protocol import Settings
from alambique.task.example import Example

FEWEST_PASSES = {True: 4, False: 3}  # The encoder gets as many layers as leave time for these.
TOKENS_A_WORD, ENCODER_OVERHEAD = 1.4, 1.8  # A layer costs this much more than its products.
# The keys of these three say whether there are spans. Training on a word costs as much as so many encoder weights.
STEP_COST = {True: 6e6, False: 3e6}
PASSES = {True: 10, False: 4}  # Past these, a network only learns its rows by heart.
SPAN_LAYERS = 6  # Deeper layers know more of the sentence and less of each word.
FEWEST_STEPS, USUAL_STEPS, BATCH_WORDS = 150, 2000, (300, 1500)
SWAPS_A_ROW, MOST_SWAPS = 4, 12_000
SMALLEST = 100_000


@cache
def seconds_a_weight() -> float:
    """Return what one core takes to put one word through one weight of an int8 encoder, by a timing probe."""
    graph, weights, tokens = Graph(), np.ones((1536, 384), np.float32), np.ones((32, 384), np.float32)
    graph.output("y", graph.linear(graph.input("x", FLOAT, 32, 384), weights, weights[:, 0].copy()), 32, 1536)
    session, times = open_session(graph.serialised()), []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(100):
            session.run(None, {"x": tokens})
        times.append((time.perf_counter() - started) / 100)
    return float(np.median(times)) / (len(tokens) * weights.size) * TOKENS_A_WORD * ENCODER_OVERHEAD


@dataclass(frozen=True)
class Load:
    """Describes how much there is to learn."""

    rows: int
    words_a_row: float
    has_spans: bool
    has_labels: bool
    swappable: bool
    outputs: int

    @staticmethod
    def of(examples: Sequence[Example], plan: Plan) -> "Load":
        sample = examples[:: 1 + len(examples) // 1000]
        words = sum(len(split_words(each.prompt.text)) for each in sample) / len(sample)
        outputs = plan.tag_count + sum(len(head.values) for head in plan.heads)
        return Load(
            len(examples),
            words,
            bool(plan.tags),
            bool(plan.heads),
            bool(plan.tags) and plan.root.kind != "edit",
            outputs,
        )


@dataclass(frozen=True)
class Sized:
    settings: Settings
    size: Size
    seconds: float  # All of its passes would take about this long.


def network_for(
    load: Load, config: dict[str, Any] | None, recipe: Fields, seconds: float, extra_rows: int = 0
) -> Sized:
    """Return the deepest network whose frozen pass leaves time to train, with as many rows as fit."""
    unit, whole = seconds_a_weight() * load.words_a_row, size_of(config, recipe, 10 * load.rows, load.outputs)
    layer, step = unit * whole.layer / usable_cores(), unit * STEP_COST[load.has_spans]
    depth = min(whole.layers, SPAN_LAYERS) if load.has_spans else whole.layers
    # Two passes over more rows beat more passes over fewer, but a few layers are worth more than the last rows.
    rows = max(1, min(load.rows, recipe.rows, int(seconds / (2 * step + min(depth, 2) * layer))))
    held_out = min(1000, load.rows // 12)
    encoding = max(seconds - FEWEST_PASSES[load.has_spans] * rows * step, seconds / 4)
    layers = min(depth, int(encoding / (layer * (rows + held_out)))) if layer else 0
    row_seconds = layers * layer + PASSES[load.has_spans] / 2 * step
    spare = int((seconds - held_out * layers * layer) / row_seconds) - rows
    swaps = max(0, min(SWAPS_A_ROW * rows, MOST_SWAPS, spare)) if load.swappable else 0
    words = (rows + swaps + extra_rows) * load.words_a_row
    tokens = PASSES[load.has_spans] * words
    batch = int(np.clip(tokens / USUAL_STEPS, *BATCH_WORDS))
    settings: Settings = {"fields.layers": layers} if config else {}
    settings |= {"fields.rows": rows} if rows < load.rows else {}
    settings |= {"fields.swapped_rows": swaps} if swaps else {}
    settings |= {"fields.batch_words": batch, "budget.tokens": math.ceil(max(tokens, FEWEST_STEPS * batch))}
    size = size_of(config, recipe.model_copy(update={"layers": layers}), 10 * load.rows, load.outputs)
    return Sized(settings, size, (rows + swaps + held_out) * layers * layer + tokens / load.words_a_row * step)


def tiny_shape(load: Load, config: dict[str, Any] | None, size: int) -> Settings:
    """Return the keys of the largest network of at most `size` parameters that has none of the encoder's layers."""
    check_size(size)
    width = int(np.clip(16 * round((size / 60) ** 0.5 / 24), 16, 128))
    shape: dict[str, Any] = {"width": width, "layers": 0, "linear_seconds": 0.0, "features": 1, "vocabulary": 500}
    shape |= {"embedding": int(np.clip(16 * round(size**0.5 / 400), 16, 128))} if config else {}
    room = size - size_of(config, Fields(**shape), 1, load.outputs).parameters
    shape["features"] = max(1, int(room * (0.25 if config else 1) / FEATURE_WIDTH))
    shape["vocabulary"] += max(0, int(0.75 * room / shape["embedding"])) if config else 0
    return {f"fields.{key}": value for key, value in shape.items()}


def check_size(size: int) -> None:
    if size < SMALLEST:
        raise InputError(f"--size {size:,}: give at least {SMALLEST:,} parameters, such as 1e6.")
