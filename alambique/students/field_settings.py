"""Size a field student to its rows, the machine and the seconds that there are."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from alambique.config.contest import Contest
from alambique.config.schema import Fields
from alambique.errors import InputError
from alambique.fields.graph import FLOAT, Graph
from alambique.fields.more_rows import is_swappable
from alambique.fields.sizes import FEATURE_WIDTH, Size, size_of
from alambique.runtime.plan import Plan
from alambique.runtime.student import open_session, usable_cores
from alambique.runtime.words import split_words
from alambique.students.protocol import Settings
from alambique.task.example import Example

TOKENS_A_WORD, ENCODER_OVERHEAD = 1.4, 1.8  # A layer costs this much more than its products.
SPANS_COST, LABELS_COST = 6e6, 3e6  # Training on a word costs as much as encoding it with so many weights.
FEWEST_PASSES = 3  # The encoder gets as many layers as leave time for these.
FEWEST_STEPS, USUAL_STEPS, BATCH_WORDS = 150, 1500, (300, 1000)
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
    labels: int
    swappable: bool
    outputs: int
    linear_score: float
    contest: Contest

    @staticmethod
    def of(examples: Sequence[Example], plan: Plan, linear_score: float, contest: Contest) -> "Load":
        sample = examples[:: 1 + len(examples) // 1000]
        words = sum(len(split_words(each.prompt.text)) for each in sample) / len(sample)
        labels = sum(len(head.values) for head in plan.heads)
        swappable = is_swappable(plan)
        outputs = plan.tag_count + labels
        return Load(len(examples), words, bool(plan.tags), labels, swappable, outputs, linear_score, contest)

    @property
    def is_noisy(self) -> bool:
        """Say whether the answers are labels that many rows have left hard to predict."""
        return not self.has_spans and self.linear_score < self.contest.noisy and self.rows >= self.contest.few_rows

    @property
    def practice(self) -> tuple[int, int]:
        """Return the passes to make, and the rows to add by swapping."""
        contest, are_few = self.contest, self.rows < self.contest.few_rows
        if not self.has_spans:
            return contest.noisy_passes if self.is_noisy else contest.label_passes, 0
        if are_few:
            return contest.few_rows_passes, min(4 * self.rows, contest.few_rows) * self.swappable
        swaps = min(self.rows, contest.most_swaps) * self.swappable
        return (contest.mixed_passes, swaps) if self.labels else (contest.span_passes, 0)

    def depth(self, layers: int) -> int:
        """Return how many of an encoder's layers are of use."""
        contest = self.contest
        useful = contest.few_labels_layers if 0 < self.labels <= contest.few_labels else contest.span_layers
        return min(layers, useful) if self.has_spans else layers


@dataclass(frozen=True)
class Sized:
    settings: Settings
    size: Size


def network_for(
    load: Load, config: dict[str, Any] | None, recipe: Fields, seconds: float, extra_rows: int = 0
) -> Sized:
    """Return the deepest network whose frozen pass leaves time to train, with as many rows as fit."""
    unit, whole = seconds_a_weight() * load.words_a_row, size_of(config, recipe, 10 * load.rows, load.outputs)
    layer, step = unit * whole.layer / usable_cores(), unit * (SPANS_COST if load.has_spans else LABELS_COST)
    passes, wanted_swaps = load.practice
    depth = load.depth(whole.layers)
    # Two passes over more rows beat more passes over fewer, but a few layers are worth more than the last rows.
    rows = max(1, min(load.rows, recipe.rows, int(seconds / (2 * step + min(depth, 2) * layer))))
    held_out = min(1000, load.rows // 12)
    encoding = max(seconds - min(FEWEST_PASSES, passes) * rows * step, seconds / 4)
    layers = min(depth, int(encoding / (layer * (rows + held_out)))) if layer else 0
    row_seconds = layers * layer + 0.7 * passes * step
    spare = int((seconds - held_out * layers * layer) / row_seconds) - rows
    swaps = max(0, min(wanted_swaps, spare))
    words = (rows + swaps + extra_rows) * load.words_a_row
    tokens = passes * words
    batch = int(np.clip(tokens / USUAL_STEPS, *BATCH_WORDS))
    settings: Settings = {"fields.layers": layers} if config else {}
    if load.is_noisy and layers:
        rates = {"optimizer.muon_lr": load.contest.noisy_muon_lr, "optimizer.adamw_lr": load.contest.noisy_adamw_lr}
        settings |= rates | {"fields.features": 1}
    settings |= {"fields.rows": rows} if rows < load.rows else {}
    settings |= {"fields.swapped_rows": swaps} if swaps else {}
    settings |= {"fields.batch_words": batch, "budget.tokens": math.ceil(max(tokens, FEWEST_STEPS * batch))}
    size = size_of(config, recipe.model_copy(update={"layers": layers}), 10 * load.rows, load.outputs)
    return Sized(settings, size)


def with_unanswered(load: Load, settings: Settings, unanswered: int, spare: float) -> Settings | None:
    """Return the keys that add unanswered rows to a network's `settings`, given `spare` times the time that it took.

    Such a row goes through the encoder twice and gets half the passes, so it costs about what an answered one did.
    """
    own = settings.get("fields.rows", load.rows) + settings.get("fields.swapped_rows", 0)
    if (added := min(unanswered, int(own * (spare - 1.5)))) < min(unanswered, load.rows / 2):
        return None
    tokens = math.ceil(settings["budget.tokens"] + load.practice[0] / 2 * added * load.words_a_row)
    batch = int(np.clip(tokens / USUAL_STEPS, *BATCH_WORDS))
    return {"fields.unanswered_rows": added, "fields.batch_words": batch, "budget.tokens": tokens}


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
