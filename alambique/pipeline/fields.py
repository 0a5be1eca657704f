"""Check a field student's rows, encoder and teacher, and fit its linear part, without torch."""

import json
import logging
import shlex
import time
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tokenizers import Tokenizer, models

from alambique.data.rows.split import Split
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import InputError
from alambique.fields.dataset import Dataset, prepare
from alambique.fields.vocabulary import cut_tokenizer
from alambique.files import fingerprint
from alambique.formatting import counted, first_few
from alambique.models.progress import still
from alambique.models.students import is_encoder_for_fields, load_student
from alambique.pipeline.inputs import Inputs, Stages
from alambique.runs.folder import RunFolder, Summary
from alambique.task.conflicts import with_fixes, without_replaced
from alambique.task.example import read_rows_by_flag

if TYPE_CHECKING:
    from alambique.fields.saving import Part
    from alambique.pipeline.fields_parts import FieldParts
    from alambique.pipeline.setup import Setup

log = logging.getLogger(__name__)

# A contest trains several students on the same rows, so the last rows and their linear part are kept.
_last: dict[str, tuple[str, Any]] = {}


def _remembered(role: str, key: Any, make: Any) -> Any:
    if _last.get(role, ("",))[0] != (digest := fingerprint(key)):
        _last.pop(role, None)
        _last[role] = digest, make()
    return _last[role][1]


def forget_rows() -> None:
    _last.clear()


class FieldTask:
    metrics: ClassVar[tuple[str, ...]] = ("valid_loss", "valid_accuracy")
    ranked_by: ClassVar[str] = "valid_loss"
    predicts_tokens: ClassVar[bool] = False
    given_vocabulary: Vocabulary | None = None
    adds_chat = False

    def __init__(self, inputs: Inputs) -> None:
        assert inputs.recipe.fields
        self.inputs, self.settings = inputs, inputs.recipe.fields
        if inputs.base and not is_encoder_for_fields(inputs.base):
            raise InputError(
                f"a field student starts from a BERT, DistilBERT, RoBERTa or MPNet, which {inputs.base.name} is not."
            )
        if inputs.base and not (inputs.base.folder / "tokenizer.json").is_file():
            raise InputError(f"{inputs.base.name}: no tokenizer.json. Save its tokenizer there with save_pretrained.")
        self.teacher = load_student(inputs.teacher) if inputs.teacher else None
        data = inputs.recipe.data
        self._key = [inputs.fingerprints(None)["data"], data.columns, data.blank, data.join_labels, data.one_answer]
        self._key += [inputs.teacher.revision if inputs.teacher else None]

    @cached_property
    def dataset(self) -> Dataset:
        def read() -> Dataset:
            data: Any = self.inputs.recipe.data
            valid = [path for path in (data.valid, *(source.valid for source in data.sources)) if path]
            specs = {"--data": [path for source in data.sources for path in source.path], "--valid": valid}
            rows = read_rows_by_flag(specs, data.columns, blank=data.blank, join_labels=data.join_labels)
            examples = with_fixes(rows["--data"])
            examples = without_replaced(examples) if data.one_answer else examples
            return prepare(examples, rows["--valid"], self.teacher.plan if self.teacher else None)

        return _remembered("dataset", self._key, read)

    def linear_parts(self) -> "dict[str, Part]":
        from alambique.fields.linear import fit_linear
        from alambique.fields.saving import linear_part

        dataset, limits = self.dataset, (self.settings.linear_seconds, self.settings.linear_weights)

        def fit() -> "Part":
            log.info("Fitting the linear part on %s.", counted(len(dataset.train), "row"))
            with still("fitting the linear part"):
                return linear_part(fit_linear(dataset.plan, dataset.train, *limits), dataset)

        return {"linear": _remembered("linear", [self._key, limits], fit)} if limits[0] else {}

    def fit_without_steps(self, folder: Path) -> dict[str, Any]:
        from alambique.fields.saving import learning_curve, save_student

        started = time.monotonic()
        figures = save_student(self.dataset, self.linear_parts(), folder)
        if time.monotonic() - started > self.settings.curve_seconds:
            return figures
        return figures | {
            "curve": [*learning_curve(self.dataset, self.settings), [len(self.dataset.train), figures["dev_score"]]]
        }

    def stages(self) -> Stages:
        return self.inputs.stages(dict.fromkeys((corpus.name for corpus in self.inputs.training), 1))

    def split(self) -> Split:
        """Return an empty split: examples are not documents, and `dataset` holds their split."""
        return Split({}, {})

    def validation_rows(self, split: Split) -> list[object]:
        return [(row.prompt.text, row.answer) for row in self.dataset.dev_examples]

    def vocabulary(self, split: Split) -> Vocabulary:
        """Return the encoder's tokenizer, cut to the rows' language. Without an encoder it has just one token."""
        if not (base := self.inputs.base):
            text = Tokenizer(models.WordLevel({"[UNK]": 0}, "[UNK]")).to_str()
        else:
            texts = [*(row.text.text for row in self.dataset.train), *self.dataset.unanswered]
            text = cut_tokenizer(
                Tokenizer.from_file(str(base.folder / "tokenizer.json")), texts, self.settings.vocabulary
            )
        return Vocabulary({"tokenizer.json": text}, base.name if base else "words", fallback_end=0)

    def preview(self, vocabulary: Vocabulary | None) -> list[dict[str, Any]]:
        if not self.inputs.training:
            return []
        plan = self.dataset.plan
        spans = list(dict.fromkeys(tag.field for tag in plan.tags))
        labels = [f"{head.field} ({len(head.values):,})" for head in plan.heads]
        said = [f"{what}: {first_few(names)}." for what, names in (("Spans", spans), ("Labels", labels)) if names]
        log.info("%s", " ".join(json.dumps(each, ensure_ascii=False)[1:-1] for each in said))
        if plan.question:
            log.info("Each input is read as a passage, with a question in its %s lines.", plan.question)
        if left_out := self.dataset.ungrounded:
            log.info("Left out %s whose values should stand in the input, and do not.", counted(left_out, "answer"))
        return [{"source": self.inputs.training[0].name, "spans": spans, "labels": [head.field for head in plan.heads]}]

    def facts(self) -> dict[str, Any]:
        return {"metric": self.dataset.task.metric, "valid_rows": len(self.dataset.dev)}

    def save_inputs(self, folder: Path) -> None:
        """Store nothing: the plan follows from the rows, which cannot change while a run lasts."""

    def restore_inputs(self, run: RunFolder) -> None:
        """Do nothing, since nothing was stored."""

    def build(self, setup: "Setup") -> "FieldParts":
        from alambique.pipeline.fields_parts import FieldParts

        return FieldParts(setup, self.dataset, self.linear_parts(), self.teacher)

    @staticmethod
    def quality(summary: Summary) -> str:
        from alambique.task.metrics import in_words

        return f"{in_words(summary['metric'], summary['valid_accuracy'])} on {counted(summary['valid_rows'], 'row')}"

    @staticmethod
    def first_command(run: RunFolder) -> str:
        return f"predict {shlex.quote(str(run.path))} --data ROWS --out answers.jsonl"
