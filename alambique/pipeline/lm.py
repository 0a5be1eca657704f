"""Check a language model's inputs, and choose its validation text and tokenizer, without torch."""

import logging
import math
import shlex
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from alambique.data.rows.documents import Document
from alambique.data.rows.precedence import replaced_documents
from alambique.data.rows.readers import read_file
from alambique.data.rows.split import Split, check_heads, split_off
from alambique.data.tokens.chat import CHAT_TOKENS, has_chat_template, with_chat_template
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.data.tokens.train_tokenizer import tokenizer_files, train_tokenizer
from alambique.errors import InputError
from alambique.models.resolve import ModelRef, resolve
from alambique.pipeline.context import longer_advice
from alambique.pipeline.inputs import Inputs, Stages
from alambique.pipeline.preview import preview_documents, report_validation
from alambique.pipeline.vocabulary import trained_vocabulary
from alambique.runs.folder import RunFolder, Summary

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from alambique.pipeline.lm_parts import LanguageParts
    from alambique.pipeline.setup import Setup

BYTES_PER_TOKEN = 16  # A trained tokenizer stays under this.
SNIFFED_FILES, SNIFFED_ROWS = 16, 100  # This much of each source is read to see whether it holds conversations.

log = logging.getLogger(__name__)


class LanguageTask:
    metrics: ClassVar[tuple[str, ...]] = ("valid_loss", "valid_bpb")
    ranked_by: ClassVar[str] = "valid_bpb"  # It stays comparable when the tokenizer changes.
    predicts_tokens: ClassVar[bool] = True

    def __init__(self, inputs: Inputs) -> None:
        self.inputs, recipe, base, teacher = inputs, inputs.recipe, inputs.base, inputs.teacher
        for model in (base, teacher):
            if model and (model.check_language_model().context or math.inf) < recipe.data.context:
                raise InputError(
                    f"{model.name} reads {model.context} tokens at most. Use --set data.context={model.context}."
                )
        named = resolve(recipe.tokenizer.source) if recipe.tokenizer.source else None
        self.adds_chat = self._adds_chat(base or teacher or named)
        self._with_tools = self.adds_chat and any(map(_needs_tools, self._first_documents))
        self.given_vocabulary = given = _one_vocabulary(base, teacher, named, self._with_template)
        inputs.criteria.check_templates(base, self.adds_chat or bool(given and given.chat_template))

    def stages(self) -> Stages:
        return self.inputs.stages({corpus.name: max(corpus.size, 1) for corpus in self.inputs.training})

    def split(self) -> Split:
        given = {corpus.name for corpus in self.inputs.validation}
        covered = [corpus for corpus in self.inputs.training if self.inputs.recipe.data.valid or corpus.name in given]
        for corpus in covered:
            check_heads(corpus)
        uncovered = [corpus for corpus in self.inputs.training if corpus not in covered]
        data = self.inputs.recipe.data
        replaced = replaced_documents(self.inputs.training) if data.one_answer else ()
        return split_off(uncovered, self.inputs.validation, data.valid_tokens, replaced)

    def validation_rows(self, split: Split) -> list[object]:
        return [document.parts for documents in split.valid.values() for document in documents]

    def preview(self, vocabulary: Vocabulary | None) -> list[dict[str, Any]]:
        # A dry run trains no tokenizer, and one of single bytes lays a row out in the same way, in more tokens.
        context = self.inputs.recipe.data.context * (1 if vocabulary else BYTES_PER_TOKEN)
        vocabulary = vocabulary or self._with_template(Vocabulary(tokenizer_files(train_tokenizer([], 257)), "bytes"))
        longer = longer_advice(self.inputs)
        shown = [preview_documents(corpus, vocabulary, context, longer) for corpus in self.inputs.training]
        report_validation(self.inputs.validation)
        return shown

    def vocabulary(self, split: Split) -> Vocabulary:
        """Return the given tokenizer, or train one."""
        if self.given_vocabulary:
            return self.given_vocabulary
        size = self.inputs.recipe.tokenizer.vocab_size - self.adds_chat * len(CHAT_TOKENS)
        trained = trained_vocabulary(self.inputs, self.stages()[0][1], split, size)
        return self._with_template(trained)

    def facts(self) -> dict[str, Any]:
        return {"forms": sorted({document.kind for document in self._first_documents})}

    def save_inputs(self, folder: Path) -> None:
        """Store nothing, since the split and the tokenizer are all that a language model derives."""

    def restore_inputs(self, run: RunFolder) -> None:
        """Do nothing, since nothing was stored."""

    def row_tokens(self) -> tuple[int, int, int]:
        return self.inputs.recipe.data.context, self.inputs.recipe.data.context, 0

    @staticmethod
    def quality(summary: Summary) -> str:
        return f"{summary['valid_bpb']:.4f} bits per byte"

    @staticmethod
    def first_command(run: RunFolder) -> str:
        name = shlex.quote(str(run.path))
        return f"chat {name}" if (run.model / "chat_template.jinja").exists() else f"generate {name} 'Era uma vez'"

    def skeleton(self, vocabulary: Vocabulary | None, teacher: ModelRef | None = None) -> "PreTrainedModel":
        from alambique.pipeline.choices import build_skeleton

        return build_skeleton(self.inputs, self.adds_chat, vocabulary, teacher)

    def build(self, setup: "Setup") -> "LanguageParts":
        from alambique.pipeline.lm_parts import LanguageParts

        return LanguageParts(setup, self.adds_chat)

    @cached_property
    def _first_documents(self) -> list[Document]:
        return [
            document
            for corpus in self.inputs.training
            for pieces in corpus.pieces[:SNIFFED_FILES]
            for document in islice(read_file(pieces[0].file, corpus.reading, Counter()), SNIFFED_ROWS)
        ]

    def _adds_chat(self, lender: ModelRef | None) -> bool:
        """Say whether the run adds a chat template. An adapter cannot learn one, nor can a plain teacher teach it."""
        recipe, teacher = self.inputs.recipe, self.inputs.teacher
        if recipe.lora or (lender and has_chat_template(lender.vocabulary)):
            return False
        if teacher and not has_chat_template(teacher.vocabulary):
            if recipe.tokenizer.chat:
                raise InputError(
                    f"tokenizer.chat: the teacher {teacher.name} has no chat template. Tune it on chats first."
                )
            return False
        return recipe.tokenizer.chat or any(document.kind == "chat" for document in self._first_documents)

    def _with_template(self, vocabulary: Vocabulary) -> Vocabulary:
        return with_chat_template(vocabulary, self._with_tools) if self.adds_chat else vocabulary


def _needs_tools(document: Document) -> bool:
    held = {key for message in document.messages for key in message} | document.variables.keys()
    return bool(held & {"tools", "tool_calls", "reasoning_content"})


def _one_vocabulary(
    base: ModelRef | None, teacher: ModelRef | None, named: ModelRef | None, finish: Callable[[Vocabulary], Vocabulary]
) -> Vocabulary | None:
    def of(model: ModelRef) -> Vocabulary:
        return finish(model.vocabulary)

    given = [(role, model) for role, model in (("base", base), ("teacher", teacher), ("--tokenizer", named)) if model]
    for role, model in given[1:]:
        first_role, first = given[0]
        if of(model).fingerprint != of(first).fingerprint:
            advice = "Leave out --tokenizer" if model is named else "Choose a teacher of the base's family"
            raise InputError(
                f"the {role} {model.name} and the {first_role} {first.name} have different tokenizers, so the same id "
                f"would mean different text. {advice}."
            )
    return of(given[0][1]) if given else None
