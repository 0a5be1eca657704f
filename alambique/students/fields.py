"""Propose field students: a linear one, a network, and then a larger one or one that the network teaches."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from alambique.config.loading import read_table
from alambique.config.schema import Fields
from alambique.errors import InputError
from alambique.fields.mixing import TELLING_DEV_ROWS
from alambique.models.resolve import ModelRef, resolve
from alambique.models.students import is_encoder_for_fields, load_student, stored_plan
from alambique.recipes.builtin import builtin_file
from alambique.runs.folder import RunFolder
from alambique.runtime.prediction import Predictor
from alambique.runtime.student import MODEL_FILE
from alambique.students.field_settings import Load, check_size, network_for, tiny_shape, with_unanswered
from alambique.students.protocol import LOW_CEILING, Brief, Candidate, Export, Settings, ShippedAs, Standing, Wishes
from alambique.task.description import Task

NAME = "fields"
LINEAR, WORDS = "field-linear", "field-words"
# These are the recipes for English and for other text.
SMALL, LARGE = ("field-student", "field-multilingual"), ("field-large", "field-large-multilingual")
LARGE_FOR_LABELS = "field-large-labels"
STARTING_SECONDS, SAVING_SHARE = 8, 0.06  # A network needs these beside its training.
FEWEST_SECONDS = 10

log = logging.getLogger(__name__)


class FieldsStudent:
    name = NAME
    format: ShippedAs = "onnx"
    closing_seconds = 8.0

    def check(self, task: Task | None, wishes: Wishes) -> bool:
        if wishes.base and (wishes.format == "gguf" or not is_encoder_for_fields(wishes.base)):
            return False
        if wishes.size:
            check_size(wishes.size)
        return True

    def sample(self, wishes: Wishes) -> Candidate:
        return Candidate("network", NAME, WORDS, {})

    def propose(self, brief: Brief, standings: Sequence[Standing], seconds: float) -> Candidate | None:
        wishes, contest, total = brief.wishes, brief.wishes.contest, 60 * brief.wishes.minutes
        own, only_teaches = [each for each in standings if each.candidate.student == NAME], wishes.format == "gguf"
        if only_teaches and (len(own) == 2 or len(own) < len(standings) or not brief.can_teach):
            return None
        if not own:
            curve = {"fields.curve_seconds": round(contest.curve_share * total, 1)}
            return Candidate(
                "linear", NAME, LINEAR, _linear_settings(wishes, seconds) | curve, competes=not only_teaches
            )
        linear, last = own[0], own[-1]
        seconds -= self.closing_seconds + STARTING_SECONDS + SAVING_SHARE * total
        if only_teaches or (linear.ceiling < LOW_CEILING[brief.task.metric] and wishes.format != "onnx"):
            seconds *= contest.before_generator_share
        plan = stored_plan(resolve(str(brief.folder / "linear")))
        load = Load.of(brief.train, plan, linear.score or 0.0, contest)
        if last is not linear and last.score is not None and not last.candidate.competes:
            return self._tiny(brief, load, last, max(seconds, FEWEST_SECONDS))
        best = max(each.score or 0.0 for each in own)
        is_solved = brief.dev_rows >= TELLING_DEV_ROWS and best >= min(contest.solved, linear.ceiling - 0.002)
        if (seconds < FEWEST_SECONDS or is_solved) and not (wishes.base and last is linear):
            return None
        seconds = max(seconds, FEWEST_SECONDS)
        if last is linear:
            return self._first_network(brief, load, seconds)
        may_grow = len(own) == 2 and brief.dev_rows >= TELLING_DEV_ROWS and last.candidate.recipe in SMALL
        return (
            (self._large_for_labels(brief, load, seconds) if may_grow and best < contest.easy else None)
            or self._self_taught(brief, load, own[1:], seconds)
            or (self._large_network(brief, load, seconds) if may_grow and best < contest.hard else None)
        )

    def _first_network(self, brief: Brief, load: Load, seconds: float) -> Candidate | None:
        # A sentence encoder is the better start for labels, and a larger, cased one for names that it never saw.
        finds_names = (
            load.swappable and load.labels <= load.contest.few_labels and load.linear_score < load.contest.easy
        )
        return (
            (self._large_network(brief, load, seconds) if finds_names else None)
            or self._network(brief, load, "network", recipe_for(brief), seconds)
            or self._network(brief, load, "network", WORDS, seconds)
        )

    def _large_network(self, brief: Brief, load: Load, seconds: float) -> Candidate | None:
        return self._large(brief, load, LARGE[not brief.is_english], seconds, load.contest.large_layers)

    def _large_for_labels(self, brief: Brief, load: Load, seconds: float) -> Candidate | None:
        """Return a network on a large sentence encoder, which makes up for rows that are few. It needs every layer."""
        are_few = load.rows < max(load.contest.few_rows, load.contest.few_rows_a_label * load.labels)
        if not (are_few and brief.task.kind in ("label", "labels") and brief.is_english):
            return None
        layers = read_table(builtin_file(LARGE_FOR_LABELS))["fields"]["layers"]
        return self._large(brief, load, LARGE_FOR_LABELS, seconds, layers)

    def _large(self, brief: Brief, load: Load, recipe: str, seconds: float, fewest_layers: int) -> Candidate | None:
        wishes = brief.wishes
        if wishes.base or wishes.size or wishes.is_offline or wishes.format == "gguf":
            return None
        return self._network(brief, load, "large-network", recipe, seconds, fewest_layers)

    def _network(
        self, brief: Brief, load: Load, name: str, recipe: str, seconds: float, fewest_layers: int = 0
    ) -> Candidate | None:
        """Return a network by this recipe, or None if its encoder is too slow or cannot be had."""
        wishes, table = brief.wishes, read_table(builtin_file(recipe))
        fitted = RunFolder(brief.folder / "linear").recipe().fields or Fields()
        linear: Settings = {f"fields.{key}": getattr(fitted, key) for key in ("linear_seconds", "linear_weights")}
        fields = Fields(**table.get("fields", {}))
        try:
            base = (wishes.base or resolve(table["model"]["base"])) if "model" in table else None
            sized = network_for(load, base.config if base else None, fields, seconds)
            if sized.size.layers < fewest_layers:
                return None
            if base:
                base.fetch()
        except InputError as error:
            if wishes.base:
                raise
            log.warning("The recipe %s is left out, since its encoder cannot be had: %s", recipe, error)
            return None
        parameters = sized.size.parameters + fitted.linear_weights
        if not (fits := not wishes.size or parameters <= wishes.size):
            sized = network_for(
                load, base.config if base else None, fields, seconds := load.contest.teacher_share * seconds
            )
        minutes, given = (seconds + STARTING_SECONDS) / 60, wishes.base.spec if wishes.base else None
        return Candidate(
            name, NAME, recipe, linear | sized.settings, minutes, given, competes=fits and wishes.format != "gguf"
        )

    def _tiny(self, brief: Brief, load: Load, teacher: Standing, seconds: float) -> Candidate:
        """Return a student within --size, which learns the teacher's probabilities on every row that can be had."""
        config = _encoder_config(brief, teacher)
        shape = tiny_shape(load, config, brief.wishes.size or 0)
        fields = Fields(**{key.removeprefix("fields."): value for key, value in shape.items()})
        sized = network_for(load, config, fields, seconds, len(brief.unanswered))
        return _taught_by(brief, teacher, "tiny", sized.settings | shape, seconds)

    def _self_taught(self, brief: Brief, load: Load, networks: Sequence[Standing], seconds: float) -> Candidate | None:
        """Return the best network again, which also learns its own view of the rows that have no answer."""
        # For spans, learning from its own guesses gained a network nothing.
        if not brief.can_teach or brief.task.kind != "label" or brief.wishes.size or networks[-1].candidate.teacher:
            return None
        for teacher in sorted((each for each in networks if each.loss is not None), key=lambda each: each.loss or 0.0):
            settings = teacher.candidate.settings
            if more := with_unanswered(load, settings, len(brief.unanswered), seconds / teacher.seconds):
                return _taught_by(brief, teacher, "self-taught", settings | more, seconds)
        return None

    def exports(self, wishes: Wishes) -> list[Export]:
        """Return one way: it was trained on the int8 encoder's own vectors, so rounding costs it nothing."""
        return [Export()]

    def owns(self, model: ModelRef) -> bool:
        return model.reads_fields

    def open(self, model: ModelRef, device: str, longest: int | None = None) -> AbstractContextManager[Predictor]:
        return nullcontext(load_student(model))

    def shipped(self, release: Path, longest: int) -> tuple[Path, AbstractContextManager[Predictor] | None]:
        return release / MODEL_FILE, self.open(ModelRef(release), "cpu")


def recipe_for(brief: Brief) -> str:
    """Return the recipe of the small network."""
    return WORDS if brief.wishes.is_offline else SMALL[not brief.is_english]


def _encoder_config(brief: Brief, standing: Standing) -> dict[str, Any] | None:
    spec = RunFolder(brief.folder / standing.candidate.name).recipe().model.base
    return resolve(spec).config if spec else None


def _taught_by(brief: Brief, teacher: Standing, name: str, settings: Settings, seconds: float) -> Candidate:
    run, minutes = str(brief.folder / teacher.candidate.name), (seconds + STARTING_SECONDS) / 60
    data = (str(brief.folder.with_name("unanswered.jsonl")),) * bool(brief.unanswered)
    return replace(
        teacher.candidate, name=name, settings=settings, minutes=minutes, teacher=run, data=data, competes=True
    )


def _linear_settings(wishes: Wishes, left: float) -> Settings:
    total, contest = 60 * wishes.minutes, wishes.contest
    seconds = max(contest.linear_share * total, min(total / 2, contest.linear_seconds))
    seconds = min(seconds, max(0.6 * left, 1))  # Reading very many rows may have taken most of the minutes.
    settings: Settings = {"fields.linear_seconds": round(seconds, 1)}
    is_tight = wishes.size and wishes.size < 2 * Fields().linear_weights
    return settings | ({"fields.linear_weights": wishes.size // 2} if wishes.size and is_tight else {})
