"""Which models can decide or learn to, and the [OPT] marker that their tokenizer gains. No torch."""

from dataclasses import fields
from typing import Any

from pydantic import TypeAdapter, ValidationError
from tokenizers import AddedToken, Tokenizer

from alambique.data.vocabulary import FILES, Vocabulary
from alambique.decide.portable import Head
from alambique.errors import InputError
from alambique.files import check_format
from alambique.models.resolve import ModelRef

FORMAT = 1
MARKER = "[OPT]"
# To the number of position rows that no token can use.
ENCODERS = {"modernbert": 0, "bert": 0, "distilbert": 0, "electra": 0, "albert": 0} | dict.fromkeys(
    ("roberta", "xlm-roberta", "camembert", "mpnet"), 2
)


def usable_context(base: ModelRef, context: int) -> int:
    """`context`, or as much of it as the encoder has positions for."""
    kind = base.config["model_type"]
    if kind not in ENCODERS or base.config.get("is_decoder") or base.is_adapter:
        raise InputError(
            f"{base.name} is a {kind} model, and a decision model starts from an encoder ({', '.join(ENCODERS)}). "
            "Give another --base."
        )
    return min(context, base.context - ENCODERS[kind]) if base.context else context


def stored_head(model: ModelRef) -> Head:
    if not model.decides:
        raise InputError(
            f"{model.name} is not a decision model. Train one with `alambique train dinah-mini --data FILE --out RUN`."
        )
    stored: Any = model.config["decision"]
    check_format(stored.get("format"), FORMAT, f"{model.name}: config.json")
    try:
        head = TypeAdapter(Head).validate_python({field.name: stored[field.name] for field in fields(Head)})
    except (KeyError, ValidationError) as error:
        raise InputError(f'{model.name}: "decision" in its config.json is damaged. Restore the file.') from error
    return head


def marked_vocabulary(base: ModelRef) -> Vocabulary:
    """The base's tokenizer with the marker, and without the truncation that sentence encoders ship with."""
    if not (base.folder / "tokenizer.json").is_file():
        return base.vocabulary  # which says what is missing
    files = {
        name: (base.folder / name).read_text("utf-8", "replace") for name in FILES if (base.folder / name).exists()
    }
    backend = Vocabulary(files, base.name, fallback_end=0).backend
    backend.add_special_tokens([AddedToken(MARKER, normalized=False, special=True)])
    if (frame := _frame(backend)) is None:
        raise InputError(f"{base.name}: its tokenizer puts no [CLS] and [SEP] around a text. Restore tokenizer.json.")
    return Vocabulary(files | {"tokenizer.json": backend.to_str()}, base.name, fallback_end=frame[1])


def special_ids(vocabulary: Vocabulary) -> tuple[int, int, int]:
    """[CLS], [SEP] and [OPT], however this tokenizer spells the first two."""
    frame, marker = _frame(vocabulary.backend), vocabulary.backend.token_to_id(MARKER)
    assert frame and marker is not None
    return *frame, marker


def _frame(tokenizer: Tokenizer) -> tuple[int, int] | None:
    for ids in (tokenizer.encode("").ids, [tokenizer.token_to_id(token) for token in ("[CLS]", "[SEP]")]):
        match ids:
            case [int(begin), int(end)]:
                return begin, end
    return None
