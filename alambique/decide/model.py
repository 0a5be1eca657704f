"""Check, load and run decision models, and add the [OPT] marker to their tokenizer. Only loading imports torch."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError
from tokenizers import AddedToken, Tokenizer

from alambique.data.tokens.tokenizer import FILES, Vocabulary
from alambique.decide import portable
from alambique.decide.fields import Row
from alambique.decide.label_student import LabelDecider, LabelLayout
from alambique.decide.portable import ONNX_FILE, Decider, Head, Layout, Pass, TooLong
from alambique.errors import InputError
from alambique.files import check_format
from alambique.models.resolve import ModelRef
from alambique.models.students import load_student, stored_plan

FORMAT = 1
MARKER = "[OPT]"
# Each supported encoder maps to the number of its position embeddings that no token can use.
ENCODERS = {"modernbert": 0, "bert": 0, "distilbert": 0, "electra": 0, "albert": 0} | dict.fromkeys(
    ("roberta", "xlm-roberta", "camembert", "mpnet"), 2
)
CHUNK_TOKENS = 1 << 18  # Decisions are scored in chunks of this many tokens, to bound the memory for their vectors.


def usable_context(base: ModelRef, context: int) -> int:
    """Return `context`, or the encoder's own limit if that is smaller. A base that is no encoder is refused."""
    kind = base.config["model_type"]
    if kind not in ENCODERS or base.config.get("is_decoder") or base.is_adapter:
        raise InputError(
            f"{base.name} is a {kind} model, and a decision model starts from an encoder ({', '.join(ENCODERS)}). "
            "Give another --base."
        )
    return min(context, base.context - ENCODERS[kind]) if base.context else context


def stored_head(model: ModelRef) -> Head:
    """Return the decision head in the model's config.json, and refuse a model of another kind."""
    if model.reads_fields and (labels := stored_plan(model).labels):
        return LabelLayout(labels).head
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
    """Return the base's tokenizer with the marker, and without the truncation that sentence encoders ship with."""
    if not (base.folder / "tokenizer.json").is_file():
        return base.vocabulary  # This raises an error that names what is missing.
    files = {
        name: (base.folder / name).read_text("utf-8", "replace") for name in FILES if (base.folder / name).exists()
    }
    backend = Vocabulary(files, base.name, fallback_end=0).backend
    backend.add_special_tokens([AddedToken(MARKER, normalized=False, special=True)])
    if (frame := _frame(backend)) is None:
        raise InputError(f"{base.name}: its tokenizer puts no [CLS] and [SEP] around a text. Restore tokenizer.json.")
    return Vocabulary(files | {"tokenizer.json": backend.to_str()}, base.name, fallback_end=frame[1])


def special_ids(vocabulary: Vocabulary) -> tuple[int, int, int]:
    """Return the ids of [CLS], [SEP] and [OPT], however this tokenizer spells the first two."""
    frame, marker = _frame(vocabulary.backend), vocabulary.backend.token_to_id(MARKER)
    assert frame and marker is not None
    return *frame, marker


def _frame(tokenizer: Tokenizer) -> tuple[int, int] | None:
    for ids in (tokenizer.encode("").ids, [tokenizer.token_to_id(token) for token in ("[CLS]", "[SEP]")]):
        match ids:
            case [int(begin), int(end)]:
                return begin, end
    return None


def stored_layout(model: ModelRef) -> Layout:
    head = stored_head(model)  # This comes first, since it refuses a model of another kind.
    return LabelLayout(head.options) if model.reads_fields else Layout(model.vocabulary.backend, head)


def load_decider(model: ModelRef, device: str = "auto") -> Decider:
    """Load a decision model, in onnxruntime if the folder holds only ONNX and otherwise in torch."""
    layout = stored_layout(model)
    if model.reads_fields:
        return LabelDecider(load_student(model))
    if model.only_onnx:
        try:
            return portable.load(model.folder)
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise InputError(
                f"{model.name}: {ONNX_FILE} cannot be loaded. Check it with `alambique verify`."
            ) from error

    from alambique.decide.encoder import encode, load_encoder
    from alambique.kernels.devices import choose_device
    from alambique.models.pretrained import isolated

    with isolated():
        return Decider(layout, partial(encode, load_encoder(model, choose_device(device))))


def lay_out(layout: Layout, row: Row) -> list[Pass]:
    return layout.lay_out(row.state, row.question or layout.head.question, row.options)


def score_rows(decider: Decider, rows: Sequence[Row]) -> Iterator[np.ndarray | TooLong]:
    """Yield each row's cosines, one for each option, or the TooLong error that refused the row."""
    waiting: list[list[Pass] | TooLong] = []
    tokens = 0
    for number, row in enumerate(rows, 1):
        try:
            passes = lay_out(decider.layout, row)
            waiting.append(passes)
            tokens += sum(len(each.ids) for each in passes)
        except TooLong as error:
            waiting.append(error)
        if tokens >= CHUNK_TOKENS or number == len(rows):
            cosines = iter(decider.cosines([each for each in waiting if isinstance(each, list)]))
            yield from (next(cosines) if isinstance(each, list) else each for each in waiting)
            waiting, tokens = [], 0
