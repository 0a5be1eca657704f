"""Compare each released format of a language model with the model: token ids, stopping, and greedy answers."""

import logging
import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from jinja2 import TemplateError

from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import AlambiqueError
from alambique.models.prompting import spelling_of
from alambique.release import gguf
from alambique.release.check.expected import Answer, Expected, Row
from alambique.release.check.runtimes import Runtime, in_llama_cpp, in_peft, in_transformers
from alambique.release.contents import Check, Contents
from alambique.release.staging import staged

SHOWN_TOKENS = 6
SYSTEM = {"role": "system", "content": "Be brief."}

log = logging.getLogger(__name__)


def check_formats(contents: Contents, folder: Path, expected: Expected) -> list[Check]:
    model, formats, checks = contents.model, contents.formats, []
    log.info("Checking the release against the model.")
    if not expected.answers:
        log.warning("No answers are compared, because the model gives no valid text for any row that was tried.")
    compare = _Comparison(expected, model.vocabulary).run
    if "transformers" in formats:
        checks.append(compare("model.safetensors", "transformers", in_transformers(folder)))
    if "adapter" in formats:
        # peft reads no generation settings from an adapter, so the card's code names the end tokens.
        checks.append(compare("the adapter", "peft", in_peft(folder, model.base.fetch()), stops=False))
    if {"gguf", "gguf-adapter"} & set(formats) and not shutil.which("llama-server"):
        log.warning("The GGUF files were not checked, because llama.cpp's llama-server is not on PATH.")
        return checks
    context = max((len(answer.prompt + answer.ids) for answer in expected.answers), default=0) + 8
    for file in contents.gguf_files:
        checks.append(compare(file.name, "llama.cpp", in_llama_cpp(folder / file.name, context), file.quant == "f16"))
    if "gguf-adapter" in formats:
        with staged(model, folder, with_adapter=False) as source:
            base = source.folder / "base.gguf"
            gguf.write_model(source.folder, base, name=contents.name, quant="f16")
            runtime = in_llama_cpp(base, context, folder / contents.gguf_adapter_name)
            checks.append(compare(contents.gguf_adapter_name, "llama.cpp", runtime))
    return checks


@dataclass(frozen=True)
class _Comparison:
    expected: Expected
    vocabulary: Vocabulary

    def run(
        self, subject: str, name: str, opened: AbstractContextManager[Runtime], exact: bool = True, stops: bool = True
    ) -> Check:
        """Check one format in one runtime. Answers that differ are a problem only if the format is `exact`."""
        rows, answers = self.expected.rows, self.expected.answers
        try:
            with opened as runtime:
                problems = [self._wrong_ids(runtime, row) for row in rows]
                problems += [
                    f"it does not stop at {self._spelling([token])}, which ends the model's answers"
                    for token in sorted({row.stop for row in rows})
                    if stops and not runtime.stops_at(token)
                ]
                found = [runtime.answer(answer)[: len(answer.ids)] for answer in answers]
        except (AlambiqueError, TemplateError) as error:
            return Check(subject, name, problem=f"it cannot be run ({' '.join(str(error).split())[:300]})")
        if exact:
            problems += map(self._wrong_answer, answers, found)
        same = sum(ids == answer.ids for answer, ids in zip(answers, found, strict=True))
        return Check(subject, name, len(answers), same, next(filter(None, problems), None))

    def _wrong_ids(self, runtime: Runtime, row: Row) -> str | None:
        pairs = [("a text", runtime.encode(row.text, add_special=False), row.text_ids)]
        if row.prompt is not None:
            pairs.append(("a prompt", runtime.encode(row.prompt, add_special=True), row.ids))
        requests = {"a chat request": row.messages} if row.messages else {}
        if row.messages and self.expected.ignores_system and runtime.reads_gguf:
            requests["a chat request with a system message"] = [SYSTEM, *row.messages]
        for what, messages in requests.items():
            # llama.cpp adds the tokenizer's begin token to what the template renders.
            text, add_special = runtime.render(messages), runtime.reads_gguf
            if row.prompt is not None:  # The template of a model trained on pairs must give the bare prompt.
                text, add_special = text.removeprefix(spelling_of(self.vocabulary, self.vocabulary.begin)), True
            pairs.append((what, runtime.encode(text, add_special), row.ids))
        for what, found, wanted in pairs:
            if found != wanted:
                return f"{what} gets other token ids than in training ({self._difference(found, wanted)})"
        return None

    def _wrong_answer(self, answer: Answer, found: list[int]) -> str | None:
        place = _first_difference(found, answer.ids)
        if place == len(answer.ids) or (place < len(found) and found[place] in answer.near_ties[place]):
            return None
        return f"it gives another greedy answer ({self._difference(found, answer.ids)})"

    def _difference(self, found: list[int], wanted: list[int]) -> str:
        place = _first_difference(found, wanted)
        shown = (self._spelling(ids[place : place + SHOWN_TOKENS]) for ids in (found, wanted))
        return "from token {}, {} in place of {}".format(place + 1, *shown)

    def _spelling(self, ids: list[int]) -> str:
        return " ".join(repr(self.vocabulary.backend.id_to_token(token) or token) for token in ids) or "nothing"


def _first_difference(found: list[int], wanted: list[int]) -> int:
    places = (place for place, (one, other) in enumerate(zip(found, wanted, strict=False)) if one != other)
    return next(places, min(len(found), len(wanted)))
