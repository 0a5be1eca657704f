"""Ask any model for answers: a language model, a decision model, a GGUF file, or an OpenAI-compatible API."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from alambique.backends.dialect import Request, without_system
from alambique.backends.llama_server import check_gguf, find_program, llama_server, names_gguf, takes_conversations
from alambique.backends.loaded import LoadedModel
from alambique.backends.remote import Api, Role, is_url
from alambique.backends.reply import Reply
from alambique.backends.requests import Requester, Sending
from alambique.data.rows.documents import Document
from alambique.data.tokens.chat import AnswerEncoder
from alambique.decide.fields import Row
from alambique.decide.model import load_decider, score_rows, stored_head
from alambique.decide.portable import Decider, state_text
from alambique.errors import AlambiqueError, InputError
from alambique.files import content_hash
from alambique.models.checking import check_released_file
from alambique.models.progress import Progress
from alambique.models.prompting import prompting_of
from alambique.models.resolve import ModelRef, resolve
from alambique.models.students import load_student, stored_plan
from alambique.models.tensors import index_folder
from alambique.runtime.student import FieldStudent
from alambique.task.metrics import answer_text
from alambique.task.prompts import Prompt, encode_prompt

API = Role("API", "the URL", "--api-model", "ALAMBIQUE_API_KEY")
LOCAL_SERVER = Role("llama-server", "the URL", "--api-model", None)
SLOTS, SLOT_CONTEXT = 4, 4096
TOO_LONG = "The prompt is longer than the model's context."

Schema = dict[str, Any]


@dataclass(frozen=True)
class Question:
    prompt: Prompt
    shots: Sequence[tuple[Prompt, str]] = ()  # These are solved examples, which come before the prompt.
    continues: bool = False  # The prompt is a text to go on with, which no chat can stand in for.
    temperature: float = 0  # Only a server samples.


class Answerer(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def identity(self) -> str:
        """Return what tells this model's answers from another's."""

    @property
    def chats(self) -> bool:
        """Say whether the model takes instructions. One that was trained on bare prompts does not."""

    @property
    def parameters(self) -> int | None: ...

    def prepare(self) -> None:
        """Load the model or start its server, so that `answer` can be timed alone."""

    def answer(
        self, questions: Sequence[Question], max_tokens: int, schema: Schema | None = None
    ) -> Iterator[tuple[int, Reply]]:
        """Yield each question's index with its greedy reply, in any order. Only a server can enforce `schema`."""

    def close(self) -> None: ...


def is_served(spec: str) -> bool:
    return is_url(spec) or names_gguf(spec)


def open_answerer(
    spec: str, api_model: str | None, device: str, labels: Sequence[str] = (), sending: Sending | None = None
) -> Answerer:
    """Check a TEACHER without loading it. `labels` are the options of a decision model that has none of its own."""
    if api_model and not is_url(spec):
        raise InputError(f"--api-model names a model of an API, and {spec} is not a URL. Leave it out.")
    if is_served(spec):
        return ServedModel(spec, api_model, sending)
    if sending and (sending.fields or sending.concurrency):
        flag = "--request" if sending.fields else "--concurrency"
        raise InputError(f"{flag} is for an API or a .gguf file, and {spec} is neither. Leave it out.")
    return local_answerer(resolve(spec).check_model(), device, labels)


def local_answerer(model: ModelRef, device: str, labels: Sequence[str] = ()) -> Answerer:
    if model.reads_fields:
        return _FieldModel(model)
    return _DecisionModel(model, device, labels) if model.decides else _LanguageModel(model, device)


def scoring_gguf(file: Path) -> Answerer:
    """Return a GGUF file as an answerer whose replies have a confidence."""
    return ServedModel(str(file), None, Sending(fields={"n_probs": 1}))


class ServedModel:
    """Answers through an API. For a GGUF file, that is a llama-server of our own, started when it is first needed."""

    def __init__(self, spec: str, api_model: str | None, sending: Sending | None = None) -> None:
        self._api_model, self._sending, self._running = api_model, sending or Sending(), ExitStack()
        self._api = Api(spec, API, retries=0) if is_url(spec) else None
        self._file = Path(spec).expanduser()
        if self._api is None:
            if not self._file.is_file():
                raise InputError(f"{spec}: no such file.")
            check_released_file(self._file)
            check_gguf(self._file)
            find_program("llama-server")

    @property
    def gguf(self) -> Path | None:
        return None if self._api else self._file

    @property
    def name(self) -> str:
        return Path(self._requester.model).name if self._api else self._file.name

    @property
    def identity(self) -> str:
        # A local server may come back on another port, and is the same teacher if its model has the same name.
        return self._requester.model if self._api else content_hash(self._file)

    @cached_property
    def chats(self) -> bool:
        return bool(self._api) or takes_conversations(self._file)

    @property
    def parameters(self) -> int | None:
        from gguf import GGUFReader

        return None if self._api else sum(int(tensor.n_elements) for tensor in GGUFReader(self._file).tensors)

    def prepare(self) -> None:
        _ = self._requester.model

    def answer(
        self, questions: Sequence[Question], max_tokens: int, schema: Schema | None = None
    ) -> Iterator[tuple[int, Reply]]:
        return self._requester.replies(list(map(self._request, questions)), max_tokens, schema)

    def close(self) -> None:
        self._running.close()

    @cached_property
    def _requester(self) -> Requester:
        if self._api:
            return Requester(self._api, self._api_model, self._sending)
        url = self._running.enter_context(llama_server(self._file, self._sending.concurrency or SLOTS, SLOT_CONTEXT))
        return Requester(Api(url, LOCAL_SERVER, retries=0), "model", self._sending)

    def _request(self, question: Question) -> Request:
        prompt = question.prompt
        # Many APIs offer chat only. A file is prompted exactly as `eval` prompts the model that it was made from.
        if not question.continues and (self._api or (self.chats and not prompt.bare)):
            system = [message for message in prompt.messages[:1] if message["role"] == "system"]
            shots = [
                message
                for shot, answer in question.shots
                for message in (*shot.messages, {"role": "assistant", "content": answer})
                if message["role"] != "system"
            ]
            messages = list(map(_for_api, [*system, *shots, *prompt.messages[len(system) :]]))
            return Request(messages, prompt.variables.get("tools", ()), question.temperature)
        gap = "" if prompt.bare else "\n\n"
        solved = "".join(f"{shot.text}{gap}{answer}\n\n" for shot, answer in question.shots)
        return Request(solved + prompt.text + gap)


def _for_api(message: dict[str, Any]) -> dict[str, Any]:
    """Return a message with its tool calls' arguments as JSON text, where a chat template takes an object."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"].get("arguments", {}))}}
        for call in message.get("tool_calls", ())
    ]
    return message | ({"tool_calls": calls} if calls else {})


class _LocalModel:
    def __init__(self, model: ModelRef) -> None:
        self.model, self.name = model, model.name

    @property
    def identity(self) -> str:
        return self.model.revision

    @property
    def parameters(self) -> int | None:
        tensors = {} if self.model.only_onnx else index_folder(self.model.base.fetch())
        return sum(math.prod(tensor.shape) for tensor in tensors.values()) or None

    def close(self) -> None:
        """Do nothing, since no server was started."""


class _LanguageModel(_LocalModel):
    def __init__(self, model: ModelRef, device: str) -> None:
        super().__init__(model)
        self._loaded = LoadedModel(model, device, exact=False)

    @cached_property
    def chats(self) -> bool:
        return prompting_of(self.model).form == "chat"

    @cached_property
    def _takes_system(self) -> bool:
        """Say whether the chat template writes a system turn. Some refuse one, and some leave it out."""
        vocabulary = self.model.vocabulary
        try:
            return "1234" in vocabulary.decode(AnswerEncoder(vocabulary).prompt([("system", "1234"), ("user", "a")]))
        except InputError:
            return False

    def prepare(self) -> None:
        _ = self._loaded.network

    def answer(
        self, questions: Sequence[Question], max_tokens: int, schema: Schema | None = None
    ) -> Iterator[tuple[int, Reply]]:
        from alambique.backends.replies import replies_as_ready

        encoder, fitting = AnswerEncoder(self.model.vocabulary), {}
        for index, question in enumerate(questions):
            if question.prompt.turns[0][0] == "system" and self.chats and not self._takes_system:
                question = _system_as_user(question)
            if len(ids := encode_prompt(encoder, question.prompt, question.shots)) < self._loaded.context:
                fitting[index] = ids
            else:
                yield index, Reply("", True, refusal=TOO_LONG, failed=True)
        indexes = list(fitting)
        for place, reply in replies_as_ready(self._loaded, list(fitting.values()), max_tokens):
            yield indexes[place], reply


def _system_as_user(question: Question) -> Question:
    """Return the question with its system turn at the start of its first user turn."""
    system, *spoken = question.prompt.messages
    own, shots = Prompt.of(Document.of(spoken, "chat", question.prompt.variables)), list(question.shots)
    first = shots[0][0] if shots else own
    messages = without_system([system, *(each for each in first.messages if each["role"] != "system")])
    merged = Prompt.of(Document.of(messages, "chat", first.variables))
    return Question(own, [(merged, shots[0][1]), *shots[1:]]) if shots else Question(merged)


class _DecisionModel(_LocalModel):
    chats = False

    def __init__(self, model: ModelRef, device: str, labels: Sequence[str]) -> None:
        super().__init__(model)
        self._device, self.options = device, tuple(stored_head(model).options or labels)
        if len(self.options) < 2:
            raise InputError(f"{model.name} was trained on no single set of labels. Give --labels or --examples.")

    @cached_property
    def _decider(self) -> Decider:
        return load_decider(self.model, self._device)

    def prepare(self) -> None:
        _ = self._decider

    def answer(
        self, questions: Sequence[Question], max_tokens: int, schema: Schema | None = None
    ) -> Iterator[tuple[int, Reply]]:
        rows = [Row(state_text(question.prompt.text), "", self.options, {}, {}) for question in questions]
        for index, cosines in enumerate(score_rows(self._decider, rows)):
            if isinstance(cosines, np.ndarray):
                decision = self._decider.conclude(self.options, cosines)
                yield index, Reply(decision.choice, True, decision.confidence)
            else:
                yield index, Reply("", True, refusal=TOO_LONG, failed=True)


class _FieldModel(_LocalModel):
    chats = False

    @property
    def parameters(self) -> int | None:
        return int(self.model.config["student"]["parameters"])

    @cached_property
    def _student(self) -> FieldStudent:
        return load_student(self.model)

    def prepare(self) -> None:
        _ = self._student

    def answer(
        self, questions: Sequence[Question], max_tokens: int, schema: Schema | None = None
    ) -> Iterator[tuple[int, Reply]]:
        for index, question in enumerate(questions):
            try:
                (found,) = self._student.predict([question.prompt.text])
                yield index, Reply(answer_text(found.value), True, found.confidence)
            except ValueError:
                yield index, Reply("", True, refusal=TOO_LONG, failed=True)


def decides(answerer: Answerer) -> bool:
    is_student = isinstance(answerer, _FieldModel) and stored_plan(answerer.model).labels
    return isinstance(answerer, _DecisionModel) or bool(is_student)


def local_model(answerer: Answerer) -> ModelRef | None:
    return answerer.model if isinstance(answerer, _LocalModel) else None


def served_replies(served: Answerer, questions: Sequence[Question], max_tokens: int) -> dict[int, Reply]:
    """Return the replies in the questions' order, without those whose prompt is too long for the model."""
    progress, found = Progress(len(questions), "replies"), {}
    for index, reply in served.answer(questions, max_tokens):
        progress.advance(1)
        if "context" not in (reply.refusal or ""):
            found[index] = reply
    if found and all(reply.failed for reply in found.values()):
        raise AlambiqueError(f"every request is refused. {next(iter(found.values())).refusal}")
    return dict(sorted(found.items()))
