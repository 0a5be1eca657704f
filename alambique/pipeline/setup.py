"""Define what a task is handed when it builds its parts. A task thus needs to know neither the run nor its plan."""

from dataclasses import dataclass

from alambique.data.rows.split import Split
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.kernels.devices import Precision
from alambique.pipeline.inputs import Inputs, Stages
from alambique.runs.folder import RunFolder
from alambique.runs.signals import Signals
from alambique.trainer.distributed import ProcessGroup


@dataclass(frozen=True)
class Setup:
    inputs: Inputs
    stages: Stages
    split: Split
    vocabulary: Vocabulary
    run: RunFolder
    resumed: bool
    precision: Precision
    int16: bool
    one_copy: bool
    cached_teacher: bool
    micro_batch: int
    group: ProcessGroup
    signals: Signals
