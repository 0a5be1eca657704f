"""Resolve a MODEL argument to a checked local folder, pinned to a commit on the Hub or to the hash of its files."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from alambique.config.locations import HUB_NAME, names_hub_model, public_name
from alambique.data.tokens.tokenizer import FILES as TOKENIZER_FILES
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.digests import DamagedError
from alambique.errors import InputError
from alambique.files import cache_folder, check_format, content_hash, fingerprint, read_json, write_text
from alambique.models.checking import check_downloaded, check_model_files
from alambique.runs.folder import RunFolder

LOCAL_PIN = "sha256-"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTED_FORMAT = 1  # This versions the note that `vocab` leaves in config.json.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelRef:
    folder: Path  # For a Hub model, it holds no weights until `fetch` is called.
    hub_name: str | None = None
    commit: str | None = None
    run: RunFolder | None = None

    @property
    def spec(self) -> str:
        """Return the argument that resolves to this model again."""
        return f"{self.hub_name}@{self.commit}" if self.hub_name else str(self.run.path if self.run else self.folder)

    @property
    def name(self) -> str:
        return self.hub_name or public_name(self.spec)

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file()

    @cached_property
    def revision(self) -> str:
        if self.commit:
            return self.commit
        names = {"config.json", ADAPTER_CONFIG, *TOKENIZER_FILES}
        files = sorted(file for file in self.folder.iterdir() if file.name in names or file.suffix == ".safetensors")
        files += [self.folder / "model.onnx"] if self.only_onnx else []
        return LOCAL_PIN + fingerprint([(file.name, content_hash(file)) for file in files])

    @cached_property
    def base(self) -> "ModelRef":
        """Return an adapter's base. A whole model is its own."""
        return _base_of(self) if self.is_adapter else self

    @cached_property
    def config(self) -> dict[str, Any]:
        if not (self.base.folder / "config.json").is_file():
            gguf = " It holds only GGUF, which llama.cpp runs." if any(self.folder.glob("*.gguf")) else ""
            raise InputError(f"{self.spec}: not a run, a transformers model or an adapter (no config.json).{gguf}")
        config = read_json(file := self.base.folder / "config.json")
        if isinstance(note := config.get("adapted_vocabulary"), dict):
            check_format(note.get("format", ADAPTED_FORMAT), ADAPTED_FORMAT, f"{file}, adapted_vocabulary")
        return config

    @property
    def context(self) -> int | None:
        config = self.config.get("text_config", self.config)
        return next((config[key] for key in ("max_position_embeddings", "n_positions") if config.get(key)), None)

    @property
    def decides(self) -> bool:
        return isinstance(self.config.get("decision"), dict)

    @property
    def reads_fields(self) -> bool:
        return isinstance(self.config.get("student"), dict)

    @property
    def only_onnx(self) -> bool:
        return (self.folder / "model.onnx").is_file() and not any(self.folder.glob("*.safetensors"))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        try:
            if self.is_adapter and not (self.folder / "tokenizer.json").is_file():
                return Vocabulary.load(self.base.folder).overlaid(self.folder)
            return Vocabulary.load(self.folder)
        except InputError:
            if (self.folder / "config.json").is_file():
                self.check_architecture()  # An encoder has no end token, and giving it one would not help.
            raise

    def check_architecture(self) -> None:
        names = self.config.get("architectures")
        for name in map(str, names if isinstance(names, list) else []):
            if not name.endswith(("CausalLM", "LMHeadModel", "Generation")):
                raise InputError(f"{self.name} is a {name}, not a causal language model.")

    def check_model(self) -> "ModelRef":
        """Refuse, before anything heavy is imported, a folder that cannot be loaded."""
        if "model_type" not in self.config:
            raise InputError(f"{self.base.folder / 'config.json'} names no model_type. Restore the file.")
        if self.config.get("quantization_config"):
            raise InputError(f"{self.name} is stored quantised. Use the model that it was made from.")
        if not (
            self.hub_name
            or any(self.folder.glob("*.safetensors"))
            or ((self.decides or self.reads_fields) and self.only_onnx)
        ):
            raise InputError(f"{self.spec}: no .safetensors weights, and pickles are never loaded. Convert them first.")
        return self

    def check_language_model(self) -> "ModelRef":
        if self.check_model().reads_fields:
            raise InputError(
                f"{self.name} is a field student, and this needs a language model. It works with `predict`, `serve` "
                "and `eval --answers`. For a language model, give `distill` --format gguf."
            )
        if self.decides:
            raise InputError(
                f"{self.name} is a decision model, and this needs a language model. "
                "It works with `decide`, `eval --decisions` and `release --format onnx`."
            )
        return self

    def verify(self) -> None:
        """Check all that a release takes from this model. Unlike `resolve`, it trusts no remembered hash."""
        if not self.hub_name:
            check_model_files(self.folder, in_run=self.run is not None, reread=True)
        if self.run:
            self.run.check_inputs()
            self.run.check_log()

    def missing_bytes(self) -> int:
        if not (self.hub_name and self.commit):
            return 0
        from alambique import hub

        return hub.missing_bytes(self.hub_name, self.commit)

    def fetch(self) -> Path:
        """Return the folder, after downloading its weights if need be."""
        if not (self.hub_name and self.commit):
            return self.folder
        from alambique import hub

        check_downloaded(folder := hub.fetch_model(self.hub_name, self.commit, weights=True))
        return folder

    def remember(self) -> None:
        """Note where a local base lies, since a released adapter names it by hash and holds no path."""
        if not self.hub_name:
            write_text(cache_folder() / "bases" / self.revision, str(self.folder))


def resolve(spec: str) -> ModelRef:
    path = Path(os.path.abspath(os.path.expanduser(spec)))
    if os.path.isdir(path):
        return _local(path)
    if os.path.exists(path):
        raise InputError(f"{spec} is a file. MODEL is the folder of a run, a release or a model, or a Hub name.")
    if not (names_hub_model(spec) and (named := HUB_NAME.fullmatch(spec))):
        raise InputError(f"{spec}: no such folder. (A model on the Hub is written OWNER/NAME.)")
    try:
        return _on_hub(named["name"], named["revision"])
    except InputError as error:
        raise error if named["revision"] else InputError(f"{spec}: no such folder here, and {error}") from error


def _on_hub(name: str, revision: str | None) -> ModelRef:
    from alambique import hub

    commit = hub.pin_model(name, revision)
    return ModelRef(hub.fetch_model(name, commit, weights=False), name, commit)


def _local(path: Path) -> ModelRef:
    run = RunFolder(path.parent if path.name == "model" and not RunFolder(path).exists() else path)
    if not run.exists():
        check_model_files(path, in_run=False)
        return ModelRef(path)
    status = run.summary()["status"]
    if status == "diverged":
        raise InputError(f"{run.path}: this run diverged, and has no model.")
    if status != "finished":
        raise InputError(f"{run.path}: this run has not finished. Run its train command again to complete it.")
    if not run.model.is_dir():
        raise InputError(f"{run.model} is missing. Restore it, or repeat the run's train command to write it again.")
    check_model_files(run.model, in_run=True)
    return ModelRef(run.model, run=run)


def _base_of(adapter: ModelRef) -> ModelRef:
    config = read_json(adapter.folder / ADAPTER_CONFIG)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not (isinstance(name, str) and name and isinstance(revision, str | None)):
        raise InputError(f"{adapter.folder / ADAPTER_CONFIG} names no base. Set base_model_name_or_path.")
    if revision and revision.startswith(LOCAL_PIN) and revision.removeprefix(LOCAL_PIN).isalnum():
        base = find_moved(name, revision, adapter)
    elif revision and HUB_NAME.fullmatch(name):
        base = _on_hub(name, revision)
    elif revision:
        raise InputError(f"{adapter.name} was trained on a Hub model at {revision}, and {name} cannot stand in for it.")
    else:
        log.warning("%s pins no revision of its base, so %s is taken as it is today.", adapter.name, name)
        base = resolve(name)
    if base.is_adapter:
        raise InputError(f"{adapter.name}: its base {name} is itself an adapter. Merge that one first.")
    return base


def find_moved(spec: str, revision: str, child: ModelRef) -> ModelRef:
    """Find the local model with this revision that `child` was trained on, though its path may have changed."""
    home, name = child.run.path if child.run else child.folder, public_name(spec)
    # When a folder above both models is renamed, the end of the old path still leads there from one of their parents.
    parts = Path(spec).parts
    tails = [Path(*parts[start:]) for start in range(len(parts) - 1 - (Path(spec).name == "model"), 0, -1)]
    places = [Path(spec), home.parent / name, *(above / tail for above in home.parents for tail in tails)]
    with suppress(OSError):
        places += filter(Path.is_absolute, [Path(os.fsdecode((cache_folder() / "bases" / revision).read_bytes()))])
    faults = []
    for place in dict.fromkeys(place.absolute() for place in places if os.path.isdir(place)):
        try:
            if place != home and (found := _local(place)).revision == revision:
                return found
            faults += [f"{place} holds other files."] if place != home else []
        except DamagedError as error:
            faults.append(str(error))
        except InputError:
            continue  # An unfinished run of the same name is not the base.
    wanted = f"{child.name} was trained on the base {name} ({revision[:19]}…)"
    if faults:
        raise InputError(f"{wanted}, and fits its own base only, but {faults[0]}")
    raise InputError(f"{wanted}, which was not found. Put that folder at {places[1]}.")
