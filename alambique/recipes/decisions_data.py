"""What a decision recipe points to, checked without torch: its encoder, its teacher and its rows."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from alambique.config.schema import Recipe
from alambique.data.corpus import Corpus
from alambique.data.vocabulary import Vocabulary
from alambique.decide.bases import marked_vocabulary, special_ids, usable_context
from alambique.decide.calibration import PRESENCE
from alambique.decide.loading import lay_out, stored_layout
from alambique.decide.material import VALID_FILE, Material, own_tokens, prepare
from alambique.decide.portable import Head, Layout
from alambique.decide.rows import read_corpus, read_decisions, write_decisions
from alambique.errors import InputError
from alambique.models.resolve import ModelRef
from alambique.runs.folder import RunFolder

SAMPLED_ROWS = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decisions:
    recipe: Recipe
    vocabulary: Vocabulary
    layouts: dict[str, Layout]  # the model's, then any teacher's
    training: Sequence[Corpus]
    validation: Sequence[Corpus]

    @property
    def layout(self) -> Layout:
        return self.layouts["the model"]

    @cached_property
    def material(self) -> Material:
        material = prepare(self.training, self.validation, self.layouts, self.recipe.data.valid_tokens)
        distill, rows = self.recipe.distill, (row for rows in material.training.values() for row in rows)
        if distill and not distill.teacher and not any(row.stored or len(row.answer) > 1 for row in rows):
            raise InputError(
                'this recipe distils, and has no teacher. Give --teacher MODEL, or rows with "probabilities".'
            )
        return material

    def facts(self) -> dict[str, Any]:
        """For the summary. Reads every row, and so finds what is wrong with them."""
        return {"held_out": self.material.held_out, "valid_decisions": sum(map(len, self.material.valid.values()))}

    def save_validation(self, folder: Path) -> None:
        write_decisions((row for rows in self.material.valid.values() for row in rows), folder / VALID_FILE)

    def sizes(self) -> tuple[int, int, int]:
        """Tokens of a typical row, of about the longest, and of the options that a batch's rows share."""
        if not self.training:
            return self.layout.head.context, self.layout.head.context, 0
        rows = [row for rows in self.material.training.values() for row in rows]
        sample = rows[:: 1 + len(rows) // SAMPLED_ROWS]
        sizes = [own_tokens(self.layout, row) for row in sample]
        longest = own_tokens(self.layout, max(rows, key=lambda row: len(row.state) + len(row.question)))
        spread = sample[:: 1 + len(sample) // self.recipe.train.batch]
        passes, _ = self.layout.gather([lay_out(self.layout, row) for row in spread])
        shared = sum(len(each.ids) for each in passes if each.ids[0] == self.layout.head.marker)
        return round(sum(sizes) / len(sizes)), max(longest, *sizes), shared


def gather_decisions(
    recipe: Recipe, base: ModelRef, teacher: ModelRef | None, training: list[Corpus], validation: list[Corpus]
) -> Decisions:
    assert recipe.decision
    if base.only_onnx:
        raise InputError(
            f"{base.name} holds only ONNX, which cannot be trained. Give its run, or a transformers release."
        )
    context, vocabulary = usable_context(base, recipe.data.context), marked_vocabulary(base)
    if context < recipe.data.context:
        log.info("%s reads %s tokens at most, so that is the context.", base.name, f"{context:,}")
    head = Head(recipe.decision.attention, context, *special_ids(vocabulary), recipe.decision.scale, PRESENCE)
    layouts = {"the model": Layout(vocabulary.backend, head)}
    layouts |= {"the teacher": stored_layout(teacher)} if teacher else {}
    return Decisions(recipe, vocabulary, layouts, training, validation)


def trained_states(run: RunFolder, corpus: Corpus) -> Iterator[str]:
    """For the leak check: the text of a source's rows, less what was held out for validation."""
    valid = read_decisions(str(run.inputs / VALID_FILE)) if run.summary().get("held_out") else []
    held_out = {row.state or row.question for row in valid}
    texts = (row.state or row.question for row in read_corpus(corpus))
    return (text for text in texts if text not in held_out)
