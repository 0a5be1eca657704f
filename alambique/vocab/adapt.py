"""`alambique vocab`: choose macro tokens, then merges, then prune, and write the model that results."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np

from alambique.data.files.finding import find_files
from alambique.data.files.header import Named
from alambique.data.rows.corpus import Corpus
from alambique.data.rows.documents import without_recipe
from alambique.data.rows.readers import Reading
from alambique.errors import InputError
from alambique.files import atomic_folder, check_new_folder
from alambique.formatting import counted
from alambique.models.derived import Inheritance
from alambique.models.resolve import ModelRef
from alambique.vocab import folder, savings
from alambique.vocab.criterion import Criterion
from alambique.vocab.macros import choose_macros
from alambique.vocab.merges import choose_merges
from alambique.vocab.pruning import prune, usage
from alambique.vocab.rows import Recipe, Weights
from alambique.vocab.sample import Field, Sample, draw, fields_of
from alambique.vocab.table import BYTES, Table
from alambique.vocab.timing import measure_decode_cost

BUDGET = 1024
ROWS_PER_USE = 500  # by default a new token is seen in one row of so many,
MIN_ROWS = (5, 30)  # within these bounds

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class VocabOptions:
    decode_cost: float | None = 7.4  # None: measure it
    macros: int | None = None
    merges: int | None = None
    vocab_size: int | None = None
    min_rows: int | None = None
    by: Literal["cost", "frequency"] = "cost"
    device: str = "auto"  # The decode cost is measured there.


def adapt(
    model: ModelRef, data: Sequence[str], out: Path, options: VocabOptions, columns: Named | None = None
) -> dict[str, Any]:
    """Write `model` to `out` with a vocabulary fitted to `data`, and return what changed."""
    check_new_folder(out)
    if model.check_language_model().is_adapter:
        raise InputError(
            f"{model.name} is an adapter. Give its base, or merge it first: release --format transformers."
        )
    original, inheritance = model.vocabulary, Inheritance(model)
    base = Table.read(original, model.name)
    if len(set(model.config.get(folder.KEY, {}).get("new_ids", ()))) > 1:
        log.warning("%s was adapted before, and LoRA will train only the rows that are added now.", model.name)
    named = {original.backend.id_to_token(token) for token in (*folder.named_ids(model), original.end, *original.begin)}
    roles = {original.special_text(role) for role in original.config if role.endswith("_token") and "add_" not in role}
    protected = {*BYTES, *base.added, *(base.ids.keys() & (named | roles | {base.layout["model"]["unk_token"]}))}
    macro_budget, merge_budget = _budgets(options, len(protected))
    corpus = Corpus("corpus", [file for spec in data for file in find_files(spec)], Reading(columns=columns))
    with without_recipe():
        drawn, held_out, rows = draw(corpus)
        corpus.report_columns("--data")
    fields = fields_of(drawn, base.vocabulary(original))
    weights = Weights.read(model.fetch(), model.name, original.size)

    before = savings.count_tokens(held_out, original)
    prompt_tokens = round(before["prompt"] or before["completion"])
    decode_cost = options.decode_cost or measure_decode_cost(model, prompt_tokens, options.device)
    sample = Sample(fields, decode_cost)
    min_rows = options.min_rows or int(np.clip(sample.rows // ROWS_PER_USE, *MIN_ROWS))
    criterion = Criterion(options.by, min_rows)
    log.info("Choosing tokens on %s of %s rows.", f"{len(drawn):,}", f"{rows:,}")
    cue = _cue([f for f in fields if original.chat_template and drawn[f.row].kind in ("chat", "instruction")])
    grown = base.with_macros(choose_macros(base, sample, criterion, macro_budget, cue))
    grown = grown.with_merges(choose_merges(grown, sample, criterion, merge_budget))

    vocabulary, unseen = grown.vocabulary(original), {document.digest(): None for document in held_out}
    used = sum(usage(block.documents, vocabulary, decode_cost) for block in corpus.blocks(unseen))
    used = np.maximum(used, np.bincount(sample.encode(grown)[0], minlength=grown.size))  # a chat template's own text
    # The figures come from a table that never saw the held-out rows; the one that is written keeps their tokens too.
    after = savings.count_tokens(held_out, prune(grown, used, protected, options.vocab_size).vocabulary(original))
    table = prune(grown, used + usage(held_out, vocabulary, decode_cost), protected, options.vocab_size)

    old_ids = original.backend.get_vocab()
    moved = {old_ids[token]: index for token, index in table.ids.items() if token in old_ids}
    first_new = sum(token in base.ids for token in table.tokens)
    with atomic_folder(out) as scratch:
        weights.write(scratch, _recipes(table, base, old_ids, sample), original.size)
        folder.write_settings(model, scratch, table.vocabulary(original), moved, first_new)
        inheritance.write(
            scratch,
            "A model with an adapted vocabulary",
            "Its vocabulary was changed with Alambique: tokens, and their rows of weights, were added and removed.",
            "New rows are untrained: tune the model before use.",
        )
    _warn(table, first_new, min_rows, macro_budget + merge_budget)
    return {
        "out": str(out),
        "rows": rows,
        "held_out_rows": len(held_out),
        "by": options.by,
        "decode_cost": decode_cost,
        "min_rows": min_rows,
        "original_vocab_size": original.size,
        "vocab_size": table.size,
        "macros": len(table.macros),
        "merges": len(table.tokens) - first_new,
        "added_bytes": first_new - len(moved),
        "pruned": len(old_ids) - len(moved),
        **savings.predict(before, after, decode_cost, weights.step_share(table.size)),
        "new_tokens": savings.new_tokens(table, base, first_new, sample),
    }


def _budgets(options: VocabOptions, protected: int) -> tuple[int, int]:
    room = options.vocab_size - protected if options.vocab_size else 4 * BUDGET
    macros, merges = (min(BUDGET, room // 4) if asked is None else asked for asked in (options.macros, options.merges))
    if options.vocab_size and room <= max(macros, 0):
        also = f", and --macros asks for {macros:,} more" if macros > 0 else ""
        raise InputError(
            f"--vocab-size {options.vocab_size}: the bytes and special tokens take {protected:,} rows{also}. "
            f"Give at least {protected + max(macros, 0) + 1}."
        )
    return macros, merges


def _cue(fields: Sequence[Field]) -> str:
    """Return what every chat prompt ends with."""
    ends = [a.text[::-1] for a, b in pairwise(fields) if b.generated and not a.generated]
    return os.path.commonprefix(ends)[::-1]  # noqa: RUF071 (not paths)


def _recipes(table: Table, base: Table, old_ids: dict[str, int], sample: Sample) -> list[Recipe]:
    """Start each new row as a mean of its old pieces, in which the rarer weigh more.

    In a plain mean, the signs that all macros of an envelope share would drown the word that tells them apart.
    """
    pieces = {token: [token] for token in base.tokens}
    for left, right in table.merges:
        pieces.setdefault(left + right, pieces[left] + pieces[right])
    pieces |= {macro: base.backend.encode(macro, add_special_tokens=False).tokens for macro in table.macros}
    counts = np.bincount(sample.encode(base)[0], minlength=base.size)
    recipes = []
    for token in table.ids:
        known = [piece for piece in pieces[token] if piece in old_ids]
        shares = [float(1 + counts[base.ids[piece]]) ** -0.5 for piece in known]
        recipes.append([(old_ids[piece], share / sum(shares)) for piece, share in zip(known, shares, strict=True)])
    return recipes


def _warn(table: Table, first_new: int, min_rows: int, budget: int) -> None:
    if table.size > first_new:
        log.warning(
            "A new token spells out text from your data, so a macro token can carry private text to whoever gets the "
            "model. Each was seen in at least %s; read added_tokens in tokenizer.json before you share it.",
            counted(min_rows, "different row"),
        )
    elif budget:
        log.warning("Nothing worth a token repeats in %d rows. Add data, or lower --min-rows.", min_rows)
