"""Keep a conversation within a model's context, and stream its replies in whole characters."""

import logging
import unicodedata
from collections.abc import Callable
from dataclasses import replace

from alambique.data.rows.documents import Turn
from alambique.data.tokens.chat import AnswerEncoder
from alambique.errors import InputError
from alambique.formatting import counted
from alambique.models.generation import TextGenerator
from alambique.models.prompting import prompting_of
from alambique.models.resolve import ModelRef
from alambique.models.sampling import Sampling

REPLY_SHARE = 4  # old turns go once less than a quarter of the context is left for the reply

log = logging.getLogger(__name__)


class Conversation:
    def __init__(self, model: ModelRef, sampling: Sampling, system: str | None, device: str = "auto") -> None:
        self._encoder = AnswerEncoder(prompting_of(model).vocabulary)  # It has the template that the model learned.
        self._context, self._sampling = model.context, sampling
        self._system: list[Turn] = [("system", unicodedata.normalize("NFC", system))] if system else []
        self._exchanges: list[Turn] = []
        self._replies = 0
        self.shortened: str | None = None  # why the last reply ended before the model ended it
        if system:
            self._fit([("user", "a")], "--system")
        self._writer = TextGenerator(model, device)
        self._writer.stop_at_end_of_turn()

    @property
    def turns(self) -> list[Turn]:
        return self._system + self._exchanges

    def reset(self) -> None:
        self._exchanges = []

    def answer(self, message: str, show: Callable[[str], None]) -> None:
        """Stream a reply, which Ctrl-C cuts short. A message that cannot fit raises InputError and changes nothing."""
        asked = [*self._exchanges, ("user", unicodedata.normalize("NFC", message))]
        turns, ids = self._fit(asked, "the message")
        if dropped := (len(asked) - len(turns)) // 2:
            log.info("(The context is full, so the model forgets the oldest %s.)", counted(dropped, "exchange"))
        seed = self._sampling.seed
        sampling = replace(self._sampling, seed=None if seed is None else seed + self._replies)
        reply = _Reply(self._writer, show)
        try:
            new = self._writer.write(ids, sampling, reply.add)
            limit = "--max-tokens" if len(new) == sampling.max_tokens else "the end of the context"
            self.shortened = None if new[-1] in self._writer.ends else f"cut short by {limit}"
        except KeyboardInterrupt:
            self.shortened = "interrupted"
        self._exchanges, self._replies = [*turns, ("assistant", reply.text)], self._replies + 1

    def _fit(self, turns: list[Turn], what: str) -> tuple[list[Turn], list[int]]:
        ids = self._encoder.prompt(self._system + turns)
        if not self._context:
            return turns, ids
        room = min(self._sampling.max_tokens, self._context // REPLY_SHARE)
        while len(turns) > 1 and len(ids) + room > self._context:
            turns = turns[2:]
            ids = self._encoder.prompt(self._system + turns)
        if len(ids) >= self._context:
            raise InputError(
                f"{what} takes {len(ids):,} tokens with the template, and the context is {self._context:,}. Shorten it."
            )
        return turns, ids


class _Reply:
    """Holds back a character whose bytes have not all come, and blanks that may turn out to end the reply."""

    def __init__(self, writer: TextGenerator, show: Callable[[str], None]) -> None:
        self._writer, self._show = writer, show
        self._ids: list[int] = []
        self.text = ""

    def add(self, token: int) -> None:
        if token not in self._writer.ends:
            self._ids.append(token)
            text = self._writer.vocabulary.decode(self._ids).rstrip("\ufffd").strip()
            if piece := text[len(self.text) :]:
                self.text += piece
                self._show(piece)
