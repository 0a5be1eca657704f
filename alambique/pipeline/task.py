"""Define what differs between kinds of model, so that the rest of the pipeline never asks which kind it has."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from alambique.config.schema import Recipe
from alambique.data.files.finding import Finder, find_files
from alambique.data.rows.split import Split
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.pipeline.decision import DecisionTask
from alambique.pipeline.inputs import Inputs, Stages, gather
from alambique.pipeline.lm import LanguageTask
from alambique.runs.folder import RunFolder, Summary
from alambique.runs.state import Figures

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from alambique.logits.cache import CachedTeacher
    from alambique.models.resolve import ModelRef
    from alambique.pipeline.setup import Setup
    from alambique.trainer.loop import BatchSource
    from alambique.trainer.objective import Objective


class Parts(Protocol):
    """Holds what a task gives the training loop."""

    @property
    def source(self) -> "BatchSource": ...
    @property
    def model(self) -> "PreTrainedModel": ...
    @property
    def objective(self) -> "Objective": ...
    @property
    def cache(self) -> "CachedTeacher | None": ...
    @property
    def facts(self) -> Mapping[str, dict[str, Any]]: ...
    @property
    def valid_tokens(self) -> int: ...
    def validate(self) -> Figures: ...
    def rehearse(self, every: int, /) -> float: ...
    def save(self, folder: Path, /) -> None: ...


class Task(Protocol):
    """Describes one kind of model. Its constructor checks the inputs, and only the last two methods import torch."""

    metrics: ClassVar[tuple[str, ...]]  # These are the keys of its validation.
    ranked_by: ClassVar[str]  # This metric is comparable between runs, and lower is better.
    predicts_tokens: ClassVar[bool]
    inputs: Inputs
    given_vocabulary: Vocabulary | None
    adds_chat: bool  # Whether the run gives its model a chat template.

    def __init__(self, inputs: Inputs) -> None: ...

    def stages(self) -> Stages:
        """Return the weights of the sources at each stage of the run."""

    def split(self) -> Split:
        """Choose the validation documents."""

    def vocabulary(self, split: Split) -> Vocabulary:
        """Return the tokenizer, training one if none was given."""

    def preview(self, vocabulary: Vocabulary | None) -> list[dict[str, Any]]:
        """Show and return how each source's rows are read, once they have been split. Raise if none can be learned."""

    def facts(self) -> dict[str, Any]:
        """Return what this kind adds to a new run's summary."""

    def save_inputs(self, folder: Path) -> None:
        """Store what this kind derives from the data once."""

    def row_tokens(self) -> tuple[int, int, int]:
        """Return the tokens of a typical row, of the longest, and of what all rows of a batch share."""

    @staticmethod
    def quality(summary: Summary) -> str:
        """Put a finished run's main metric in words."""

    @staticmethod
    def first_command(run: RunFolder) -> str:
        """Return a command that tries the finished model."""

    def skeleton(self, vocabulary: Vocabulary | None, teacher: "ModelRef | None" = None) -> "PreTrainedModel":
        """Return the model to train, or its teacher, without weights."""

    def build(self, setup: "Setup") -> Parts:
        """Build the batch source, the model, the objective and the validation."""


TASKS: dict[str, type[Task]] = {"lm": LanguageTask, "decision": DecisionTask}  # The key is train.objective.


def open_task(recipe: Recipe, pinned_before: Mapping[str, str], find: Finder = find_files) -> Task:
    """Find and check all that a recipe points to. A name in `pinned_before` keeps that commit."""
    return TASKS[recipe.train.objective](gather(recipe, pinned_before, find))
