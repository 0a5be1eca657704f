"""Work out how a model was trained to be prompted and where it stops, without torch.

A tuned model's files start as its base's, which may have a chat template that the run never used, or may not list the
token that ends the run's answers. Every export takes its tokenizer and end tokens from here.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from tokenizers import Tokenizer, processors

from alambique.data.rows.documents import Document
from alambique.data.rows.split import Split
from alambique.data.tokens.chat import PAIR_MARK, AnswerEncoder
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.errors import InputError
from alambique.files import fingerprint, read_json
from alambique.models.resolve import ModelRef
from alambique.runs.history import read_history

AFTER_INSTRUCTION = "\n\n"  # Training puts this after an instruction when there is no chat template.
SYSTEM_FIRST = "{% if messages[0]['role'] == 'system' %}{{ messages[0]['content'] + '\\n\\n' }}{% endif %}"
# llama.cpp moves a system message into the user's unless the template reads it, so this reads it and prints nothing.
READ_SYSTEM = "{% if messages[0]['role'] == 'system' and messages[0]['content'] == '' %}{% endif %}"

Form = Literal["text", "chat", "pair"]


@dataclass(frozen=True)
class Prompting:
    form: Form
    vocabulary: Vocabulary  # Its chat template gives the prompts that training gave.
    ends: list[int]  # The token that ends the model's answers comes first.
    suffix: str  # This follows a pair's prompt.
    documents: list[Document]  # These are the run's validation rows. A model without a run has none.
    ignores_system: bool  # It never learned to read a system message, so none may reach it.

    @property
    def fingerprint(self) -> str:
        return fingerprint(
            [self.form, self.vocabulary.chat_template, self.vocabulary.begin, self.ends, self.ignores_system]
        )

    def differs_from(self, other: Vocabulary) -> bool:
        """Return whether a prompt could get other ids from the tokenizer `other`, or an answer another end."""
        mine, theirs = (
            (each.fingerprint, each.chat_template, each.end, each.backend.encode("a").ids)
            for each in (self.vocabulary, other)
        )
        return mine != theirs


def prompting_of(model: ModelRef) -> Prompting:
    """Return the form of prompt that `model` was trained on, with the tokenizer and end tokens that go with it."""
    vocabulary, documents = model.vocabulary, _validation_rows(model)
    history = read_history(model.folder)
    kinds = set((history and history.forms) or (document.kind for document in documents))
    template, suffix = vocabulary.chat_template or "", ""
    saw_system = any(role == "system" for document in documents for role, _ in document.turns)
    if template.startswith(PAIR_MARK) and (not model.run or kinds <= {"instruction", "chat"}):
        form: Form = "pair"
        suffix = AFTER_INSTRUCTION if _last_prompt(AFTER_INSTRUCTION) in template else ""
        saw_system = SYSTEM_FIRST in template
    elif template and (not kinds or kinds & {"chat", "instruction"}):
        form = "chat"
    elif kinds & {"pair", "instruction"}:
        form, suffix = "pair", "" if "pair" in kinds else AFTER_INSTRUCTION
    else:
        form = "text"
    if form == "pair":
        vocabulary = _with_template(vocabulary, _pair_template(vocabulary, suffix, saw_system))
    # A chat model that was tuned on whole conversations keeps what its base knew of system messages.
    lengths = {len(document.turns) for document in documents} - {0}
    is_student = form == "pair" or (form == "chat" and bool(lengths) and (lengths == {2} or _is_new(model)))
    if vocabulary.backend.encode("a").ids != vocabulary.begin + vocabulary.encode("a"):
        vocabulary = with_begin(vocabulary, vocabulary.begin)  # An end token after every prompt would end the text.
    ends = [vocabulary.end, *listed_ends(generation_settings(model))]
    with suppress(InputError):  # A template may refuse the plain exchange that reveals its end token.
        ends.insert(0, AnswerEncoder(vocabulary).turn_end)
    return Prompting(form, vocabulary, list(dict.fromkeys(ends)), suffix, documents, is_student and not saw_system)


def _is_new(model: ModelRef) -> bool:
    return model.run is not None and model.run.recipe().model.base is None


def without_system(vocabulary: Vocabulary) -> Vocabulary:
    """Return a tokenizer whose chat template is never shown a system message."""
    others = "{% set messages = messages | rejectattr('role', 'in', ['system', 'developer']) | list %}"
    return _with_template(vocabulary, READ_SYSTEM + others + (vocabulary.chat_template or ""))


def generation_settings(model: ModelRef) -> dict[str, Any]:
    """Return the model's generation_config.json, or its base's, or the token ids that config.json states."""
    for folder in (model.folder, model.base.folder):
        if (folder / "generation_config.json").is_file():
            return read_json(folder / "generation_config.json")
    keys = ("bos_token_id", "eos_token_id", "pad_token_id")
    return {key: model.config[key] for key in keys if model.config.get(key) is not None}


def listed_ends(settings: dict[str, Any]) -> list[int]:
    stated = settings.get("eos_token_id")
    return [token for token in (stated if isinstance(stated, list) else [stated]) if isinstance(token, int)]


def with_begin(vocabulary: Vocabulary, begin: list[int]) -> Vocabulary:
    """Return a tokenizer that adds `begin` before a text, and nothing after it."""
    tokenizer = Tokenizer.from_str(vocabulary.files["tokenizer.json"])
    tokens = [(f"begin{place}", token) for place, token in enumerate(begin)]
    specials = [{"id": name, "ids": [token], "tokens": [tokenizer.id_to_token(token)]} for name, token in tokens]
    tokenizer.post_processor = processors.TemplateProcessing([*dict(tokens), "$A"], special_tokens=specials)
    config = vocabulary.config | {"add_bos_token": bool(begin), "add_eos_token": False}
    files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config)}
    return Vocabulary(vocabulary.files | files, "the released tokenizer", vocabulary.end)


def _validation_rows(model: ModelRef) -> list[Document]:
    if not (model.run and (model.run.inputs / "valid.json").exists()):
        return []
    model.run.check_inputs()
    return [document for rows in Split.load(model.run.inputs / "valid.json").valid.values() for document in rows]


def _pair_template(vocabulary: Vocabulary, suffix: str, with_system: bool) -> str:
    """Return a chat template that passes the last user message on bare.

    Having no template would not do: llama.cpp then wraps a chat request in ChatML. Many clients send a system message
    unasked, so it is left out unless training had them.
    """
    begin = json.dumps(spelling_of(vocabulary, vocabulary.begin), ensure_ascii=False)
    return (
        f"{PAIR_MARK}{{{{ {begin} }}}}{SYSTEM_FIRST if with_system else READ_SYSTEM}"
        "{% set last = namespace(prompt='') %}"
        "{% for message in messages %}"
        "{% if message['role'] == 'user' %}{% set last.prompt = message['content'] %}{% endif %}"
        "{% endfor %}"
        f"{_last_prompt(suffix)}"
        "{% if messages[-1]['role'] == 'assistant' %}{{ messages[-1]['content'] + eos_token }}{% endif %}"
    )


def _last_prompt(suffix: str) -> str:
    return f"{{{{ last.prompt + {json.dumps(suffix)} }}}}"


def spelling_of(vocabulary: Vocabulary, ids: list[int]) -> str:
    return "".join(vocabulary.backend.id_to_token(each) or "" for each in ids)


def _with_template(vocabulary: Vocabulary, template: str) -> Vocabulary:
    config = {key: value for key, value in vocabulary.config.items() if key != "chat_template"}
    files = {"tokenizer_config.json": json.dumps(config), "chat_template.jinja": template}
    return Vocabulary(vocabulary.files | files, "the released tokenizer", vocabulary.end)
