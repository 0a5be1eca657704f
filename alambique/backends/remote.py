"""Connect to an OpenAI-compatible API, and keep each key away from every address but its own."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from alambique.errors import AlambiqueError, InputError
from alambique.formatting import first_few

OPENAI = "https://api.openai.com/v1"
LOOPBACK = ("127.0.0.1", "::1", "localhost")
LISTING_SECONDS = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Role:
    """Holds the names by which a user knows one use of an API."""

    noun: str
    url_flag: str
    model_flag: str
    key_variable: str | None


class ApiFailure(AlambiqueError):
    """A request failed. `status` is the HTTP status, if the server gave one."""

    def __init__(self, message: str, status: int | None = None, said: str = "", wait: float = 0.0) -> None:
        super().__init__(message)
        self.status, self.said, self.wait = status, said, wait


class NotAnApi(ApiFailure):
    """The server answered, but not as OpenAI's API does."""


def is_url(spec: str) -> bool:
    return spec.strip().lower().startswith(("http://", "https://"))


class Api:
    def __init__(self, url: str, role: Role, retries: int) -> None:
        self.url, self.role = _base_url(url, role), role
        key = os.environ.get(role.key_variable or "") or (self.url == OPENAI and os.environ.get("OPENAI_API_KEY"))
        self._key = (key or "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InputError(
                f"{role.key_variable} holds a space or a character outside ASCII, which no key has. Copy it again."
            )
        address = urlsplit(self.url)
        if self._key and address.scheme == "http" and address.hostname not in LOOPBACK:
            log.warning(
                "The %s's key goes to %s unencrypted. Use https if it offers that.", role.noun, address.hostname
            )

        import openai

        # A proxy that the environment names cannot reach this machine's own ports.
        direct = openai.DefaultHttpxClient(trust_env=False) if address.hostname in LOOPBACK else None
        with _without_openai_settings(self.url != OPENAI):
            self.client = openai.OpenAI(
                base_url=self.url, api_key=self._key or "none", max_retries=retries, http_client=direct
            )

    def only_model(self) -> str:
        """Return the name of the one model that the server offers."""
        try:
            with self.explained():
                names = sorted(str(model.id) for model in self.client.models.list(timeout=LISTING_SECONDS).data)
        except ApiFailure as error:
            if error.status != 404:  # A server of one model need not list it.
                raise
            names = []
        if len(names) > 1:
            offered = first_few([f"{name!r:.60}" for name in names], 8)
            raise InputError(
                f"the {self.role.noun} offers several models ({offered}). Choose one with {self.role.model_flag}."
            )
        return names[0] if names else "default"

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn whatever goes wrong with a request into an ApiFailure that never quotes the key."""
        import openai

        server = f"The {self.role.noun} at {self.url}"
        try:
            yield
        except openai.APIStatusError as error:
            status, said = error.status_code, self._said(error.body)
            cause = f"answered {status}" + (f": {said[:200]!r}." if said else ".")
            if status in (401, 403):
                cause = f"refused access ({status}). Put its key in {self.role.key_variable}."
            asked = re.fullmatch(r"\d{1,6}(\.\d+)?", error.response.headers.get("retry-after", ""))
            raise ApiFailure(f"{server} {cause}", status, said, float(asked[0]) if asked else 0.0) from error
        except openai.APIConnectionError as error:
            cause = "took too long" if isinstance(error, openai.APITimeoutError) else "cannot be reached"
            raise ApiFailure(f"{server} {cause}.") from error
        except Exception as error:  # The client does not check what it is sent, so a strange body fails anywhere.
            raise NotAnApi(f"{server} does not answer as OpenAI's API does.") from error

    def _said(self, body: Any) -> str:
        said = " ".join(str((body.get("message") if isinstance(body, dict) else None) or "").split())
        return said.replace(self._key, "(the key)") if self._key else said


def _base_url(url: str, role: Role) -> str:
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not (usable and re.fullmatch(r"[!-~]+", url.strip())):
        raise InputError(f"{role.url_flag} is not an http or https address. Write it like http://127.0.0.1:8080/v1.")
    if "@" in parts.netloc or parts.query:
        raise InputError(
            f"{role.url_flag} takes an address without a password or a query. Put the key in {role.key_variable}."
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


@contextmanager
def _without_openai_settings(hide: bool) -> Iterator[None]:
    """Hide OPENAI_*, from which the client takes keys, account ids and headers that it would send to any address."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if hide and name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)
