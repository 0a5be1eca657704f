"""Begin a run in a folder, or find that the folder holds this same run and resume it. This needs no torch."""

import logging
import os
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from alambique import __version__
from alambique.config.loading import build_recipe, read_table, to_table
from alambique.config.locations import public_name
from alambique.config.overrides import Overrides
from alambique.config.schema import Recipe
from alambique.data.rows.corpus import READING
from alambique.data.rows.split import Split
from alambique.data.rows.upgrading import finder_for, upgraded_split
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.digests import write_listing, write_record
from alambique.errors import InputError
from alambique.files import atomic_folder
from alambique.formatting import first_few
from alambique.models.derived import Inheritance, finish_trained
from alambique.pipeline.absent import without_absent_gates
from alambique.pipeline.context import fit_context
from alambique.pipeline.continuing import (
    continued_table,
    save_validation_keys,
    warn_of_dropped_data,
    warn_of_held_out_rows,
)
from alambique.pipeline.inputs import Inputs
from alambique.pipeline.task import Task, open_task
from alambique.recipes.builtin import FOLDER, recipe_file
from alambique.runs import identity
from alambique.runs.folder import FORMAT, RunFolder, Summary, recipe_digest

LIBRARIES = ("torch", "transformers", "tokenizers", "accelerate", "peft")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """Holds what a `train` command asks for. `recipe` is a built-in name, a .toml file, or a run to go on from."""

    recipe: str
    overrides: Overrides

    @property
    def builtin(self) -> str | None:
        """Return the built-in recipe's name. It wins over a folder of that name, which is often its own --out."""
        return self.recipe if self.recipe in {file.stem for file in FOLDER.glob("*.toml")} else None

    @property
    def earlier_run(self) -> RunFolder | None:
        path = Path(os.path.abspath(os.path.expanduser(self.recipe)))
        if self.builtin or not (self.recipe and os.path.isdir(path)):
            return None
        for place in (path, *([path.parent] if path.name == "model" else [])):
            if RunFolder(place).exists():
                return RunFolder(place)
        raise InputError(
            f"{self.recipe} is a folder, but not a run. To tune a model, name a recipe and give --base {self.recipe}."
        )

    def table(self) -> dict[str, Any]:
        """Return the recipe's keys before the overrides. A built-in recipe's paths start at the current folder."""
        if earlier := self.earlier_run:
            return continued_table(earlier, self.overrides)
        return read_table(recipe_file(self.recipe), Path() if self.builtin else None)

    @property
    def sets_context(self) -> bool:
        """Say whether the user chose data.context, by --set or in a recipe file of their own."""
        own_file = not (self.builtin or self.earlier_run)
        return self._sets("data", "context") if own_file else "data.context" in self.overrides

    def _sets(self, section: str, key: str) -> bool:
        return f"{section}.{key}" in self.overrides or key in self.table().get(section, {})

    def new_recipe(self) -> Recipe:
        table = self.table()
        recipe = build_recipe(table, self.overrides, self.recipe)
        if recipe.train.objective == "lm" and not self._sets("train", "int16"):
            recipe.train.int16 = "auto"
        return without_absent_gates(recipe, table) if self.builtin and "data.sources" in self.overrides else recipe

    def recipe_for(self, run: RunFolder) -> Recipe:
        """Return the recipe to train in `run`, and refuse one that differs from what that run has started with."""
        if not run.started():
            if self.builtin and (Path(self.builtin) / "model").is_dir():
                log.warning("%s is the built-in recipe. To go on from the run, write ./%s.", self.builtin, self.builtin)
            return self.new_recipe()
        summary, earlier = run.summary(), self.earlier_run
        # The stored recipe stands in for one that we supply, since a later release may have retuned that.
        if (earlier and earlier.path.samefile(run.path)) or (self.builtin and self.builtin == summary["builtin"]):
            recipe = build_recipe(to_table(run.recipe()), self.overrides, self.recipe)
        elif earlier and summary.get("continues"):
            table = to_table(run.recipe()) | {"model": self.table()["model"]}
            recipe = build_recipe(table, self.overrides, self.recipe)
        else:
            recipe = self.new_recipe()
            if not self.sets_context:  # The run may have fitted it to the rows.
                recipe.data.context = run.recipe().data.context
            if not self._sets("train", "int16"):
                recipe.train.int16 = run.recipe().train.int16
        _refuse(run, identity.changed_settings(summary["settings"], identity.settings(recipe)))
        return recipe


@dataclass(frozen=True)
class Opened:
    run: RunFolder
    task: Task
    split: Split
    vocabulary: Vocabulary
    summary: Summary
    resumed: bool
    inheritance: Inheritance | None

    @property
    def inputs(self) -> Inputs:
        return self.task.inputs

    def finish_model(self, folder: Path) -> None:
        """Add the licence, gates, history and digests to the folder that the trained model was just saved in."""
        finish_trained(folder, self.inputs.recipe, self.summary, self.inheritance)


def check_same_inputs(run: RunFolder, recipe: Recipe) -> Task:
    summary = run.summary()
    task = open_task(recipe, summary["pins"], finder_for(run))
    inputs = task.inputs
    before, now = summary["fingerprints"], inputs.fingerprints(task.given_vocabulary)
    changes = [
        f"its {key} is not the one that it started with"
        for key in ("base", "teacher", "tokenizer")
        if now[key] and now[key] != before[key]
    ]
    if now.get("gates") != before.get("gates"):
        changes.append("a gate's limit, data or model to compare with is not the one that it started with")
    if now["data"] != before["data"]:
        named = identity.changed_files(run.data_files(), inputs.files, summary.get("bad_file"))
        changes += [f"data: {change}" for change in named]
    _refuse(run, changes)
    return task


def reopen(run: RunFolder, task: Task) -> Opened:
    inputs = task.inputs
    if not run.checkpoint_file.exists():
        raise InputError(
            f"{run.checkpoint_file} is missing, so the run cannot go on. Restore it, or choose another --out."
        )
    run.check_inputs()
    run.check_log()
    task.restore_inputs(run)
    split, vocabulary = Split.load(run.inputs / "valid.json"), Vocabulary.load(run.inputs / "tokenizer")
    summary = {key: value for key, value in run.summary().items() if key not in ("bad_file", "error")}
    split = upgraded_split(run, split, inputs.training + inputs.validation)
    summary |= {"status": "running", "fingerprints": inputs.fingerprints(vocabulary)}
    summary |= {"pins": summary["pins"] | inputs.pins, "recipe_digest": recipe_digest(inputs.recipe)}
    return Opened(run, task, split, vocabulary, summary, True, _inheritance(inputs))


def begin(run: RunFolder, request: Request, task: Task) -> Opened:
    inputs, split = task.inputs, task.split()
    vocabulary, data = task.vocabulary(split), inputs.recipe.data
    if not request.sets_context:
        fit_context(inputs, vocabulary)
    task.preview(vocabulary)
    corpus = data.name or first_few([public_name(path) for source in data.sources for path in source.path])
    summary = {
        "format": FORMAT,
        "reading": READING,
        "status": "running",
        "steps": 0,
        "tokens": 0,
        "seconds": 0.0,
        "objective": inputs.recipe.train.objective,
        "builtin": request.builtin,
        "corpus": corpus,
        "base": inputs.base.name if inputs.base else None,
        "teacher": inputs.teacher.name if inputs.teacher else None,
        "fingerprints": inputs.fingerprints(vocabulary),
        "pins": inputs.pins,
        "settings": identity.settings(inputs.recipe),
        "recipe_digest": recipe_digest(inputs.recipe),
        "versions": {"alambique": __version__} | {name: version(name) for name in LIBRARIES},
    }
    summary |= task.facts()
    if earlier := request.earlier_run:
        summary["continues"] = earlier.path.name
        warn_of_dropped_data(earlier, inputs.recipe)
        warn_of_held_out_rows(earlier, task.validation_rows(split), inputs.recipe)
    if inputs.criteria.gates:
        summary["gates"] = [criterion.unevaluated() for criterion in inputs.criteria.gates]
    return Opened(run, task, split, vocabulary, summary, False, _inheritance(inputs))


def _inheritance(inputs: Inputs) -> Inheritance | None:
    try:
        return Inheritance(inputs.base) if inputs.base else None
    except InputError as error:  # Only a release needs the history, so training can go on.
        log.warning("The model will not carry its base's licence and gates, so `release` will look for them: %s", error)
        return None


def store(opened: Opened) -> None:
    """Write what a run needs in order to resume. The summary goes first, since it marks the folder as a run's."""
    run = opened.run
    run.write_summary(opened.summary)
    run.write_recipe(opened.inputs.recipe)
    if not opened.resumed:
        run.checkpoint_file.unlink(missing_ok=True)  # It is from an attempt that never took a step.
        shutil.rmtree(run.inputs, ignore_errors=True)
        with atomic_folder(run.inputs) as scratch:
            opened.split.save(scratch / "valid.json")
            opened.vocabulary.save(scratch / "tokenizer")
            opened.task.save_inputs(scratch)
            save_validation_keys(opened.task.validation_rows(opened.split), scratch)
            write_listing(scratch)
    write_record(run.inputs / "files.json", {"format": FORMAT, "files": opened.inputs.files})


def _refuse(run: RunFolder, changes: list[str]) -> None:
    if changes:
        raise InputError(
            f"{run.path} holds a different run: {first_few(changes, 3)}. "
            "Undo the change to resume it, or choose another --out."
        )
