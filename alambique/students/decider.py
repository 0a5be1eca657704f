"""Propose a decision model: a whole encoder, tuned to match a text with its label's name. It suits few rows a label."""

import logging
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from alambique.decide import portable
from alambique.decide.model import load_decider
from alambique.decide.portable import ONNX_FILE, Decider
from alambique.errors import InputError
from alambique.formatting import counted
from alambique.models.resolve import ModelRef, resolve
from alambique.models.students import is_encoder, is_encoder_for_fields
from alambique.runtime.prediction import Prediction, Predictor
from alambique.students.asking import write_surest
from alambique.students.fields import LARGE_FOR_LABELS
from alambique.students.protocol import Brief, Candidate, Export, ShippedAs, Standing, Wishes
from alambique.task.description import Task

NAME = "decision"
PARAMETERS = {"dinah-mini": 23_000_000, "dinah-multilingual": 118_000_000}
FEWEST_STEPS, BATCH = 200, 32
FEWEST_SECONDS = 45
LONGEST_CHARS = 1000  # It reads 512 tokens, and refuses more.
SPREAD_SHARE, FIRST_SHARE = 0.93, 0.25

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Deciding:
    decider: Decider

    def predict(self, inputs: Sequence[str]) -> list[Prediction]:
        if not (options := self.decider.layout.head.options):
            raise InputError("the model was trained on no single set of labels. Use `alambique decide`.")
        passes = [self.decider.layout.lay_out(text, self.decider.layout.head.question, options) for text in inputs]
        decisions = [self.decider.conclude(options, cosines) for cosines in self.decider.cosines(passes)]
        return [Prediction(each.choice, each.confidence) for each in decisions]


class DecisionStudent:
    name = NAME
    format: ShippedAs = "onnx"
    closing_seconds = 30.0

    def check(self, task: Task | None, wishes: Wishes) -> bool:
        if wishes.format == "gguf":
            return False
        if not (base := wishes.base):
            return task is None or task.kind == "label"
        if not is_encoder(base) or is_encoder_for_fields(base):
            return False
        if task and task.kind != "label":
            raise InputError(
                f"--base {base.name} can only pick a label, and these answers are not labels. Give a BERT."
            )
        if wishes.size:
            raise InputError(f"--size cannot cut {base.name}. Leave one of them out.")
        return True

    def sample(self, wishes: Wishes) -> Candidate:
        return Candidate(NAME, NAME, "dinah-mini", {})

    def propose(self, brief: Brief, standings: Sequence[Standing], seconds: float) -> Candidate | None:
        wishes, own = brief.wishes, [each for each in standings if each.candidate.student == NAME]
        recipe = "dinah-mini" if wishes.base or brief.is_english else "dinah-multilingual"
        spreads = brief.can_teach
        if len(own) > spreads or any(each.score is None for each in own):
            return None
        if not (wishes.base or own or self._is_worth_trying(brief, standings, seconds, recipe)):
            return None
        rows, base, data = len(brief.train), wishes.base.spec if wishes.base else None, tuple[str, ...]()
        if own:
            base, data = str(brief.folder / NAME), (str(self._spread(brief)),)
            rows += len(brief.unanswered)
        # A step encodes every label once, and enough rows should share that cost.
        batch = max(BATCH, min(len({row.answer for row in brief.train}) // 2, rows // 100))
        steps = math.ceil(wishes.contest.decision_passes * rows / batch)
        settings = {"train.batch": batch, "budget.steps": max(FEWEST_STEPS, steps)}
        minutes = (seconds - self.closing_seconds) / 60 * (FIRST_SHARE if spreads and not own else 1)
        return Candidate(f"{NAME}-spread" if own else NAME, NAME, recipe, settings, minutes, base, data=data)

    def _is_worth_trying(self, brief: Brief, standings: Sequence[Standing], seconds: float, recipe: str) -> bool:
        labels, size = {row.answer for row in brief.train}, brief.wishes.size
        enough = brief.wishes.contest.decision_rows_a_label * len(labels)
        real = sum(row.origin != "written" for row in brief.train)  # Written rows say little more than the names.
        # Rows that were chosen for a teacher are the hard ones, and a self-taught network makes far more of those.
        were_chosen = brief.can_teach and 2 * sum(row.origin == "teacher" for row in brief.train) > real
        few = real < enough and not were_chosen
        fits = (not size or size >= PARAMETERS[recipe]) and "" not in labels and 1 < len(labels) <= 1000
        short = all(len(row.prompt.text) <= LONGEST_CHARS for row in brief.train)
        failed = any(each.score is None for each in standings)  # An encoder could not be had.
        solved = any((each.score or 0) > 0.99 for each in standings)
        outclassed = any(each.candidate.recipe == LARGE_FOR_LABELS for each in standings)
        return (
            few
            and fits
            and short
            and not (failed or brief.wishes.is_offline or solved or outclassed)
            and seconds >= FEWEST_SECONDS + self.closing_seconds
        )

    def _spread(self, brief: Brief) -> Path:
        """Write the unanswered rows that the first model and their neighbours label most surely."""
        from alambique.decide.propagation import spread_labels

        log.info("\nLabelling %s by their neighbours.", counted(len(brief.unanswered), "row"))
        first = load_decider(resolve(str(brief.folder / NAME)), brief.wishes.device)
        known = [(row.prompt.text, row.answer or "") for row in brief.train]
        votes = spread_labels(first, known, [row.prompt.text for row in brief.unanswered])
        answers = [(row, *vote) for row, vote in zip(brief.unanswered, votes, strict=True) if vote]
        write_surest(file := brief.folder / "spread.jsonl", answers, SPREAD_SHARE, brief.task)
        return file

    def exports(self, wishes: Wishes) -> list[Export]:
        return [Export(), Export(int8=False)]

    def owns(self, model: ModelRef) -> bool:
        return model.decides

    def open(self, model: ModelRef, device: str, longest: int | None = None) -> AbstractContextManager[Predictor]:
        return nullcontext(_Deciding(load_decider(model, device)))

    def shipped(self, release: Path, longest: int) -> tuple[Path, AbstractContextManager[Predictor] | None]:
        return release / ONNX_FILE, nullcontext(_Deciding(portable.load(release)))
