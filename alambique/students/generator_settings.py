"""Choose a generator's shape and settings from the task's rows and the minutes that there are."""

import heapq
import math
import re
from collections.abc import Sequence
from statistics import fmean

from alambique.config.loading import read_table
from alambique.models.resolve import ModelRef
from alambique.recipes.builtin import builtin_file
from alambique.shrink.shapes import BLOCK, Shape
from alambique.students.field_settings import check_size, seconds_a_weight
from alambique.students.protocol import Settings, Wishes
from alambique.task.example import Example

RECIPE = "task-student"
CHARS_PER_TOKEN = 2  # A task's tokenizer gives each space a token of its own.
TOKEN = re.compile(r"[A-Za-z]{1,3}|.", re.DOTALL)
MAX_CONTEXT, OUTLIER = 8192, 3
FEWEST_STEPS = {"fresh": 1500, "pretrained": 200}
MOST_STEPS_A_MINUTE = 2000
SCORED_ROWS, CHARS_A_WORD = 225, 5
GENERATING_COST = 17  # On one core, llama.cpp takes this many times as long to write a word as an encoder to read one.
SMALL_BASE = 30_000_000


def settings_for(rows: Sequence[Example], base: ModelRef | None, wishes: Wishes) -> Settings:
    """Return the recipe keys that fit the student to these rows. The whole job's minutes set its size."""
    contest, minutes = wishes.contest, wishes.minutes
    recipe = read_table(builtin_file(RECIPE))
    lengths = [(len(row.prompt.text) + len(row.answer or "")) / CHARS_PER_TOKEN + 2 for row in rows]
    usual = recipe["data"]["context"]
    context = min(usual * math.ceil(_most_tokens(rows) / usual), MAX_CONTEXT, (base and base.context) or MAX_CONTEXT)
    scale = (minutes / 10) ** contest.growth
    tokens_per_step, settings = usual * max(2, round(contest.batch_at_ten_minutes * scale)), Settings()
    if base is None:
        default = max(contest.fewest_parameters, round(contest.parameters_at_ten_minutes * scale))
        settings |= fresh_shape(wishes.size or min(default, contest.most_parameters))
        if len(rows) <= contest.rows_a_minute_for_more_swaps * minutes:
            settings["data.swap"] = contest.more_swaps
    elif parameters_of(base) <= SMALL_BASE:
        settings |= {"optimizer.muon_lr": 0.003, "optimizer.adamw_lr": 0.002}
    else:
        tokens_per_step = 512
        settings |= {"optimizer.name": "adamw", "optimizer.adamw_lr": 2e-4, "data.valid_tokens": 2000}
    batch = max(1, round(tokens_per_step / context))
    settings |= {"data.context": context, "train.batch": batch}
    passes = contest.pretrained_passes if base else contest.fresh_passes
    steps = max(FEWEST_STEPS["pretrained" if base else "fresh"], math.ceil(passes * sum(lengths) / (batch * context)))
    # A limit that is out of reach is left out, since only a run without one drops a thread on a busy machine.
    if steps < minutes * MOST_STEPS_A_MINUTE:
        settings["budget.steps"] = steps
    stated = {
        f"{section}.{key}": v for section, keys in recipe.items() if isinstance(keys, dict) for key, v in keys.items()
    }
    return {key: value for key, value in settings.items() if base or stated.get(key) != value}


def _most_tokens(rows: Sequence[Example]) -> int:
    """Return about the most tokens that a row can take. Each digit, space and sign may be one."""
    texts = heapq.nlargest(max(50, len(rows) // 50), (row.prompt.text + (row.answer or "") for row in rows), key=len)
    # A rare row that is far longer is left out, since its context would slow every step.
    usual = len(texts[min(len(rows) // 100, len(texts) - 1)])
    kept = [text for text in texts if len(text) <= OUTLIER * usual][:50]
    return 2 + max(len(TOKEN.findall(text)) for text in kept)


def scoring_seconds(rows: Sequence[Example], base: ModelRef) -> float:
    """Estimate how long a tuned `base` takes to answer the dev and test rows. Reading is faster than writing."""
    sample = rows[:: 1 + len(rows) // 1000]
    words = fmean(len(row.prompt.text) / 3 + len(row.answer or "") for row in sample) / CHARS_A_WORD
    return SCORED_ROWS * words * parameters_of(base) * GENERATING_COST * seconds_a_weight()


def parameters_of(base: ModelRef) -> int:
    from alambique.models.tensors import index_folder

    return sum(math.prod(tensor.shape) for tensor in index_folder(base.base.fetch()).values())


def fresh_shape(size: int) -> Settings:
    """Return the largest shape of at most `size` parameters, in proportions that suit a small model."""
    check_size(size)
    vocabulary = min(read_table(builtin_file(RECIPE))["tokenizer"]["vocab_size"], max(512, size // 300))
    shapes = [
        Shape("qwen3", layers, hidden, BLOCK * (5 * hidden // (2 * BLOCK)), hidden // BLOCK, 1, BLOCK, vocabulary,
              tied=True, attention_bias=False, ffn_bias=False)
        for hidden in range(BLOCK, 4097, BLOCK)
        for layers in range(min(4, hidden // BLOCK + 1), max(5, hidden // 48 + 2))
    ]  # fmt: skip
    best = max((shape for shape in shapes if shape.parameters <= size), key=lambda shape: shape.parameters)
    sizes = {f"model.{key}": getattr(best, key) for key in ("hidden", "layers", "heads", "kv_heads", "ffn")}
    return sizes | {"tokenizer.vocab_size": vocabulary}
