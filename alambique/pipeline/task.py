"""Define what differs between kinds of model, so that the rest of the pipeline never asks which kind it has."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

from alambique.config.schema import Recipe
from alambique.data.files.finding import Finder, find_files
from alambique.data.rows.split import Split
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.pipeline.decision import DecisionTask
from alambique.pipeline.fields import FieldTask
from alambique.pipeline.inputs import Inputs, Stages, gather
from alambique.pipeline.lm import LanguageTask
from alambique.runs.folder import RunFolder, Summary
from alambique.runs.state import Figures

if TYPE_CHECKING:
    from torch import nn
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
    def model(self) -> "nn.Module": ...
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
    def save(self, folder: Path, /) -> dict[str, Any] | None:
        """Write the model. If it is more than the trained weights, return the figures that then hold."""


class Task(Protocol):
    """Describes one kind of model. Its constructor checks the inputs, and only the last method imports torch."""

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

    def validation_rows(self, split: Split) -> list[object]:
        """Return each row that validates and is not trained on, with its answer, as JSON can hold it."""

    def vocabulary(self, split: Split) -> Vocabulary:
        """Return the tokenizer, training one if none was given."""

    def preview(self, vocabulary: Vocabulary | None) -> list[dict[str, Any]]:
        """Show and return how each source's rows are read, once they have been split. Raise if none can be learned."""

    def facts(self) -> dict[str, Any]:
        """Return what this kind adds to a new run's summary."""

    def save_inputs(self, folder: Path) -> None:
        """Store what this kind derives from the data once."""

    def restore_inputs(self, run: RunFolder) -> None:
        """Take up what `save_inputs` stored, before a run is resumed."""

    @staticmethod
    def quality(summary: Summary) -> str:
        """Put a finished run's main metric in words."""

    @staticmethod
    def first_command(run: RunFolder) -> str:
        """Return a command that tries the finished model."""

    def build(self, setup: "Setup") -> Parts:
        """Build the batch source, the model, the objective and the validation."""


@runtime_checkable
class Transformer(Protocol):
    """Describes a task that trains a transformers model, whose memory has to be planned."""

    def row_tokens(self) -> tuple[int, int, int]:
        """Return the tokens of a typical row, of the longest, and of what all rows of a batch share."""

    def skeleton(self, vocabulary: Vocabulary | None, teacher: "ModelRef | None" = None) -> "PreTrainedModel":
        """Return the model to train, or its teacher, without weights."""


@runtime_checkable
class Direct(Protocol):
    """Describes a task whose recipe may ask for a model that a library fits, with no steps to take."""

    def fit_without_steps(self, folder: Path) -> dict[str, Any]:
        """Write the model, and return what the summary gains."""


# The key is train.objective.
TASKS: dict[str, type[Task]] = {"lm": LanguageTask, "decision": DecisionTask, "fields": FieldTask}


def open_task(recipe: Recipe, pinned_before: Mapping[str, str], find: Finder = find_files) -> Task:
    """Find and check all that a recipe points to. A name in `pinned_before` keeps that commit."""
    return TASKS[recipe.train.objective](gather(recipe, pinned_before, find))
