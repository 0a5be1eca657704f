"""Propose a language model that writes its answer: one from random weights, or a pretrained one that is tuned.

It is the student for free text, for answers that a field student cannot rebuild, and for a GGUF.
"""

import logging
import shutil
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import get_args

from alambique.backends.answerers import local_answerer, scoring_gguf
from alambique.config.loading import read_table
from alambique.errors import InputError
from alambique.formatting import counted
from alambique.models.progress import Progress
from alambique.models.resolve import ModelRef, resolve
from alambique.models.students import is_encoder, load_student
from alambique.recipes.builtin import builtin_file
from alambique.release.gguf.quants import NEARLY_EXACT, Quant, check_quantizer
from alambique.runtime.prediction import Predictor
from alambique.students.asking import MOST_TOKENS, asking, takes_bare_prompts, write_surest
from alambique.students.generator_settings import RECIPE, fresh_shape, parameters_of, scoring_seconds, settings_for
from alambique.students.protocol import LOW_CEILING, Brief, Candidate, Export, ShippedAs, Standing, Wishes
from alambique.task.description import Task
from alambique.task.files import read_own_examples
from alambique.task.metrics import answer_text

NAME = "generator"
PRETRAINED, PRETRAINED_PARAMETERS = "smollm2-135m-task", 135_000_000  # This recipe names the default base.
FEWEST_SECONDS = 30
MOST_TAUGHT = 20_000

log = logging.getLogger(__name__)


class GeneratorStudent:
    name = NAME
    format: ShippedAs = "gguf"
    closing_seconds = 20.0

    def check(self, task: Task | None, wishes: Wishes) -> bool:
        base, quant = wishes.base, wishes.quant
        if wishes.format == "onnx" or (base and is_encoder(base)):
            return False
        if quant not in (None, *get_args(Quant)):
            raise InputError(f"unknown --quant {quant!r:.40}. Choose from {', '.join(get_args(Quant))}.")
        if quant not in (None, *NEARLY_EXACT, "q4_0"):
            check_quantizer()
        if base and base.is_adapter and not wishes.size:
            raise InputError(
                f"--base {base.name} is an adapter. Give --size, or merge it: release --format transformers."
            )
        return True

    def sample(self, wishes: Wishes) -> Candidate:
        shape = fresh_shape(wishes.size) if wishes.size and not wishes.base else {}
        return Candidate(NAME, NAME, RECIPE, shape, base=wishes.base.spec if wishes.base else None)

    def propose(self, brief: Brief, standings: Sequence[Standing], seconds: float) -> Candidate | None:
        wishes, own = brief.wishes, [each for each in standings if each.candidate.student == NAME]
        others = [each for each in standings if each.candidate.competes and each.score is not None]
        if any(each.score is not None or not each.candidate.base or wishes.base for each in own):
            return None
        if others and (seconds < FEWEST_SECONDS or others[0].ceiling >= LOW_CEILING[brief.task.metric]):
            return None
        base = wishes.base
        has_time = seconds >= wishes.contest.pretrained_seconds
        wants_pretrained = brief.task.metric == "chrf" and has_time and brief.is_english and not wishes.is_offline
        if wants_pretrained and not (base or own) and (wishes.size or PRETRAINED_PARAMETERS) >= PRETRAINED_PARAMETERS:
            try:
                base = resolve(read_table(builtin_file(PRETRAINED))["model"]["base"])
            except InputError as error:
                log.warning("The generator starts from random weights: %s", error)
        started = time.monotonic()
        taught = _taught_rows(brief, [each for each in standings if each.score and not each.candidate.competes])
        base = _cut(base, brief) if base and wishes.size else base
        rows = [*brief.train, *chain.from_iterable(map(read_own_examples, map(Path, taught)))]
        settings = settings_for(rows, base, wishes)
        if brief.task.kind in ("label", "labels"):
            settings["data.columns"] = {"prompt": "text", "completion": "label"}
        settings |= {"train.quantize": "q4_0"} if wishes.quant == "q4_0" else {}
        seconds -= time.monotonic() - started
        closing = min(self.closing_seconds + (scoring_seconds(brief.train, base) if base else 0), seconds / 2)
        name = f"tuned-{NAME}" if base else NAME
        return Candidate(
            name, NAME, RECIPE, settings, (seconds - closing) / 60, base.spec if base else None, data=taught
        )

    def exports(self, wishes: Wishes) -> list[Export]:
        return [Export(quants=(wishes.quant,))] if wishes.quant else [Export(), Export(quants=("f16",))]

    def owns(self, model: ModelRef) -> bool:
        return True

    def open(self, model: ModelRef, device: str, longest: int | None = None) -> AbstractContextManager[Predictor]:
        return asking(local_answerer(model, device), takes_bare_prompts(model), _most_tokens(longest))

    def shipped(self, release: Path, longest: int) -> tuple[Path, AbstractContextManager[Predictor] | None]:
        file, model = next(release.glob("*.gguf")), ModelRef(release)
        if not shutil.which("llama-server"):
            return file, None
        return file, asking(scoring_gguf(file), takes_bare_prompts(model), _most_tokens(longest))


def _taught_rows(brief: Brief, teachers: Sequence[Standing]) -> tuple[str, ...]:
    """Have the best field student answer the rows that have no answer, and return the file of its surest."""
    if not (teachers and brief.can_teach):
        return ()
    teacher = max(teachers, key=lambda each: each.score or 0.0).candidate.name
    rows, progress, answers = brief.unanswered[:MOST_TAUGHT], Progress(len(brief.unanswered), "rows answered"), []
    log.info("\nThe candidate %s answers %s for the generator.", teacher, counted(len(rows), "row"))
    student = load_student(resolve(str(brief.folder / teacher)))
    for row in rows:
        (found,) = student.predict([row.prompt.text])
        answers.append((row, answer_text(found.value), found.confidence))
        progress.advance(1)
    write_surest(file := brief.folder / "taught.jsonl", answers, brief.wishes.contest.taught_share, brief.task)
    return (str(file),)


def _most_tokens(longest: int | None) -> int:
    """Return the most tokens to generate. A student that repeats itself would otherwise hold up its whole batch."""
    return MOST_TOKENS if longest is None else longest + 16


def _cut(base: ModelRef, brief: Brief) -> ModelRef:
    """Return the base within --size. Its vocabulary is cut first, if that would take much of the room."""
    from alambique.shrink.run import shrink
    from alambique.vocab.adapt import VocabOptions, adapt

    size, data = brief.wishes.size or 0, [str(brief.train_file)]
    smaller, shrunk = brief.folder / "vocab", brief.folder / "shrunk"
    if parameters_of(base) <= size and not base.is_adapter:
        return base
    tokens = max(1024, int(0.3 * size / min(base.config["hidden_size"], (size / 100) ** 0.5)))
    if tokens < base.config["vocab_size"] and not base.is_adapter:
        if not smaller.exists():
            log.info("\nCutting the vocabulary of %s to %s tokens.", base.name, f"{tokens:,}")
            adapt(base, data, smaller, VocabOptions(vocab_size=tokens))
        if parameters_of(base := resolve(str(smaller))) <= size:
            return base
    if not shrunk.exists():
        log.info("\nShrinking %s to %s parameters.", base.name, f"{size:,}")
        shrink(base, data, shrunk, size, None, brief.wishes.device)
    return resolve(str(shrunk))
