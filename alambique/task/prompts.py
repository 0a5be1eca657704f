"""Encode the prompts of exams that generate, as training encodes the same rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from alambique.data.rows.documents import Document, Turn
from alambique.data.rows.messages import Message
from alambique.data.tokens.chat import AnswerEncoder, without_template
from alambique.errors import InputError


@dataclass(frozen=True, slots=True)
class Prompt:
    turns: tuple[Turn, ...]
    bare: bool = False  # A bare prompt is continued as it stands, with no chat template and no blank line after it.
    extras: str = ""  # These are the tool calls, tools and reasoning, as a Document holds them.

    @staticmethod
    def of(asked: Document) -> "Prompt":
        return Prompt(asked.turns, asked.kind == "pair", asked.extras)

    @property
    def messages(self) -> list[Message]:
        """Return the turns as OpenAI-style messages. A tool call's arguments are an object."""
        return Document("", self.turns, "chat", self.extras).messages

    @property
    def variables(self) -> dict[str, Any]:
        """Return what the template takes beside the messages, such as `tools`."""
        return Document("", self.turns, "chat", self.extras).variables

    @property
    def text(self) -> str:
        if len(self.turns) == 1 and not self.extras:  # Nearly every row is like this, and the rest is slow.
            return self.turns[0][1]
        return without_template(self.messages, self.variables)


def in_template(encoder: AnswerEncoder, prompt: Prompt) -> bool:
    return bool(encoder.vocabulary.chat_template) and not prompt.bare


def encode_prompt(encoder: AnswerEncoder, prompt: Prompt, solved: Sequence[tuple[Prompt, str]] = ()) -> list[int]:
    """Return the ids that a reply follows, with the `solved` examples before the prompt."""
    vocabulary = encoder.vocabulary
    if in_template(encoder, prompt):
        system = [turn for turn in prompt.turns[:1] if turn[0] == "system"]
        shots: list[Turn | Message] = []
        for shot, answer in solved:
            shots += [*_spoken(shot), ("assistant", answer)]
        ids = encoder.prompt([*system, *shots, *_spoken(prompt)], prompt.variables)
        if not ids:
            raise InputError("the model's chat template writes nothing. Restore its tokenizer files.")
        return ids
    gap = "" if prompt.bare else "\n\n"
    text = "".join(f"{shot.text}{gap}{answer}\n\n" for shot, answer in solved) + prompt.text + gap
    return vocabulary.begin + vocabulary.encode(text) or [vocabulary.end]


def _spoken(prompt: Prompt) -> list[Message]:
    return prompt.messages[prompt.turns[0][0] == "system" :]
