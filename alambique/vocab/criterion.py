"""What makes a token worth a row, for macro tokens and merges alike."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

# Above these scores of `Sample.copied`, text counts as a copy. A key in an answer often shares a word with the prompt
# ("playlist") without being copied from it, so only what is nearly always there counts.
COPIED = 0.1
COPIED_INTO_ANSWER = 0.85


def copy_limit(generated: np.ndarray) -> np.ndarray:
    return np.where(generated, COPIED_INTO_ANSWER, COPIED)


@dataclass(frozen=True)
class Criterion:
    by: Literal["cost", "frequency"]
    min_rows: int  # fewer would leave a row undertrained, and might spell out someone's private text

    def worth(self, saved: np.ndarray, price: np.ndarray) -> np.ndarray:
        """Of occurrences that each save `saved` tokens of `price`."""
        return saved * price if self.by == "cost" else (saved > 0).astype(float)
