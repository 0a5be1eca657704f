"""Tokenise a prompt or a conversation in its chat template, and mark the tokens to learn."""

import json
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from alambique.data.rows.documents import Document, Turn
from alambique.data.rows.messages import Message, is_learned
from alambique.data.tokens.template import PLACEHOLDER, TOOLS_INTRODUCTION, ChatTemplate, written_out, written_tools
from alambique.data.tokens.tokenizer import Vocabulary, stretches
from alambique.errors import InputError

SHIELD = "\ufdd2"  # Unicode reserves this noncharacter for a program's inner use.
UNMARKED = dict.fromkeys(map(ord, f"{PLACEHOLDER}\ufdd1{SHIELD}"))
# An assistant writes these tags itself, so they stay tokens even where a tokenizer counts them as special.
TAGS = frozenset(f"<{slash}{tag}>" for tag in ("think", "tool_call", "tool_response") for slash in ("", "/"))

Encoded = tuple[list[int], list[bool]]  # It holds the ids, and whether each is a target.
TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
CHAT_TOKENS = (TURN_START, TURN_END)
PAIR_MARK = "{#- prompt and completion -#}"  # It opens the template of a release that was trained on bare pairs.
TURNS = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TURNS_WITH_TOOLS = (
    "{% set system = messages[0]['content'] if messages[0]['role'] == 'system' else '' %}"
    "{% if tools %}"
    "{{ '<|im_start|>system\\n' + (system + '\\n\\n' if system else '') + '" + TOOLS_INTRODUCTION + "\\n<tools>\\n' }}"
    "{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}"
    "{{ '</tools><|im_end|>\\n' }}"
    "{% endif %}"
    "{% for message in (messages[1:] if tools and system else messages) %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['reasoning_content'] %}{{ '<think>\\n' + message['reasoning_content'] + '\\n</think>\\n\\n' }}"
    "{% endif %}"
    "{{ message['content'] or '' }}"
    "{% for call in message['tool_calls'] or [] %}"
    "{{ '\\n' if message['content'] or not loop.first else '' }}"
    "{{ '<tool_call>\\n{\"name\": ' }}{{ call['function']['name'] | tojson }}"
    "{{ ', \"arguments\": ' }}{{ call['function']['arguments'] | tojson }}{{ '}\\n</tool_call>' }}"
    "{% endfor %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class AnswerEncoder:
    """Encodes documents that have answers. A template needs no generation markers."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        added = vocabulary.backend.get_added_tokens_decoder()
        self.specials = {index: token.content for index, token in added.items() if token.special}
        self.drops_reasoning = False  # It says whether the template has left out a last answer's reasoning.

    def encode(self, document: Document) -> Encoded:
        if document.kind == "chat" or (document.kind == "instruction" and self.vocabulary.chat_template):
            return self._chat(document.messages, document.variables)
        *earlier, last = document.messages
        prompt = without_template(earlier, document.variables) + ("\n\n" if document.kind == "instruction" else "")
        asked = self.vocabulary.encode(prompt)
        answered = self.vocabulary.encode_after(prompt, asked, written_out(last))
        asked = [*self.vocabulary.begin, *asked] or [self.vocabulary.end]
        return [*asked, *answered, self.vocabulary.end], [False] * len(asked) + [True] * (len(answered) + 1)

    def prompt(self, turns: Sequence[Turn | Message], variables: dict[str, Any] | None = None) -> list[int]:
        """Return the ids after which the assistant replies to a conversation."""
        messages = [turn if isinstance(turn, dict) else {"role": turn[0], "content": turn[1]} for turn in turns]
        text = self.template.render(*self._shielded(messages, variables or {}), reply_follows=True)
        return self._encode(text)[0]

    @cached_property
    def turn_end(self) -> int:
        """Return the token that training puts after an answer, which a base's own files may not list as an end."""
        if not self.vocabulary.chat_template:
            return self.vocabulary.end
        ids, _ = self.encode(Document("", (("user", "a"), ("assistant", "b")), "chat"))
        return ids[-1] if ids else self.vocabulary.end

    @cached_property
    def template(self) -> ChatTemplate:
        if not self.vocabulary.chat_template:
            raise InputError(
                "the data holds conversations, but the model's tokenizer has no chat template. Choose a chat model, "
                "give the rows as prompt and completion, or train every weight with --set tokenizer.chat=true."
            )
        roles = ("bos_token", "eos_token", "pad_token", "unk_token")
        tokens = {role: text for role in roles if (text := self.vocabulary.special_text(role))}
        return ChatTemplate(self.vocabulary.chat_template, tokens)

    def _chat(self, messages: list[Message], variables: dict[str, Any]) -> Encoded:
        template = self.template
        while messages and not is_learned(messages[-1]):
            messages.pop()
        if not messages:
            return [], []
        if len(messages) > 2 and not has_chat_template(self.vocabulary):
            raise InputError(
                "the data holds conversations, but this model was trained on prompts with completions, and its "
                "template shows one message. Choose a chat model, or train every weight instead of an adapter."
            )
        text, spans = template.answer_spans(*self._shielded(messages, variables))
        reasoned = messages[-1].get("reasoning_content") or messages[-1]["content"].rpartition("</think>")[0]
        if spans and (ending := reasoned.removeprefix("<think>").strip()[-20:]) and "<" not in ending:
            self.drops_reasoning |= ending not in text[spans[-1][0] :]
        ids, starts, stops = self._encode(text)
        learn, position = [False] * len(ids), 0
        for start, stop in spans:
            while position < len(ids) and starts[position] < stop:
                learn[position] = stops[position] > start
                position += 1
            if position and stops[position - 1] > stop and ids[position - 1] in self.specials:
                continue  # A tool call may end with a token of its own, which the span then reaches into.
            closing = position
            while (
                closing < len(ids)
                and ids[closing] not in self.specials
                and not text[starts[closing] : stops[closing]].strip()
            ):
                closing += 1
            if closing < len(ids) and ids[closing] in self.specials:
                learn[position : closing + 1] = [True] * (closing + 1 - position)
                position = closing + 1
            elif stop == spans[-1][1]:  # The template ends a turn with plain text, so nothing would ever stop.
                return [*ids[:position], self.vocabulary.end], [*learn[:position], True]
        return ids[:position], learn[:position]

    def _encode(self, text: str) -> tuple[list[int], Sequence[int], Sequence[int]]:
        """Return the ids of a rendered text, and the characters at which each starts and stops."""
        ids: list[int] = []
        starts, stops = array("i"), array("i")
        for begin, new, end in stretches(text):
            encoding = self._tokenizer.encode(text[begin:end], add_special_tokens=False)
            offsets = encoding.offsets
            known = sum(begin + stop <= new for _, stop in offsets) if new else 0
            ids += encoding.ids[known:]
            starts.extend([begin + start for start, _ in offsets[known:]])
            stops.extend([begin + stop for _, stop in offsets[known:]])
        return ids, starts, stops

    def _shielded(self, messages: list[Message], variables: dict[str, Any]) -> tuple[list[Message], dict[str, Any]]:
        shielded = [self._shield(each, TAGS if each["role"] == "assistant" else frozenset()) for each in messages]
        variables = self._shield(variables, frozenset())
        return self.template.fitted(shielded, variables), variables

    def _shield(self, value: Any, kept: frozenset[str]) -> Any:
        """Break each special token's spelling with a mark that the tokenizer removes after looking for them."""
        if isinstance(value, dict):
            return {key: self._shield(inner, kept) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._shield(inner, kept) for inner in value]
        if isinstance(value, str):
            value = value.translate(UNMARKED)
            for spelling in self.specials.values():
                if spelling in value and spelling not in kept:
                    value = value.replace(spelling, spelling[0] + SHIELD + spelling[1:])
        return value

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.vocabulary.backend.to_str())
        steps = [tokenizer.normalizer] if tokenizer.normalizer is not None else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(SHIELD, ""), *steps])
        return tokenizer


def whole_answers(encoded: Encoded, context: int) -> Encoded:
    """Return an example up to the end of its last answer that fits the context whole, or nothing if none does.

    A cut answer would teach the model to go on without ever ending.
    """
    ids, learn = encoded
    ends = (end for end in range(min(len(ids), context + 1), 1, -1) if learn[end - 1] and not any(learn[end : end + 1]))
    end = next(ends, 0)
    return ids[:end], learn[:end]


def without_template(messages: Sequence[Message], variables: dict[str, Any]) -> str:
    """Return a prompt for a model that has no chat template: its messages, joined by blank lines."""
    tools = [written_tools(variables["tools"])] if variables.get("tools") else []
    return "\n\n".join([*tools, *map(written_out, messages)])


def has_chat_template(vocabulary: Vocabulary) -> bool:
    """Say whether the tokenizer has a template for conversations, rather than none or one that passes a prompt on."""
    return not (vocabulary.chat_template or PAIR_MARK).startswith(PAIR_MARK)


def with_chat_template(vocabulary: Vocabulary, tools: bool = False) -> Vocabulary:
    """Add ChatML to a tokenizer that has no template, with `tools` in a form that also writes tools and reasoning.

    The old ids stay, and so does the token between documents, so raw text is read and scored as it was before.
    """
    if has_chat_template(vocabulary):
        return vocabulary
    tokenizer = Tokenizer.from_str(vocabulary.files["tokenizer.json"])
    tokenizer.add_special_tokens([AddedToken(text, special=True, normalized=False) for text in CHAT_TOKENS])
    # The old list would lack the new tokens, and tokenizer.json holds them all.
    config = {key: value for key, value in vocabulary.config.items() if key != "added_tokens_decoder"}
    config.pop("chat_template", None)
    begins = vocabulary.begin and vocabulary.begin == [vocabulary.special_id("bos_token")]
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(config),
        "chat_template.jinja": ("{{ bos_token }}" if begins else "") + (TURNS_WITH_TOOLS if tools else TURNS),
    }
    return Vocabulary(vocabulary.files | files, "the tokenizer with chat tokens")
