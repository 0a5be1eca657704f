"""The peer: transformers' Trainer with fused AdamW, on a recipe's shape and Alambique's tokenizer and data.

Run by the other benchmarks. With --minutes it warms up, holds and cools down fully by the clock, which starts at
its first step: its own start-up and tokenising are free.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from alambique.data.files.finding import find_files
from alambique.data.rows.readers import Reading, read_file
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.models.load import fresh_config, save_model
from alambique.pipeline.opening import Request
from alambique.schedules import Schedule


class Clock(TrainerCallback):
    def __init__(self, seconds: float | None) -> None:
        self.seconds, self.marks = seconds, []

    def progress(self) -> float:
        return (time.monotonic() - self.marks[0]) / self.seconds if self.seconds and self.marks else 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.marks.append(time.monotonic())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.marks.append(time.monotonic())
        control.should_training_stop |= self.progress() >= 1


def packed_rows(data: str, vocabulary: Vocabulary, context: int, most: float) -> list[dict[str, torch.Tensor]]:
    texts = [document.text for file in find_files(data) for document in read_file(file, Reading(), Counter())]
    tokens = []
    for ids in vocabulary.encode_all(texts):
        tokens += [vocabulary.end, *ids]
        if len(tokens) > most * context:
            break
    rows = torch.tensor(tokens[: len(tokens) // context * context]).view(-1, context)
    return [{"input_ids": row, "labels": row} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("recipe", "data", "tokenizer"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--precision", choices=("fp32", "bf16"), required=True)
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--out", type=Path)
    given = parser.parse_args()

    recipe, vocabulary = Request(given.recipe, {}).new_recipe(), Vocabulary.load(Path(given.tokenizer))
    context, step_rows = recipe.data.context, given.batch * given.accumulate
    torch.manual_seed(0)
    config = fresh_config(recipe.model, vocabulary.size, vocabulary.end, context)
    config.initializer_range = 0.02  # transformers' default, whatever the recipe has tuned
    model = AutoModelForCausalLM.from_config(config)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim > 1], "weight_decay": 0.1},
        {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, given.lr, betas=(0.9, 0.95), fused=True)
    clock = Clock(given.minutes and 60 * given.minutes)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda _: Schedule()(clock.progress()) if given.minutes else 1
    )
    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            per_device_train_batch_size=given.batch,
            gradient_accumulation_steps=given.accumulate,
            max_steps=given.steps or 10**9,
            bf16=given.precision == "bf16",
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = packed_rows(given.data, vocabulary, context, given.steps * step_rows if given.steps else float("inf"))
        Trainer(model, settings, train_dataset=rows, optimizers=(optimizer, schedule), callbacks=[clock]).train()
    if given.out:
        save_model(model, vocabulary, given.out)
    step_seconds = median(b - a for a, b in pairwise(clock.marks[1:]))
    tokens = step_rows * context
    print(json.dumps({"tokens_per_second": tokens / step_seconds, "tokens": tokens * (len(clock.marks) - 1)}))


if __name__ == "__main__":
    main()
