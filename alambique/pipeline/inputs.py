"""Find, pin and check everything that a recipe points to, without torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec

from alambique.config.loading import to_table
from alambique.config.locations import HUB_DATA, names_hub_model, rewrite
from alambique.config.schema import Recipe
from alambique.data.files.finding import Finder, find_files, pin_data
from alambique.data.rows.corpus import Corpus, corpora
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import InputError
from alambique.evals.gates import Criteria, read_criteria
from alambique.files import fingerprint
from alambique.models.resolve import ModelRef, resolve
from alambique.pipeline.continuing import check_adapter_goes_on
from alambique.runs.identity import FileList

Stages = list[tuple[float, Mapping[str, float]]]  # Each has its start, and the weight of each source.


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe  # every Hub name in it has its commit
    pins: dict[str, str]  # those names as the user gave them, to what they were pinned to
    base: ModelRef | None
    teacher: ModelRef | None
    training: list[Corpus]
    validation: list[Corpus]
    criteria: Criteria

    @property
    def files(self) -> FileList:
        found = {f"source {corpus.name}": corpus.hashes for corpus in self.training}
        return found | {f"validation {corpus.name}": corpus.hashes for corpus in self.validation}

    def fingerprints(self, vocabulary: Vocabulary | None) -> dict[str, str | None]:
        return {
            "data": fingerprint({group: [digest for _, digest in files] for group, files in self.files.items()}),
            "tokenizer": vocabulary.fingerprint if vocabulary else None,
            "base": self.base.revision if self.base else None,
            "teacher": self.teacher.revision if self.teacher else None,
        } | ({"gates": self.criteria.fingerprint} if self.criteria.gates else {})

    def stages(self, sizes: Mapping[str, float]) -> Stages:
        """Return the sources' weights at each stage. Sources without a weight are mixed by their `sizes`."""
        first = {
            each.name: sizes[each.name] if each.weight is None else each.weight for each in self.recipe.data.sources
        }
        return [(0.0, first), *((stage.start, stage.weights) for stage in self.recipe.data.stages)]


def gather(recipe: Recipe, pinned_before: Mapping[str, str], find: Finder = find_files) -> Inputs:
    """Find what a recipe points to. A name in `pinned_before` keeps that commit, though its branch has moved."""
    pins: dict[str, str] = {}

    def pinning(on_hub: Callable[[str], bool], pin: Callable[[str], str]) -> Callable[[str], str]:
        def pinned(spec: str) -> str:
            if on_hub(spec) and spec not in pins:
                pins[spec] = pinned_before.get(spec) or pin(spec)
            return pins.get(spec, spec)

        return pinned

    data = pinning(lambda spec: spec.startswith(HUB_DATA), pin_data)
    recipe = Recipe.model_validate(rewrite(to_table(recipe), data, pinning(names_hub_model, lambda s: resolve(s).spec)))
    training, validation = corpora(recipe, find)
    base = resolve(recipe.model.base).check_model() if recipe.model.base else None
    teacher = resolve(recipe.distill.teacher).check_model() if recipe.distill and recipe.distill.teacher else None
    if base and base.is_adapter:
        check_adapter_goes_on(base, recipe.lora)
    return Inputs(recipe, pins, base, teacher, training, validation, read_criteria(recipe, base))


def check_complete(recipe: Recipe) -> None:
    if not recipe.data.sources:
        raise InputError("no training data. Give --data PATH, or add [[data.sources]] to the recipe.")
    if recipe.distill and not (recipe.distill.teacher or recipe.decision):  # whose rows may hold probabilities
        raise InputError("this recipe distils, and has no teacher. Give --teacher MODEL.")
    for tracker in recipe.train.trackers or ():
        if find_spec(tracker) is None:
            raise InputError(f"train.trackers: {tracker} is not installed. Run: pip install {tracker}")
