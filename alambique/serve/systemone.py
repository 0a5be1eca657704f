"""Translate between the `/v1/systemone` format and a decision model's options and probabilities.

The Decision Index kit counts a refusal as "unsupported", not as an error, if it holds one of a few phrases. The
messages on limits keep those phrases.
"""

import codecs
import unicodedata
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from alambique.decide.portable import Decider, Head, Layout, Pass, TooLong, option_text, state_text
from alambique.serve.web import BadRequest

MAX_QUESTIONS, MAX_OPTIONS, MAX_LEVELS = 256, 255, 10
MAX_OPTION_CHARS = 10_000
MAX_TOKENS = 1 << 18  # This bounds the work of one request, over all of its questions.
YES_AND_NO = (("yes", "no"), ("true", "false"), ("sim", "não"))


class Choice(BaseModel):
    type: Literal["choice"]
    instructions: Any = None
    criteria: dict[str, Any]


class Noul(BaseModel):
    type: Literal["noul"]
    instructions: Any = None
    criteria: dict[Literal["true", "false"], Any] | None = None


class Score(BaseModel):
    type: Literal["score"]
    instructions: Any = None
    criteria: list[Any]


class Body(BaseModel):
    state: Any
    questions: Annotated[
        dict[str, Annotated[Choice | Noul | Score, Field(discriminator="type")]],
        Field(min_length=1, max_length=MAX_QUESTIONS),
    ]


@dataclass(frozen=True)
class Question:
    asked: Choice | Noul | Score
    passes: list[Pass]
    tokens: int

    def answer(self, cosines: np.ndarray, decider: Decider) -> dict[str, Any]:
        _, chances, confidence = decider.conclude(list(map(str, range(len(cosines)))), cosines)
        asked, probabilities = self.asked, np.array(list(chances.values()))
        if isinstance(asked, Noul):
            return {"type": "noul", "noul": float(probabilities[0])}
        if isinstance(asked, Choice):
            keys = list(asked.criteria)
            found: dict[str, Any] = {"choice": keys[int(cosines.argmax())]}
        else:
            keys = [str(level) for level in range(len(asked.criteria))]
            found = {"score": float(probabilities @ np.arange(len(keys)))}
            found["legend"] = dict(zip(keys, asked.criteria, strict=True))
        shares = dict(zip(keys, probabilities.tolist(), strict=True))
        return {"type": asked.type, **found, "confidence": confidence, "probabilities": shares}


def read_questions(content: bytes, layout: Layout) -> dict[str, Question]:
    """Return each question of a request's body, laid out as tokens, or raise BadRequest."""
    try:
        body = Body.model_validate_json(content.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "the body"
        raise BadRequest(
            f"{place:.200}: {first['msg']:.300}", 400 if first["type"] == "json_invalid" else 422
        ) from None
    state, questions, total = _text(body.state), {}, 0
    for name, asked in body.questions.items():
        instructions = _text(asked.instructions) or layout.head.question
        try:
            if not (state or instructions):
                raise ValueError("there is no text to decide about. Give a state or instructions")
            passes = layout.lay_out(state, instructions, _options(asked, layout.head))
        except TooLong as error:
            raise BadRequest(f"questions.{name:.200}: over the maximum context length: {error}.") from None
        except ValueError as error:
            raise BadRequest(f"questions.{name:.200}: {error}.") from None
        questions[name] = Question(asked, passes, sum(len(each.ids) for each in passes))
        if (total := total + questions[name].tokens) > MAX_TOKENS:
            raise BadRequest(
                f"too many tokens: the questions take over {MAX_TOKENS:,} in all. Send fewer at once.", 413
            )
    return questions


def _options(asked: Choice | Noul | Score, head: Head) -> list[str]:
    """Return the text that the model reads for each option."""
    if isinstance(asked, Noul):
        given = asked.criteria or {}
        yes, no = _yes_and_no(head)
        options = [_described(yes, given.get("true")), _described(no, given.get("false"))]
    elif isinstance(asked, Choice):
        if len(asked.criteria) < 2:
            raise ValueError("a choice needs at least two options")
        if len(asked.criteria) > MAX_OPTIONS:
            raise ValueError(f"the limit is {MAX_OPTIONS} options per choice, and this has {len(asked.criteria):,}")
        options = [_described(key, description) for key, description in asked.criteria.items()]
    else:
        if not 2 <= len(asked.criteria) <= MAX_LEVELS:
            raise ValueError(f"a score takes 2 to {MAX_LEVELS} levels, and this has {len(asked.criteria):,}")
        options = [_text(level) for level in asked.criteria]
    if not all(options):
        raise ValueError("an option is empty")
    if max(map(len, options)) > MAX_OPTION_CHARS:
        raise ValueError(f"too many tokens: an option is over the limit of {MAX_OPTION_CHARS:,} characters")
    return options


def _yes_and_no(head: Head) -> tuple[str, str]:
    """Return the model's own spelling of the two answers, if it was trained on them."""
    trained = {option.casefold(): option for option in head.options}
    return next(((trained[yes], trained[no]) for yes, no in YES_AND_NO if {yes, no} <= trained.keys()), YES_AND_NO[0])


def _described(key: str, description: Any) -> str:
    key, text = unicodedata.normalize("NFC", key.strip()), _text(description)
    return f"{option_text(key)}: {text}" if text and text != key else key


def _text(value: Any) -> str:
    return "" if value is None else unicodedata.normalize("NFC", state_text(value))
