"""A schedule maps progress, from 0 to 1, to a factor on the learning rate. It never needs to know the total steps."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

Name = Literal["wsd", "constant", "linear", "cosine"]


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up over the first `warmup` of the run, then the named shape. Only `wsd` reads `cooldown`."""

    name: Name = "wsd"
    warmup: float = 0.02
    cooldown: float = 0.25

    def __post_init__(self) -> None:
        if self.name not in get_args(Name):
            raise ValueError(f"no schedule named {self.name!r}; choose from {', '.join(get_args(Name))}")
        if not (0 <= self.warmup < 1 and 0 <= self.cooldown <= 1):
            raise ValueError("warmup and cooldown are shares of the run, between 0 and 1")
        if self.name == "wsd" and self.warmup + self.cooldown > 1:
            raise ValueError("warmup and cooldown together exceed the whole run")

    def __call__(self, progress: float) -> float:
        progress = min(max(progress, 0.0), 1.0)
        if progress < self.warmup:
            return progress / self.warmup
        if self.name == "constant":
            return 1.0
        if self.name == "wsd":
            cooled = progress - (1 - self.cooldown)
            # 1 - sqrt(t) ends at a lower loss than a straight line (Hägele et al., arXiv 2405.18392).
            return 1.0 - math.sqrt(min(1.0, cooled / self.cooldown)) if cooled > 0 else 1.0
        decayed = (progress - self.warmup) / (1 - self.warmup)
        return 1.0 - decayed if self.name == "linear" else (1.0 + math.cos(math.pi * decayed)) / 2
