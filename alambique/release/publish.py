"""Put a release on the Hugging Face Hub as one commit and a tag.

Each attempt first looks at what the Hub holds and then does only what is missing, so a retry, a repeated command and
the fixing of an interrupted one are all the same thing.
"""

import hashlib
import json
import logging
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hf
from huggingface_hub import constants, errors

from alambique.digests import CHECKSUMS, parse_listing
from alambique.errors import AlambiqueError, InputError
from alambique.files import sha256_file
from alambique.models.lineage import card_metadata
from alambique.release.checksums import IGNORED, verify
from alambique.release.versions import SEMANTIC, check_version, precedence

_PART = r"\w(?:[\w.-]{0,94}\w)?"
REPO_NAME = re.compile(rf"(?!.*(--|\.\.|\.git$)){_PART}/{_PART}", re.ASCII)
TIMEOUT = 30  # seconds
logger = logging.getLogger(__name__)
T = TypeVar("T")

WAITS = (1, 2, 4, 8, 16)  # seconds
LONGEST_WAIT = 300  # the Hub counts requests in windows of five minutes
PASSING = (408, 409, 412, 429)  # with 409 and 412 another writer came first, and the next attempt sees what it did
LOG_IN = "Set HF_TOKEN to a token with write access, or run `hf auth login`."


@dataclass(frozen=True)
class _Remote:
    """A model repository on the Hub, as one token sees it."""

    api: "hf.HfApi"
    name: str

    def commit_at(self, revision: str) -> str:
        return str(self.api.model_info(self.name, revision=revision, timeout=TIMEOUT).sha)

    def exists(self, *, private: bool) -> bool:
        try:
            found = self.api.model_info(self.name, timeout=TIMEOUT)
        except errors.RepositoryNotFoundError:
            return False
        if private and not found.private:
            raise InputError(f"{self.name} exists and is public. Make it private in its settings, or drop --private.")
        return True

    def tags(self) -> list[str]:
        return [tag.name for tag in self.api.list_repo_refs(self.name).tags]

    def files(self, commit: str) -> "dict[str, hf.RepoFile]":
        tree = self.api.list_repo_tree(self.name, revision=commit, recursive=True)
        return {entry.path: entry for entry in tree if isinstance(entry, hf.RepoFile)}

    def released_names(self, commit: str) -> set[str]:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(str(self.api.hf_hub_download(self.name, CHECKSUMS, revision=commit, cache_dir=scratch)))
            try:
                return set(parse_listing(path.read_bytes()))
            except ValueError:
                return set()  # someone else's file of the same name

    def check_token(self) -> None:
        """Find out what can be known about the token without writing."""
        account = self.api.whoami()
        role = account.get("auth", {}).get("accessToken", {}).get("role")
        if role == "read":
            raise InputError(f"The Hub token is read-only. {LOG_IN}")
        # A fine-grained token need not show its organisations.
        owners = [account["name"], *(organisation["name"] for organisation in account.get("orgs", []))]
        if role == "write" and self.name.split("/")[0].lower() not in map(str.lower, owners):
            raise InputError(f"The token may write under {', '.join(owners)}, but not to {self.name}. Check the name.")


def check_repo_name(repo: str) -> None:
    if not REPO_NAME.fullmatch(repo):
        raise InputError(f"{repo!r} is not a Hub repository. Write OWNER/NAME, in letters, digits and single - _ or .")


def check_can_publish(repo: str, version: str, *, private: bool) -> None:
    """Refuse now, before hours of training, a token, a visibility or a used version that `publish` would refuse."""
    check_repo_name(repo)
    tag = f"v{check_version(str(version))}"
    if (token := find_token()) is None:
        raise InputError(f"No Hub token was found. {LOG_IN}")
    remote = _Remote(hf.HfApi(token=token), repo)

    def attempt() -> None:
        remote.check_token()
        if remote.exists(private=private) and tag in remote.tags():
            raise InputError(f"{repo} already has {tag}, and a version never changes. Choose a new one.")

    with_retries(attempt, repo, token)


def publish(folder: Path, repo: str, *, private: bool, dry_run: bool) -> dict[str, Any]:
    """Verify a release, commit it and tag it.

    The result's `action` is "published", "tagged" (the commit was there already) or "unchanged", and in a dry run
    "would publish", "would tag" or "unchanged". `commit` is None where none exists yet.
    """
    check_repo_name(repo)
    names = sorted([*verify(folder), CHECKSUMS])
    version = card_metadata(folder).get("version")
    if not version:
        raise InputError(f"{folder / 'README.md'} declares no version. Make the folder with `alambique release`.")
    tag = f"v{check_version(str(version))}"

    token = find_token()
    if token is None and not dry_run:
        raise InputError(f"No Hub token was found. {LOG_IN}")
    publication = _Publication(_Remote(hf.HfApi(token=token), repo), folder, names, tag, private, dry_run)
    if token is None:
        logger.warning("No Hub token was found, so only the folder was checked. %s", LOG_IN)
        return publication.result("would publish", None)
    with _without_xet():
        return with_retries(publication.attempt, repo, token)


@dataclass
class _Publication:
    remote: _Remote
    folder: Path
    names: list[str]
    tag: str
    private: bool
    dry_run: bool
    # Kept across attempts, since a request can take effect and still be answered with an error.
    removed: tuple[str, ...] = ()
    sent: str | None = None

    def attempt(self) -> dict[str, Any]:
        remote = self.remote
        if self.dry_run:
            remote.check_token()
        if not remote.exists(private=self.private):
            if self.dry_run:
                return self.result("would publish", None)
            # None leaves an organisation's default in force.
            remote.api.create_repo(remote.name, private=self.private or None, exist_ok=True)

        tags = remote.tags()
        if self.tag in tags:
            commit = remote.commit_at(self.tag)
            if different := self.differences(remote.files(commit)):
                raise AlambiqueError(
                    f"{remote.name} already has {self.tag} with other bytes ({', '.join(different)}), "
                    "and a version never changes. Release again with a new --version."
                )
            return self.result(self.sent or "unchanged", commit)
        if later := [tag for tag in tags if SEMANTIC.fullmatch(tag) and precedence(tag) > precedence(self.tag)]:
            logger.warning("%s has %s, but its main branch will hold %s.", remote.name, later[0], self.tag)

        commit = remote.commit_at("main")
        present = remote.files(commit)
        if self.differences(present):
            self.removed = self.stale(present, commit)
            if self.dry_run:
                return self.result("would publish", None)
            commit = self.upload(parent=commit)
        if self.dry_run:
            return self.result("would tag", commit)
        self.sent = self.sent or "tagged"
        remote.api.create_tag(remote.name, tag=self.tag, revision=commit)
        return self.result(self.sent, commit)

    def upload(self, parent: str) -> str:
        operations: list[hf.CommitOperation] = [hf.CommitOperationDelete(name) for name in self.removed]
        operations += [hf.CommitOperationAdd(name, self.folder.absolute() / name) for name in self.names]
        self.sent = "published"
        commit = self.remote.api.create_commit(
            self.remote.name, operations, commit_message=f"Release {self.tag}", parent_commit=parent
        ).oid
        # The client silently leaves out whatever the repository's .gitignore names.
        if different := self.differences(self.remote.files(commit)):
            raise AlambiqueError(
                f"{self.remote.name} did not take {', '.join(different)}, so {self.tag} was not tagged. "
                "Check its .gitignore and publish again."
            )
        return commit

    def differences(self, present: "dict[str, hf.RepoFile]") -> list[str]:
        return [name for name in self.names if name not in present or not _same(self.folder / name, present[name])]

    def stale(self, present: "dict[str, hf.RepoFile]", commit: str) -> tuple[str, ...]:
        """The previous release's files that this one lacks. What people added by other means is not ours to delete."""
        others = {name for name in present if name not in self.names and name not in IGNORED}
        stale = others & self.remote.released_names(commit) if others and CHECKSUMS in present else set()
        if kept := sorted(others - stale):
            logger.warning("Keeping files of no release, which `verify` will call extra: %s.", ", ".join(kept))
        return tuple(sorted(stale))

    def result(self, action: str, commit: str | None) -> dict[str, Any]:
        return {
            "repo": self.remote.name,
            "tag": self.tag,
            "commit": commit,
            "url": f"{self.remote.api.endpoint}/{self.remote.name}/tree/{self.tag}",
            "files": self.names,
            "removed": list(self.removed),
            "action": action,
        }


def _same(path: Path, remote: "hf.RepoFile") -> bool:
    if path.stat().st_size != remote.size:
        return False
    if remote.lfs is not None:
        return sha256_file(path) == remote.lfs.sha256
    blob = b"blob %d\0" % remote.size + path.read_bytes()
    return hashlib.new("sha256" if len(remote.blob_id) == 64 else "sha1", blob).hexdigest() == remote.blob_id


@contextmanager
def _without_xet() -> Iterator[None]:
    """Upload by LFS, the path that the tests cover. The client picks Xet whenever hf_xet is installed."""
    before, constants.HF_HUB_DISABLE_XET = constants.HF_HUB_DISABLE_XET, True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_XET = before


def find_token() -> str | None:
    try:
        token = hf.get_token()
    except (errors.OIDCError, errors.HTTPError) as error:
        raise InputError(f"No token could be had for HF_OIDC_RESOURCE ({type(error).__name__}). {LOG_IN}") from None
    # The HTTP library would refuse such a header by quoting it.
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise InputError(f"The Hub token holds a space or a character that no token has. {LOG_IN}")
    return token


def with_retries(attempt: Callable[[], T], repo: str, token: str) -> T:
    """Run `attempt`, which must be safe to repeat from its start, until it works or waiting cannot help."""
    waits = list(WAITS)
    while True:
        try:
            return attempt()
        except (errors.HTTPError, OSError, ValueError, RuntimeError) as raised:
            # The client wraps a failed LFS upload in a RuntimeError.
            error = raised.__cause__ if isinstance(raised, RuntimeError) and raised.__cause__ else raised
            response = error.response if isinstance(error, errors.HfHubHTTPError) else None
            if not _may_pass(error):
                raise _explain(error, repo, token) from None
            asked = 0 if response is None else _asked_wait(dict(response.headers))
            cause = type(error).__name__ if response is None else f"HTTP {response.status_code}"
            limited = response is not None and response.status_code == 429
            problem = f"The Hub {'is limiting requests' if limited else 'is not answering properly'} ({cause})."
            if not waits or asked > LONGEST_WAIT:
                when = f"in {asked} s" if asked else "later"
                raise AlambiqueError(f"{problem} Run the same command again {when}; repeating it is safe.") from None
            wait = max(asked, waits.pop(0))
            logger.warning("%s Trying again in %d s.", problem, wait)
            time.sleep(wait)


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in PASSING or error.response.status_code >= 500
    # The client parses one answer before it looks at its status, so a gateway's error page comes as bad JSON.
    return isinstance(error, errors.HTTPError | json.JSONDecodeError | errors.LocalEntryNotFoundError)


def _asked_wait(headers: dict[str, str]) -> int:
    asked = re.fullmatch(r"(\d+)", headers.get("retry-after", ""))
    asked = asked or re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", ""))
    return int(asked[1]) if asked else 0


def _explain(error: BaseException, repo: str, token: str) -> AlambiqueError:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return InputError("HF_HUB_OFFLINE is set, so nothing can be published. Unset it.")
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status == 401:
            return InputError(f"The Hub does not accept the token (401): it is mistyped, expired or revoked. {LOG_IN}")
        # The error's own text has the URL, which for an upload is signed.
        said = f"HTTP {status}: {error.server_message}" if error.server_message else f"HTTP {status}"
    else:
        status, said = None, str(error)
    said = " ".join(said.replace(token, "***").split())[:300]
    if status == 403:
        return InputError(f"The token may not write to {repo} ({said}). Check the owner's name. {LOG_IN}")
    return AlambiqueError(f"{repo} was not published ({said}). Fix that and run the same command again.")
