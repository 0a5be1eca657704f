"""Propose field students: a linear one, then a network, and under --size a tiny one that the best of those teaches."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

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
from alambique.students.field_settings import Load, check_size, network_for, tiny_shape
from alambique.students.protocol import LOW_CEILING, Brief, Candidate, Export, Settings, ShippedAs, Standing, Wishes
from alambique.task.description import Task

NAME = "fields"
LINEAR, WORDS = "field-linear", "field-words"
# These are the recipes for English and for other text.
SMALL, LARGE = ("field-student", "field-multilingual"), ("field-large", "field-large-multilingual")
LINEAR_SHARE, CURVE_SHARE = 0.25, 0.02  # These are shares of the minutes.
LINEAR_SECONDS = 15  # In a job too short for a network, the linear student may take half of the time.
SOLVED = 0.998  # More time cannot help a student that scores this on the dev rows.
EASY, HARD = 0.97, 0.85  # These dev scores say when a larger encoder is worth trying.
LARGE_LAYERS = 3  # It is tried only if so many of its layers fit.
STARTING_SECONDS, SAVING_SHARE = 8, 0.06  # A network needs these beside its training.
FEWEST_SECONDS = 10
TEACHER_SHARE = 0.45
GENERATOR_LEAVES = 0.25  # Where a generator will follow, it needs the rest of the time.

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
        wishes, total = brief.wishes, 60 * brief.wishes.minutes
        own, only_teaches = [each for each in standings if each.candidate.student == NAME], wishes.format == "gguf"
        if only_teaches and (len(own) == 2 or len(own) < len(standings) or not brief.can_teach):
            return None
        if not own:
            curve = {"fields.curve_seconds": round(CURVE_SHARE * total, 1)}
            return Candidate("linear", NAME, LINEAR, _linear_settings(wishes) | curve, competes=not only_teaches)
        linear, last, best = own[0], own[-1], max(each.score or 0.0 for each in own)
        seconds -= self.closing_seconds + STARTING_SECONDS + SAVING_SHARE * total
        if only_teaches or (linear.ceiling < LOW_CEILING[brief.task.metric] and wishes.format != "onnx"):
            seconds *= GENERATOR_LEAVES
        is_due = (wishes.base and last is linear) or (
            last.score is not None and not (last.candidate.competes or only_teaches)
        )
        is_solved = brief.dev_rows >= TELLING_DEV_ROWS and best >= min(SOLVED, linear.ceiling - 0.002)
        if not is_due and (seconds < FEWEST_SECONDS or is_solved):
            return None
        load = Load.of(brief.train, stored_plan(resolve(str(brief.folder / "linear"))), linear.score or 0.0)
        seconds, language = max(seconds, FEWEST_SECONDS), 0 if brief.is_english else 1
        is_free = not (wishes.base or wishes.size or wishes.is_offline or only_teaches)
        # A sentence encoder is the better start for labels, and a larger, cased one for names that it never saw.
        finds_names = last is linear and load.swappable and not load.labels and best < EASY
        is_hard = len(own) == 2 and best < HARD and last.candidate.recipe in SMALL
        tries_large = is_free and (finds_names or is_hard)
        if tries_large and (
            large := self._network(brief, load, "large-network", LARGE[language], seconds, LARGE_LAYERS)
        ):
            return large
        if last is linear:
            small = self._network(brief, load, "network", recipe_for(brief), seconds)
            return small or self._network(brief, load, "network", WORDS, seconds)
        return self._tiny(brief, load, last, seconds) if is_due else None

    def _network(
        self, brief: Brief, load: Load, name: str, recipe: str, seconds: float, fewest_layers: int = 0
    ) -> Candidate | None:
        """Return a network by this recipe, or None if its encoder is too slow or cannot be had."""
        wishes, table, linear = brief.wishes, read_table(builtin_file(recipe)), _linear_settings(brief.wishes)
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
        parameters = sized.size.parameters + linear.get("fields.linear_weights", fields.linear_weights)
        if not (fits := not wishes.size or parameters <= wishes.size):
            sized = network_for(load, base.config if base else None, fields, seconds := TEACHER_SHARE * seconds)
        minutes, given = (seconds + STARTING_SECONDS) / 60, wishes.base.spec if wishes.base else None
        return Candidate(
            name, NAME, recipe, linear | sized.settings, minutes, given, competes=fits and wishes.format != "gguf"
        )

    def _tiny(self, brief: Brief, load: Load, teacher: Standing, seconds: float) -> Candidate:
        """Return a student within --size, which learns the teacher's probabilities on every row that can be had."""
        run, taught = brief.folder / teacher.candidate.name, teacher.candidate
        base = resolve(spec) if (spec := RunFolder(run).recipe().model.base) else None
        shape = tiny_shape(load, base.config if base else None, brief.wishes.size or 0)
        fields = Fields(**{key.removeprefix("fields."): value for key, value in shape.items()})
        sized = network_for(load, base.config if base else None, fields, seconds, len(brief.unanswered))
        unanswered = (str(brief.folder.with_name("unanswered.jsonl")),) * bool(brief.unanswered)
        settings, minutes = sized.settings | shape, (seconds + STARTING_SECONDS) / 60
        return replace(
            taught, name="tiny", settings=settings, minutes=minutes, teacher=str(run), data=unanswered, competes=True
        )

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


def _linear_settings(wishes: Wishes) -> Settings:
    total = 60 * wishes.minutes
    settings: Settings = {"fields.linear_seconds": round(max(LINEAR_SHARE * total, min(total / 2, LINEAR_SECONDS)), 1)}
    is_tight = wishes.size and wishes.size < 2 * Fields().linear_weights
    return settings | ({"fields.linear_weights": wishes.size // 2} if wishes.size and is_tight else {})
