"""A language model's part in a session: rows of tokens, the recipe's three choices, and bits per byte."""

from typing import Any

from alambique.data.batches import Mixture, Stream
from alambique.data.shards import Shards
from alambique.data.windows import scoring_set
from alambique.evals.validation import validate
from alambique.recipes import choices, remarks
from alambique.recipes.opening import Opened
from alambique.recipes.plan import Plan
from alambique.runs.signals import Signals
from alambique.runs.state import Figures
from alambique.trainer.team import Team


class LanguageCourse:
    figures = ("valid_loss", "valid_bpb")

    def __init__(self, opened: Opened, plan: Plan, team: Team, signals: Signals) -> None:
        inputs, vocabulary, recipe = opened.inputs, opened.vocabulary, opened.inputs.recipe
        context = recipe.data.context
        streams = {
            corpus.name: Stream(
                Shards(corpus, opened.split.held_out, vocabulary, context, recipe.data.pack), recipe.train.seed
            )
            for corpus in inputs.training
        }
        self.source = Mixture(streams, inputs.stages(), recipe.train.batch)
        self._valid = {
            name: scoring_set(documents, vocabulary, context, recipe.data.valid_tokens)
            for name, documents in opened.split.valid.items()
        }
        self._team, self._signals, self._slice_tokens = team, signals, max(plan.micro_batch * context, 512)
        self.valid_tokens = sum(scored.tokens for scored in self._valid.values())
        self.facts: dict[str, dict[str, Any]] = remarks.describe_data(self.source, self._valid)
        self.model = choices.build_weights(inputs, vocabulary, team.device, plan.precision)
        self.save = choices.build_trained_part(inputs, vocabulary, self.model)
        self.objective, self.cache = choices.build_objective(
            inputs, vocabulary, self.model, team.device, plan.precision
        )

    def validate(self) -> Figures:
        return validate(self.model, self._valid, self._team, self._signals, self._slice_tokens)
