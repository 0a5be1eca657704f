"""Propose field students: a linear one, then a network, and under --size a tiny one that the best of those teaches."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from alambique.config.loading import read_table
from alambique.config.schema import Fields
from alambique.errors import InputError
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
LINEAR, WORDS, ENGLISH, MULTILINGUAL, NAMES = (
    f"field-{n}" for n in ("linear", "words", "student", "multilingual", "names")
)
LINEAR_SHARE, CURVE_SHARE = 0.25, 0.02  # These are shares of the minutes.
SOLVED = 0.998  # More time cannot help a student that scores this on the dev rows.
HARD = 0.85  # Below this, a larger encoder is worth what time is left.
STARTING_SECONDS, SAVING_SHARE = 8, 0.06  # A network needs these beside its training.
FEWEST_SECONDS = 10
TEACHER_SHARE = 0.45

log = logging.getLogger(__name__)


class FieldsStudent:
    name = NAME
    format: ShippedAs = "onnx"
    closing_seconds = 8.0

    def check(self, task: Task | None, wishes: Wishes) -> bool:
        if wishes.base and not is_encoder_for_fields(wishes.base):
            return False
        if wishes.size:
            check_size(wishes.size)
        return True

    def sample(self, wishes: Wishes) -> Candidate:
        return Candidate("network", NAME, WORDS, {})

    def propose(self, brief: Brief, standings: Sequence[Standing], seconds: float) -> Candidate | None:
        wishes, total = brief.wishes, 60 * brief.wishes.minutes
        linear: Settings = {"fields.linear_seconds": round(LINEAR_SHARE * total, 1)}
        linear |= {"fields.linear_weights": wishes.size // 2} if wishes.size and wishes.size < 3e6 else {}
        if not (own := {each.candidate.name: each for each in standings if each.candidate.student == NAME}):
            return Candidate("linear", NAME, LINEAR, linear | {"fields.curve_seconds": round(CURVE_SHARE * total, 1)})
        best = max((each for each in own.values() if each.score is not None), key=lambda each: each.score or 0)
        seconds -= self.closing_seconds + STARTING_SECONDS + SAVING_SHARE * total
        first = own["linear"]
        # Where most answers cannot be rebuilt, a generator needs the time more.
        seconds *= 0.25 if first.ceiling < LOW_CEILING[brief.task.metric] and wishes.format != "onnx" else 1
        asked_for = wishes.base and len(own) == 1
        if not asked_for and (seconds < FEWEST_SECONDS or (first.score or 0) >= min(SOLVED, first.ceiling - 0.002)):
            return None
        load, seconds = (
            Load.of(brief.train, stored_plan(resolve(str(brief.folder / "linear")))),
            max(seconds, FEWEST_SECONDS),
        )
        if len(own) == 1:
            return self._network(brief, load, "network", recipe_for(brief), linear, seconds)
        if "tiny" in own or own["network"].score is None:
            return (
                None if "words" in own or "tiny" in own else self._network(brief, load, "words", WORDS, linear, seconds)
            )
        if not own["network"].candidate.competes:
            return self._tiny(brief, load, own["network"], seconds)
        hard = load.swappable and (best.score or 0) < HARD and own["network"].candidate.recipe == ENGLISH
        if hard and len(own) == 2 and not (wishes.base or wishes.size or own["network"].ended_by_clock):
            larger = self._network(brief, load, "larger-network", NAMES, linear, seconds)
            return larger if larger.settings.get("fields.layers", 0) >= 4 else None
        return None

    def _network(self, brief: Brief, load: Load, name: str, recipe: str, linear: Settings, seconds: float) -> Candidate:
        wishes, table = brief.wishes, read_table(builtin_file(recipe))
        try:
            base = wishes.base or (resolve(table["model"]["base"]) if "model" in table else None)
            if base:
                base.fetch()
        except InputError as error:
            if wishes.base:
                raise
            log.warning("The network learns from its rows' words alone, since its encoder cannot be had: %s", error)
            base, recipe, table = None, WORDS, {}
        fields, config = Fields(**table.get("fields", {})), base.config if base else None
        sized = network_for(load, config, fields, seconds)
        fits = (
            not wishes.size
            or sized.size.parameters + linear.get("fields.linear_weights", fields.linear_weights) <= wishes.size
        )
        if not fits:
            sized = network_for(load, config, fields, seconds := TEACHER_SHARE * seconds)
        minutes = (seconds + STARTING_SECONDS) / 60
        return Candidate(
            name,
            NAME,
            recipe,
            linear | sized.settings,
            minutes,
            wishes.base.spec if wishes.base else None,
            competes=fits,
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
    if brief.wishes.overrides.get("fields.encoder") is False:
        return WORDS
    return ENGLISH if brief.is_english and not brief.wishes.base else MULTILINGUAL
