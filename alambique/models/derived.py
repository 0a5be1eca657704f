"""Pass a model's licence, ancestry and failed gates on to a folder of weights that derive from it."""

import re
from dataclasses import replace
from pathlib import Path

import yaml

from alambique.config.schema import Recipe
from alambique.digests import write_listing
from alambique.models.lineage import TRAINED, as_ancestor, card_metadata, history_of, licensed_folder
from alambique.models.resolve import ModelRef
from alambique.runs.folder import Summary
from alambique.runs.gates import GATES_FILE, Verdict, failures_of, write_gates
from alambique.runs.history import HISTORY_FILE, History

TERMS = re.compile(r"(NOTICE|COPYING|(MODEL[-_])?LICEN[CS]E([-_]\w+)?)(\.md|\.txt|\.rst)?", re.IGNORECASE)
STALE = ("model-index", "widget", "base_model_relation", "version")  # These describe the parent, not its child.


class Inheritance:
    """Holds what a derived model takes from its parent. Make it first, so that a missing ancestor is found early."""

    def __init__(self, parent: ModelRef) -> None:
        self._parent, self._earlier = as_ancestor(parent), history_of(parent)
        licensed = licensed_folder(parent)
        self._declared = card_metadata(licensed) if licensed else {}
        files = sorted(licensed.iterdir()) if licensed else []
        self._terms = {file.name: file.read_bytes() for file in files if TERMS.fullmatch(file.name) and file.is_file()}

    def write(self, out: Path, title: str, change: str, advice: str) -> None:
        """Write the licence files, a NOTICE that states the `change`, a card, the history and the digests.

        Call it when every other file is in `out`.
        """
        earlier = self._terms["NOTICE"].rstrip() + b"\n\n" if "NOTICE" in self._terms else b""
        notice = earlier + f"This model derives from {self._origin}.\n{change}\n".encode()
        _write_files(out, self._terms | {"NOTICE": notice, "README.md": self._card(title, f"{change} {advice}")})
        _finish(out, self._history(change))

    def write_trained(self, out: Path, recipe: Recipe, gates: list[Verdict] | None, forms: list[str]) -> None:
        """Do as `write` for a run's model. Its NOTICE stays as it was, since its release's card states the change."""
        if self._earlier.licensed:
            _write_files(out, self._terms | {"README.md": self._card("A tuned model", TRAINED)})
        history = replace(self._history(TRAINED), forms=forms)
        _finish(out, replace(history, gates=gates or history.gates, license=recipe.release.license or history.license))

    @property
    def _origin(self) -> str:
        return f"{' '.join(self._parent.name.split())}, revision {self._parent.revision}"

    def _history(self, change: str) -> History:
        line = [replace(self._parent, change=change), *self._earlier.ancestors]
        return replace(self._earlier, ancestors=line, gates=failures_of(self._earlier.gates, self._parent.name))

    def _card(self, title: str, text: str) -> bytes:
        kept = {key: value for key, value in self._declared.items() if key not in STALE}
        kept |= {"base_model": self._parent.hub_name} if self._parent.hub_name else {}
        front = f"---\n{yaml.safe_dump(kept, allow_unicode=True)}---\n\n" if kept else ""
        return f"{front}# {title}\n\nIt derives from\n\n    {self._origin}\n\n{text}\n".encode()


def finish_trained(out: Path, recipe: Recipe, summary: Summary, inheritance: Inheritance | None) -> None:
    """Complete the folder of a run's model. A tuned model whose base's history is unknown gets none of its own."""
    gates, forms = summary.get("gates"), summary.get("forms", [])
    if inheritance:
        inheritance.write_trained(out, recipe, gates, forms)
    elif recipe.model.base:
        write_gates(gates, out)
        write_listing(out, leaving_out=[GATES_FILE])
    else:
        _finish(out, History([], False, recipe.release.license, gates or [], forms))


def _write_files(out: Path, contents: dict[str, bytes]) -> None:
    for name, content in contents.items():
        (out / name).write_bytes(content)


def _finish(out: Path, history: History) -> None:
    # The gates are evaluated after the listing is written. The history has its own digest, and overrules gates.json.
    write_gates(history.gates, out)
    history.write(out)
    write_listing(out, leaving_out=[GATES_FILE, HISTORY_FILE])
