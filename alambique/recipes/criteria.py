"""What a run will be judged by, read and fingerprinted before it starts: its gates, and the raw text it watches."""

from dataclasses import dataclass

from alambique.config.locations import public_name
from alambique.config.schema import OWN_BASE, Gate, Recipe, Task
from alambique.errors import InputError
from alambique.evals.tasks import Paper, read_papers
from alambique.files import fingerprint
from alambique.models.resolve import ModelRef, resolve
from alambique.runs.gates import Verdict


@dataclass(frozen=True)
class Criterion:
    gate: Gate
    paper: Paper
    against: ModelRef | None

    def unevaluated(self) -> Verdict:
        gate = self.gate
        figure = "bits per byte" if gate.task == "text" else "reply language" if gate.task == "language" else "accuracy"
        relative = f" minus {self.against.name}'s" if self.against else ""
        bounds = {"at least": gate.at_least, "at most": gate.at_most}
        limits = " and ".join(f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None)
        return {
            "name": gate.name,
            "task": gate.task,
            "data": public_name(gate.data),
            "against": self.against and self.against.name,
            "at_least": gate.at_least,
            "at_most": gate.at_most,
            "limit": f"{figure}{relative} {limits}",
            "value": None,
            "passed": None,
        }


@dataclass(frozen=True)
class Criteria:
    gates: list[Criterion]
    watched: list[Paper]

    @property
    def fingerprint(self) -> str:
        """Of the limits, the items and the weights compared with, wherever their files lie."""
        return fingerprint(
            {
                each.gate.name: [
                    *(each.gate.task, each.gate.at_least, each.gate.at_most, each.paper.exam.fingerprint),
                    each.against and each.against.revision,
                ]
                for each in self.gates
            }
        )

    def check_templates(self, base: ModelRef | None, will_chat: bool) -> None:
        """Conversations can be scored as text only by models that have a chat template."""
        for paper, other in [*((p, base) for p in self.watched), *((c.paper, c.against) for c in self.gates)]:
            if paper.exam.needs_template and not (will_chat and (not other or other.vocabulary.chat_template)):
                lacking = other.name if other and will_chat else "this run's model"
                raise InputError(
                    f"{paper.data}: it holds conversations, and {lacking} has no chat template. Give raw text."
                )


def read_criteria(recipe: Recipe, base: ModelRef | None) -> Criteria:
    gates = []
    for gate in recipe.gates or ():
        try:
            if (gate.task == "decisions") != (recipe.train.objective != "lm"):
                raise InputError(f"the task {gate.task} does not suit the objective {recipe.train.objective}.")
            other = base if gate.against == OWN_BASE else resolve(gate.against).check_model() if gate.against else None
            if other and other.decides != (gate.task == "decisions"):
                raise InputError(f"{other.name} is {'a' if other.decides else 'not a'} decision model. Choose another.")
            gates.append(Criterion(gate, read_papers([gate], recipe.data.field)[0], other))
        except InputError as error:
            raise InputError(f"gate {gate.name}: {error}") from error
    watched = [Task(task="text", data=path) for path in recipe.data.watch or ()]
    return Criteria(gates, read_papers(watched, recipe.data.field))
