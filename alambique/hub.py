"""Pin models and data sets on the Hugging Face Hub to a commit, and fetch only the files that we read.

Files go to huggingface_hub's own cache. A commit's file list never changes, so it is kept too: what has been fetched
once needs no network again.
"""

import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import validate_repo_id

from alambique.digests import read_record, write_record
from alambique.errors import InputError
from alambique.files import cache_folder, nearest_existing, write_text
from alambique.formatting import human_size

logger = logging.getLogger(__name__)

TIMEOUT = 20  # seconds; the client's default is to wait for ever
COMMIT = re.compile(r"[0-9a-fA-F]{40}")
DATASET = re.compile(
    r"hf://datasets/([^/@#]+/[^/@#]+)(?:@(refs/convert/[\w-]+|refs/pr/\d+|[^/#]+))?(?:/([^#]*))?(#.*)?"
)
# A list of what is wanted, not of what is not: no pickle and no code can slip through.
DESCRIPTION = re.compile(
    r"((generation_|adapter_|tokenizer_)?config|tokenizer|special_tokens_map|added_tokens|vocab|chat_template)\.json"
    r"|(frame|verdict|confidence)\.json"  # These say how a student of `distill` is asked and trusted.
    r"|model\.safetensors\.index\.json|(tokenizer|spiece|sentencepiece\.bpe)\.model|(vocab|merges)\.txt"
    r"|chat_template\.jinja|(?i:(README|NOTICE|COPYING|(MODEL[-_])?LICEN[CS]E([-_]\w+)?)(\.md|\.txt|\.rst)?)"
)
NOT_DATA = ("readme", "license", "licence", "dataset_info")


class _UnreachableError(InputError):
    """The Hub gave no answer, so the cache may speak for it."""


@dataclass(frozen=True)
class _Repository:
    name: str
    kind: str  # "model" or "dataset"

    def __post_init__(self) -> None:
        try:
            validate_repo_id(self.name)
        except errors.HFValidationError:
            raise InputError(f"{self.name!r} is not the name of a {self.kind} on the Hub. Write OWNER/NAME.") from None

    @property
    def cache(self) -> Path:
        return Path(constants.HF_HUB_CACHE).expanduser() / f"{self.kind}s--{self.name.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self.cache / "snapshots" / commit

    def pin(self, revision: str | None) -> str:
        revision = revision or "main"
        if COMMIT.fullmatch(revision):
            return revision.lower()
        if re.search(r"\.\.|^/|[\s\\:\x00]", revision):
            raise InputError(f"{self.name}: {revision!r} is not a branch, tag or commit. Check what follows the @.")
        ref = self.cache / "refs" / revision
        try:
            commit = self._ask(revision)
        except _UnreachableError:
            if not (ref.is_file() and COMMIT.fullmatch(commit := ref.read_text("utf-8").strip())):
                raise
            logger.warning("The Hub cannot be reached: using %s@%s as last seen, %s.", self.name, revision, commit[:12])
            return commit
        with suppress(OSError):  # a read-only cache costs only the fallback above
            write_text(ref, commit)
        return commit

    def sizes(self, commit: str) -> dict[str, int]:
        """Return the bytes of every file at a commit, by path."""
        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = hf.get_cached_repo_tree(self.name, repo_type=self.kind, revision=commit)
            return {file.path: file.size for file in tree}
        kept = cache_folder() / "hub" / self.cache.name / f"{commit}.json"
        with suppress(InputError):
            return read_record(kept)
        self._ask(commit)  # fails at once, where the listing would retry for half a minute
        with self._explained(commit):
            entries = hf.HfApi().list_repo_tree(self.name, repo_type=self.kind, revision=commit, recursive=True)
            sizes = {entry.path: entry.size for entry in entries if isinstance(entry, hf.RepoFile)}
        with suppress(OSError):
            write_record(kept, sizes)
        return sizes

    def missing(self, commit: str, sizes: dict[str, int]) -> dict[str, int]:
        return {path: size for path, size in sizes.items() if not (self.snapshot(commit) / path).is_file()}

    def download(self, commit: str, sizes: dict[str, int]) -> None:
        if not (missing := self.missing(commit, sizes)):
            return
        needed = sum(missing.values())
        free = shutil.disk_usage(nearest_existing(self.cache)).free
        if needed > free:
            raise InputError(
                f"{self.name} needs {human_size(needed)} of disk, and {self.cache.parent} has {human_size(free)} free. "
                "Free some, or set HF_HUB_CACHE to a folder on a larger disk."
            )
        self._ask(commit)
        logger.info("Downloading %s from %s.", human_size(needed), self.name)

        def fetch(path: str) -> None:
            hf.hf_hub_download(self.name, path, repo_type=self.kind, revision=commit)

        with self._explained(commit), ThreadPoolExecutor(4) as pool:
            # Alone on this thread, a download answers Ctrl-C at once; only small files gain from going together.
            list(pool.map(fetch, [path for path in missing if missing[path] < 20e6]))
            for path in self.missing(commit, missing):
                fetch(path)

    def _ask(self, revision: str) -> str:
        with self._explained(revision):
            return str(hf.HfApi().repo_info(self.name, repo_type=self.kind, revision=revision, timeout=TIMEOUT).sha)

    @contextmanager
    def _explained(self, revision: str) -> Iterator[None]:
        """Replace the client's errors, whose text is long and may quote a request's headers."""
        try:
            yield
        except (errors.HTTPError, OSError, ValueError) as raised:
            hidden = raised.__cause__ if isinstance(raised, errors.LocalEntryNotFoundError) else None
            raise self._explain(hidden or raised, revision) from None

    def _explain(self, error: BaseException, revision: str) -> InputError:
        log_in = "set HF_TOKEN or run `hf auth login`"
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.GatedRepoError):
            return InputError(f"{self.name} is gated. Accept its terms on its Hub page, then {log_in}.")
        if isinstance(error, errors.RevisionNotFoundError):
            return InputError(f"{self.name} has no branch, tag or commit {revision!r}. Check what follows the @.")
        if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
            return InputError(f"{self.name}: no such {self.kind} on the Hub. Check the name; if private, {log_in}.")
        if status in (401, 403):
            return InputError(f"{self.name}: the Hub refused access ({status}). Check the name, or {log_in}.")
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            return InputError(f"{self.cache}: {error.strerror}. Fix that, or set HF_HUB_CACHE to another folder.")
        if isinstance(error, errors.OfflineModeIsEnabled):
            return _UnreachableError(f"{self.name} is not in the cache, and HF_HUB_OFFLINE is set. Unset it.")
        return _UnreachableError(
            f"{self.name} is not in the cache, and the Hub cannot be reached ({status or type(error).__name__}). "
            "Check the connection and try again."
        )


def pin_model(name: str, revision: str | None) -> str:
    """Return the commit that a branch or tag (by default, main) points at now."""
    return _Repository(name, "model").pin(revision)


def fetch_model(name: str, commit: str, *, weights: bool) -> Path:
    """Return a folder with the model's config, tokenizer, card and licence, and with `weights` its safetensors."""
    repository = _Repository(name, "model")
    repository.download(commit, _model_files(repository, commit, weights))
    return repository.snapshot(commit)


def missing_bytes(name: str, commit: str) -> int:
    """Return the size of the weights that are still to download."""
    repository = _Repository(name, "model")
    missing = repository.missing(commit, _model_files(repository, commit, weights=True))
    return sum(size for path, size in missing.items() if path.endswith(".safetensors"))


def _model_files(repository: _Repository, commit: str, weights: bool) -> dict[str, int]:
    try:
        sizes = repository.sizes(commit)
    except _UnreachableError:
        # transformers fills the cache without keeping a file list.
        sizes = {file.name: file.stat().st_size for file in repository.snapshot(commit).glob("*") if file.is_file()}
        if not sizes or (weights and not any(path.endswith(".safetensors") for path in sizes)):
            raise
        logger.warning("The Hub cannot be reached: using the files of %s that are in the cache.", repository.name)
    wanted = [path for path in sizes if DESCRIPTION.fullmatch(path)]
    if not wanted:
        raise InputError(f"{repository.name} has no config or tokenizer at its top level. Name a transformers model.")
    if weights:
        tensors = [path for path in sizes if "/" not in path and path.endswith(".safetensors")]
        tensors = tensors or (
            ["model.onnx"] if {"model.onnx", "predict.py"} <= sizes.keys() else []
        )  # A field student.
        if not tensors:
            raise InputError(
                f"{repository.name} has no safetensors weights, and pickled ones are never loaded. "
                "Choose a revision or a copy that has them."
            )
        # Some repositories hold a second copy for another runtime, such as consolidated.safetensors.
        wanted += [path for path in tensors if path.startswith(("model", "adapter_model"))] or tensors
    return {path: sizes[path] for path in wanted}


@dataclass(frozen=True)
class Dataset:
    """Names a data set at a commit, with the path or glob that followed its name and whatever followed a #."""

    name: str
    commit: str
    pattern: str
    part: str

    @staticmethod
    def of(spec: str) -> "Dataset":
        """Pin hf://datasets/OWNER/NAME[@REVISION][/PATH][#PART] to a commit."""
        if not (match := DATASET.fullmatch(spec)):
            raise InputError(
                f"{spec}: not a data set. Write hf://datasets/OWNER/NAME[@REVISION][/PATH][#CONFIG:SPLIT]."
            )
        commit = _Repository(match[1], "dataset").pin(unquote(match[2] or ""))
        whole = Dataset(match[1], commit, ((match[3] or "") + (match[4] or "")).strip("/"), "")
        if not match[4] or (match[3] and whole._found()):  # A file's own name may hold a #.
            return whole
        return Dataset(match[1], commit, (match[3] or "").strip("/"), match[4][1:])

    def __str__(self) -> str:
        path = f"hf://datasets/{self.name}@{self.commit}/{self.pattern}".removesuffix("/")
        return f"{path}#{self.part}" if self.part else path

    @cached_property
    def sizes(self) -> dict[str, int]:
        return self._repository.sizes(self.commit)

    def files(self, suffixes: tuple[str, ...]) -> list[str]:
        """Return the paths of the data files under the file, folder or glob, without downloading any."""
        found = self._found()
        if not (wanted := [path for path in found if _is_data(path, suffixes)]):
            there = ", ".join((found or sorted({path.split("/")[0] for path in self.sizes}))[:8])
            problem = f"no file ends in {', '.join(suffixes)}" if found else "nothing matches"
            raise InputError(f"{self}: {problem} (found: {there}). Check the path.")
        return wanted

    def local(self, path: str) -> Path:
        """Return where a file is once it has been fetched. It is a link, and resolving it loses its suffix."""
        return self._repository.snapshot(self.commit) / path

    def fetch(self, paths: Sequence[str]) -> None:
        self._repository.download(self.commit, {path: self.sizes[path] for path in paths})

    def card(self) -> str:
        if "README.md" not in self.sizes:
            return ""
        self.fetch(["README.md"])
        return self.local("README.md").read_text("utf-8-sig", "replace")

    @property
    def _repository(self) -> _Repository:
        return _Repository(self.name, "dataset")

    def _found(self) -> list[str]:
        globs = self.pattern.split("/") if self.pattern else []
        return sorted(path for path in self.sizes if matches(path.split("/"), globs))


def matches(parts: Sequence[str], globs: Sequence[str]) -> bool:
    """Say whether a path or a folder above it matches, where `*` stays within a folder and `**` crosses them."""
    if not globs:
        return True
    if globs[0] == "**":
        return any(matches(parts[start:], globs[1:]) for start in range(len(parts)))
    return bool(parts) and (parts[0] == globs[0] or fnmatchcase(parts[0], globs[0])) and matches(parts[1:], globs[1:])


def _is_data(path: str, suffixes: tuple[str, ...]) -> bool:
    parts = path.lower().split("/")
    hidden = any(part.startswith(".") for part in parts)
    return parts[-1].endswith(suffixes) and not hidden and not parts[-1].startswith(NOT_DATA)
