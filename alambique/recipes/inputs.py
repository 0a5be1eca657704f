"""Everything that a recipe points to, found, pinned and checked, without torch."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice

from alambique.config.loading import to_table
from alambique.config.locations import HUB_DATA, names_hub_model, rewrite
from alambique.config.schema import Recipe
from alambique.data.answers import AnswerEncoder
from alambique.data.chat_template import CHAT_TOKENS, with_chat_template
from alambique.data.corpus import BLOCK_CHARS, Corpus
from alambique.data.finding import pin_data
from alambique.data.readers import read_file
from alambique.data.split import Split, check_heads, split_off
from alambique.data.tokenizer import tokenizer_files, train_tokenizer
from alambique.data.vocabulary import Vocabulary
from alambique.errors import InputError
from alambique.files import cache_folder, fingerprint, locked, read_json, write_json
from alambique.models.resolve import ModelRef, resolve
from alambique.recipes.criteria import Criteria, read_criteria
from alambique.recipes.decisions_data import Decisions, gather_decisions
from alambique.recipes.sources import corpora
from alambique.runs.identity import FileList

CHECKED_EXAMPLES = 500
SNIFFED_FILES, SNIFFED_ROWS = 16, 100  # of each source, to see whether it holds conversations

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe  # every Hub name in it has its commit
    pins: dict[str, str]  # those names as the user gave them, to what they were pinned to
    base: ModelRef | None
    teacher: ModelRef | None
    given_vocabulary: Vocabulary | None
    training: list[Corpus]
    validation: list[Corpus]
    criteria: Criteria
    adds_chat: bool  # the run gives its model a chat template
    decisions: Decisions | None = None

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

    def stages(self) -> list[tuple[float, Mapping[str, float]]]:
        rows = self.decisions.material.training if self.decisions else {}
        sizes = {corpus.name: len(rows[corpus.name]) if rows else max(corpus.size, 1) for corpus in self.training}
        first = {
            each.name: sizes[each.name] if each.weight is None else each.weight for each in self.recipe.data.sources
        }
        return [(0.0, first), *((stage.start, stage.weights) for stage in self.recipe.data.stages)]

    def split(self) -> Split:
        if self.decisions:
            return Split({}, {})  # its rows are no documents, and `decisions.material` has their split
        given = {corpus.name for corpus in self.validation}
        covered = [corpus for corpus in self.training if self.recipe.data.valid or corpus.name in given]
        for corpus in covered:
            check_heads(corpus)
        uncovered = [corpus for corpus in self.training if corpus not in covered]
        return split_off(uncovered, self.validation, self.recipe.data.valid_tokens)

    def check_answers(self) -> None:
        """For a dry run, which makes no shards: do the first examples fit the chat template and the context?"""
        if self.given_vocabulary is None or self.decisions:
            return
        encoder, context = AnswerEncoder(self.given_vocabulary), self.recipe.data.context
        for corpus in self.training:
            head = islice(corpus.sample(Counter()), CHECKED_EXAMPLES)
            usable = [not document.turns or any(encoder.encode(document)[1][1 : context + 1]) for document in head]
            if not any(usable):
                raise InputError(
                    f"source {corpus.name}: none of its first {len(usable)} rows has an answer token within "
                    f"{context} tokens. Raise data.context."
                )

    def vocabulary(self, split: Split) -> Vocabulary:
        """The one given, or one trained on a bounded sample of the training text. Cached, for sweeps."""
        if self.given_vocabulary:
            return self.given_vocabulary
        size, weights = self.recipe.tokenizer.vocab_size - self.adds_chat * len(CHAT_TOKENS), self.stages()[0][1]
        shares = [weights[corpus.name] / sum(weights.values()) for corpus in self.training]
        key = fingerprint([1, size, shares, sorted(split.held_out), [corpus.fingerprint for corpus in self.training]])
        cached = cache_folder() / "tokenizers" / f"{key[:32]}.json"
        with locked(cached.with_suffix(".lock")):
            if not cached.exists():
                log.info("Training a tokenizer of %s tokens.", f"{size:,}")
                texts = (
                    text for pair in zip(self.training, shares, strict=True) for text in sample_texts(*pair, split)
                )
                write_json(cached, tokenizer_files(train_tokenizer(texts, size)))
            trained = Vocabulary(read_json(cached), str(cached))
        return with_chat_template(trained) if self.adds_chat else trained


def sample_texts(corpus: Corpus, share: float, split: Split) -> Iterator[str]:
    room = BLOCK_CHARS * share
    for document in next(corpus.blocks(split.held_out)).documents:
        if room <= 0:
            return
        yield from document.parts
        room -= document.size


def gather(recipe: Recipe, pinned_before: Mapping[str, str]) -> Inputs:
    """A name in `pinned_before` keeps that commit, wherever its branch has moved since."""
    pins: dict[str, str] = {}

    def pinning(on_hub: Callable[[str], bool], pin: Callable[[str], str]) -> Callable[[str], str]:
        def pinned(spec: str) -> str:
            if on_hub(spec) and spec not in pins:
                pins[spec] = pinned_before.get(spec) or pin(spec)
            return pins.get(spec, spec)

        return pinned

    data = pinning(lambda spec: spec.startswith(HUB_DATA), pin_data)
    recipe = Recipe.model_validate(rewrite(to_table(recipe), data, pinning(names_hub_model, lambda s: resolve(s).spec)))
    training, validation = corpora(recipe)
    base = resolve(recipe.model.base).check_model() if recipe.model.base else None
    teacher = resolve(recipe.distill.teacher).check_model() if recipe.distill and recipe.distill.teacher else None
    if base and base.is_adapter:
        raise InputError(f"model.base: {base.name} is an adapter. Merge it with `release --format transformers` first.")
    if recipe.decision and base:
        decisions, criteria = gather_decisions(recipe, base, teacher, training, validation), read_criteria(recipe, base)
        return Inputs(
            recipe, pins, base, teacher, decisions.vocabulary, training, validation, criteria, False, decisions
        )
    for model in (base, teacher):
        if model and (model.check_language_model().context or math.inf) < recipe.data.context:
            raise InputError(
                f"{model.name} reads {model.context} tokens at most. Use --set data.context={model.context}."
            )
    named = resolve(recipe.tokenizer.source) if recipe.tokenizer.source else None
    adds_chat = _adds_chat(recipe, training, base or teacher or named, teacher)
    vocabulary, criteria = _one_vocabulary(base, teacher, named, adds_chat), read_criteria(recipe, base)
    criteria.check_templates(base, adds_chat or bool(vocabulary and vocabulary.chat_template))
    return Inputs(recipe, pins, base, teacher, vocabulary, training, validation, criteria, adds_chat)


def _adds_chat(recipe: Recipe, training: list[Corpus], lender: ModelRef | None, teacher: ModelRef | None) -> bool:
    """Not for an adapter, which learns no new token, nor under a teacher that has none to teach."""
    if recipe.lora or (lender and lender.vocabulary.chat_template):
        return False
    if teacher and not teacher.vocabulary.chat_template:
        if recipe.tokenizer.chat:
            raise InputError(
                f"tokenizer.chat: the teacher {teacher.name} has no chat template. Tune it on chats first."
            )
        return False
    return recipe.tokenizer.chat or any(
        document.kind == "chat"
        for corpus in training
        for file in corpus.files[:SNIFFED_FILES]
        for document in islice(read_file(file, corpus.reading, Counter()), SNIFFED_ROWS)
    )


def check_complete(recipe: Recipe) -> None:
    if not recipe.data.sources:
        raise InputError("no training data. Give --data PATH, or add [[data.sources]] to the recipe.")
    if recipe.distill and not (recipe.distill.teacher or recipe.decision):  # whose rows may hold probabilities
        raise InputError("this recipe distils, and has no teacher. Give --teacher MODEL.")
    for tracker in recipe.train.trackers or ():
        if find_spec(tracker) is None:
            raise InputError(f"train.trackers: {tracker} is not installed. Run: pip install {tracker}")


def _one_vocabulary(
    base: ModelRef | None, teacher: ModelRef | None, named: ModelRef | None, adds_chat: bool
) -> Vocabulary | None:
    def of(model: ModelRef) -> Vocabulary:
        return with_chat_template(model.vocabulary) if adds_chat else model.vocabulary

    given = [(role, model) for role, model in (("base", base), ("teacher", teacher), ("--tokenizer", named)) if model]
    for role, model in given[1:]:
        first_role, first = given[0]
        if of(model).fingerprint != of(first).fingerprint:
            mend = "Leave out --tokenizer" if model is named else "Choose a teacher of the base's family"
            raise InputError(
                f"the {role} {model.name} and the {first_role} {first.name} have different tokenizers, so the same id "
                f"would mean different text. {mend}."
            )
    return of(given[0][1]) if given else None
