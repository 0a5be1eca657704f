"""Build a language model's parts: rows of tokens, the recipe's three choices, and validation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from alambique.data.rows.corpus import Corpus
from alambique.data.tokens.batches import Mixture, Row, Stream
from alambique.data.tokens.shards import Shards
from alambique.data.tokens.windows import scoring_set
from alambique.evals.validation import rehearse, validate
from alambique.models.bigrams import COUNTED_TOKENS, start_from_bigrams
from alambique.models.copying import start_from_copying
from alambique.pipeline.choices import build_objective, build_trained_part, build_weights
from alambique.pipeline.context import longer_advice
from alambique.pipeline.quantizing import build_rounding
from alambique.pipeline.setup import Setup
from alambique.pipeline.warnings import describe_data
from alambique.runs.state import Figures
from alambique.task.swapped_rows import SwappingStream


class LanguageParts:
    def __init__(self, setup: Setup, adds_chat: bool) -> None:
        inputs, vocabulary, recipe = setup.inputs, setup.vocabulary, setup.inputs.recipe
        context, group = recipe.data.context, setup.group
        streams = {corpus.name: _stream(setup, corpus) for corpus in inputs.training}
        self.source = Mixture(streams, setup.stages, recipe.train.batch)
        self._valid = {
            name: scoring_set(documents, vocabulary, context, recipe.data.valid_tokens)
            for name, documents in setup.split.valid.items()
        }
        self._group, self._signals, self._batch_tokens = group, setup.signals, max(setup.micro_batch * context, 512)
        self.valid_tokens = sum(scored.tokens for scored in self._valid.values())
        self._facts = describe_data(self.source, self._valid, longer_advice(inputs))
        self.model = build_weights(setup, adds_chat)
        if recipe.model.init == "bigrams" and not setup.run.checkpoint_file.exists():
            rows = _first_shards(streams, setup.stages[0][1])
            start_from_bigrams(self.model, rows, setup.precision, recipe.train.seed)
        if recipe.model.init == "copying":
            start_from_copying(self.model)
        self._save = build_trained_part(inputs, vocabulary, self.model)
        self.objective, self.cache = build_objective(setup, self.model)
        self._rounding = build_rounding(setup, self.model, self.source)
        self._rounding.follow(self.objective)

    @property
    def facts(self) -> dict[str, dict[str, Any]]:
        return {
            name: self._facts[name] | {"all_shards": dict(+stream.shards.counts())}
            for name, stream in self.source.streams.items()
        }

    def save(self, folder: Path) -> None:
        self._rounding.finish()
        self._save(folder)

    def validate(self) -> Figures:
        self._rounding.refresh()
        return validate(self.model, self._valid, self._group, self._signals, self._batch_tokens)

    def rehearse(self, every: int) -> float:
        return rehearse(self.model, self._valid, self._group, self._batch_tokens, every)


def _first_shards(streams: Mapping[str, Stream], weights: Mapping[str, float]) -> list[Row]:
    """Return rows from the first shard of each source, up to that source's share of COUNTED_TOKENS."""
    rows: list[Row] = []
    for name, weight in sorted(weights.items()):
        room = COUNTED_TOKENS * weight / sum(weights.values())
        shard = streams[name].shards.get(0) if weight else None
        for row in (row for index in range(len(shard or ())) if shard for row in shard.examples(index)):
            if room <= 0:
                break
            rows.append(row)
            room -= len(row[0])
    return rows


def _stream(setup: Setup, corpus: Corpus) -> Stream:
    data, seed, held_out = setup.inputs.recipe.data, setup.inputs.recipe.train.seed, setup.split.held_out
    shards = Shards(corpus, held_out, setup.vocabulary, data.context, data.pack)
    if data.swap:
        return SwappingStream(shards, seed, held_out, setup.vocabulary, data.context, data.swap)
    return Stream(shards, seed)
