"""Check a decision model's encoder, teacher and rows, without torch."""

import logging
import shlex
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from alambique.data.rows.split import Split
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.decide.calibration import PRESENCE
from alambique.decide.dataset import VALID_FILE, Dataset, held_out_rows, own_tokens, prepare
from alambique.decide.fields import Row
from alambique.decide.model import lay_out, marked_vocabulary, special_ids, stored_layout, usable_context
from alambique.decide.portable import Head, Layout, option_text
from alambique.decide.rows import write_decisions
from alambique.errors import InputError
from alambique.files import read_json
from alambique.formatting import counted, first_few
from alambique.models.resolve import ModelRef
from alambique.pipeline.context import context_advice
from alambique.pipeline.inputs import Inputs, Stages
from alambique.pipeline.preview import preview, report_validation
from alambique.runs.folder import RunFolder, Summary

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from alambique.pipeline.decision_parts import DecisionParts
    from alambique.pipeline.setup import Setup

SAMPLED_ROWS = 1000

log = logging.getLogger(__name__)


class DecisionTask:
    metrics: ClassVar[tuple[str, ...]] = ("valid_loss", "valid_accuracy")
    ranked_by: ClassVar[str] = "valid_loss"
    predicts_tokens: ClassVar[bool] = False

    def __init__(self, inputs: Inputs) -> None:
        self.inputs, recipe, base = inputs, inputs.recipe, inputs.base
        assert recipe.decision and base
        if base.only_onnx:
            raise InputError(
                f"{base.name} holds only ONNX, which cannot be trained. Give its run, or a transformers release."
            )
        context, self._vocabulary = usable_context(base, recipe.data.context), marked_vocabulary(base)
        if context < recipe.data.context:
            log.info("%s reads %s tokens at most, so that is the context.", base.name, f"{context:,}")
        self._longer = context_advice(context, usable_context(base, 2 * context))
        head = Head(recipe.decision.attention, context, *special_ids(self._vocabulary), recipe.decision.scale, PRESENCE)
        self.given_vocabulary: Vocabulary | None = self._vocabulary
        self.adds_chat, self.layout = False, Layout(self._vocabulary.backend, head)
        self._held_out: list[Row] | None = None
        self._layouts = {"the model": self.layout}
        self._layouts |= {"the teacher": stored_layout(inputs.teacher)} if inputs.teacher else {}

    @cached_property
    def dataset(self) -> Dataset:
        dataset = prepare(
            self.inputs.training,
            self.inputs.validation,
            self._layouts,
            self.inputs.recipe.data.valid_tokens,
            self._longer,
            self.inputs.recipe.data.one_answer,
            self._held_out,
        )
        distill, rows = self.inputs.recipe.distill, (row for rows in dataset.training.values() for row in rows)
        if distill and not distill.teacher and not any(row.stored or len(row.answer) > 1 for row in rows):
            raise InputError(
                'this recipe distils, and has no teacher. Give --teacher MODEL, or rows with "probabilities".'
            )
        return dataset

    def stages(self) -> Stages:
        return self.inputs.stages({name: len(rows) for name, rows in self.dataset.training.items()})

    def split(self) -> Split:
        """Return an empty split: decisions are not documents, and `dataset` holds their split."""
        return Split({}, {})

    def validation_rows(self, split: Split) -> list[object]:
        valid = self.dataset.valid.values() if self.dataset.held_out else ()
        return [(row.state, row.question, row.right) for rows in valid for row in rows]

    def vocabulary(self, split: Split) -> Vocabulary:
        return self._vocabulary

    def preview(self, vocabulary: Vocabulary | None) -> list[dict[str, Any]]:
        shown = []
        for corpus in self.inputs.training:
            row = self.dataset.training[corpus.name][0]
            right, wrong = row.right[:1], [option for option in row.options if option not in row.right]
            asked = " | ".join(filter(None, [row.state, row.question]))
            others = f", {first_few(list(map(option_text, wrong)))}" if wrong else ""
            shown.append(
                preview(corpus, [(f"{asked} | options: ", False), (option_text(right[0]), True), (others, False)])
            )
        report_validation(self.inputs.validation)
        return shown

    def facts(self) -> dict[str, Any]:
        return {"held_out": self.dataset.held_out, "valid_decisions": sum(map(len, self.dataset.valid.values()))}

    def save_inputs(self, folder: Path) -> None:
        write_decisions((row for rows in self.dataset.valid.values() for row in rows), folder / VALID_FILE)

    def restore_inputs(self, run: RunFolder) -> None:
        self._held_out = held_out_rows(run)

    def row_tokens(self) -> tuple[int, int, int]:
        if not self.inputs.training:
            return self.layout.head.context, self.layout.head.context, 0
        rows = [row for rows in self.dataset.training.values() for row in rows]
        sample = rows[:: 1 + len(rows) // SAMPLED_ROWS]
        sizes = [own_tokens(self.layout, row) for row in sample]
        longest = own_tokens(self.layout, max(rows, key=lambda row: len(row.state) + len(row.question)))
        spread = sample[:: 1 + len(sample) // self.inputs.recipe.train.batch]
        passes, _ = self.layout.gather([lay_out(self.layout, row) for row in spread])
        shared = sum(len(each.ids) for each in passes if each.ids[0] == self.layout.head.marker)
        return round(sum(sizes) / len(sizes)), max(longest, *sizes), shared

    @staticmethod
    def quality(summary: Summary) -> str:
        rows = counted(summary["valid_decisions"], "decision" if summary["held_out"] else "training row")
        return f"accuracy {summary['valid_accuracy']:.1%} ({summary['base_valid_accuracy']:.1%}) on {rows}"

    @staticmethod
    def first_command(run: RunFolder) -> str:
        labelled = read_json(run.model / "config.json")["decision"]["options"]
        options = "" if labelled else " --option yes --option no"
        return f"decide {shlex.quote(str(run.path))} --state 'some text'{options}"

    def skeleton(self, vocabulary: Vocabulary | None, teacher: ModelRef | None = None) -> "PreTrainedModel":
        from alambique.decide.encoder import encoder_config, encoder_skeleton

        assert self.inputs.base
        return encoder_skeleton(encoder_config(teacher or self.inputs.base), 0 if teacher else self._vocabulary.size)

    def build(self, setup: "Setup") -> "DecisionParts":
        from alambique.pipeline.decision_parts import DecisionParts

        return DecisionParts(setup, self.layout, self.dataset)
