"""Choose, in this one place, the parts of a release that depend on the kind of model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from alambique.models.resolve import ModelRef
from alambique.release import decision, fields, language
from alambique.release.card import Description, describe_decision_model, describe_field_student, describe_language_model
from alambique.release.contents import Contents, Format


@dataclass(frozen=True)
class Kind:
    choose_formats: Callable[[ModelRef, list[Format]], list[Format]]  # An empty list asks for the defaults.
    write_and_check: Callable[[Contents, Path], Contents]
    describe: Callable[[Contents], Description]


LANGUAGE = Kind(language.choose_formats, language.write_and_check, describe_language_model)
DECISION = Kind(decision.choose_formats, decision.write_and_check, describe_decision_model)
FIELDS = Kind(fields.choose_formats, fields.write_and_check, describe_field_student)


def kind_of(model: ModelRef) -> Kind:
    return FIELDS if model.reads_fields else DECISION if model.decides else LANGUAGE
