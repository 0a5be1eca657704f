"""Bits per byte: nats over all text tokens / (ln 2 · UTF-8 bytes). It compares models whatever their tokenizers."""

import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from alambique.config.locations import HUB_DATA
from alambique.data.documents import Document, without_recipe
from alambique.data.finding import find_files
from alambique.data.readers import Reading, read_file
from alambique.data.windows import ScoringSet, scoring_set
from alambique.errors import AlambiqueError, InputError, RowError
from alambique.evals.bootstrap import paired_difference
from alambique.files import fingerprint
from alambique.models.resolve import ModelRef

MAX_WINDOW = 2048  # attention over a model's whole advertised context would take hours on a CPU
MAX_CHARS = 200_000_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Text:
    name: str
    documents: list[Document]


def read_texts(specs: Sequence[str], limit: int | None, model: ModelRef) -> list[Text]:
    field = model.run.recipe().data.field if model.run else None
    paths, texts = [Path(os.path.abspath(spec)) for spec in specs], []
    for spec, path in zip(specs, paths, strict=True):
        ambiguous = any(other != path and other.name == path.name for other in paths)
        name = spec if spec.startswith(HUB_DATA) else f"{path.parent.name}/{path.name}" if ambiguous else path.name
        try:
            texts.append(Text(name, _read(spec, limit, field)))
        except RowError:  # the field that the run trained on need not be this file's
            texts.append(Text(name, _read(spec, limit, None)))
    return texts


def _read(spec: str, limit: int | None, field: str | None) -> list[Document]:
    """Every document counts here: none is dropped as short or as a duplicate."""
    files, documents, size = find_files(spec), [], 0
    with without_recipe():
        for document in islice(chain.from_iterable(read_file(f, Reading(field), Counter()) for f in files), limit):
            if (size := size + document.size) > MAX_CHARS:
                raise InputError(f"{spec}: over 200 million characters, the limit for scoring. Use --limit N.")
            documents.append(document)
    if not documents:
        raise InputError(f"{spec}: no text to score.")
    return documents


def score_texts(model: ModelRef, texts: Sequence[Text], against: ModelRef | None) -> list[dict[str, Any]]:
    results = []
    ours = _score(model, texts)
    theirs = _score(against, texts) if against else []
    for index, (text, (scored, bits)) in enumerate(zip(texts, ours, strict=True)):
        size, tokens = sum(scored.bytes), sum(scored.targets)
        result = {"task": "text", "data": text.name, "n": len(bits), "bpb": float(bits.sum()) / size}
        result |= {"loss": float(bits.sum()) * math.log(2) / tokens, "tokens": tokens, "bytes": size}
        result["fingerprint"] = fingerprint([document.digest() for document in text.documents])
        if against:
            other_set, other = theirs[index]
            if other_set.bytes != scored.bytes:
                raise InputError(f"{text.name}: one tokenizer gives no token for a document, so they cannot be paired.")
            compared = paired_difference(bits - other, np.array(scored.bytes), lower_is_better=True)
            result["against"] = {"model": against.name, "bpb": float(other.sum()) / size} | compared
        results.append(result)
    return results


def _score(model: ModelRef, texts: Sequence[Text]) -> list[tuple[ScoringSet, np.ndarray]]:
    window = min(model.context or MAX_WINDOW, MAX_WINDOW)
    sets = [scoring_set(text.documents, model.vocabulary, window) for text in texts]
    for text, scored in zip(texts, sets, strict=True):
        if not scored.rows:
            raise InputError(f"{text.name}: nothing to score (no text, and no answer in its conversations).")
        if scored.unknown:
            log.warning(
                "%s: %d tokens are <unk> to %s, which flatters its score.", text.name, scored.unknown, model.name
            )

    from alambique.evals.scoring import document_nats
    from alambique.models.building import frozen_model, quieten
    from alambique.models.devices import choose_device, keep_freed_memory

    quieten()
    keep_freed_memory()
    device = choose_device()
    loaded = frozen_model(model, device)
    batch_tokens = 2048 if device.type == "cpu" else 8192
    bits = [document_nats(loaded, scored, device, batch_tokens) / math.log(2) for scored in sets]
    if not all(np.isfinite(part).all() for part in bits):
        raise AlambiqueError(f"{model.name} gives losses that are not finite. Its weights are damaged.")
    return list(zip(sets, bits, strict=True))
