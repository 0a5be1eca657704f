"""Connect to an OpenAI-compatible API, and keep each key away from every address but its own."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from alambique.errors import AlambiqueError, InputError
from alambique.formatting import first_few

OPENAI = "https://api.openai.com/v1"
LOOPBACK = ("127.0.0.1", "::1", "localhost")
ALLOW_HTTP = "ALAMBIQUE_ALLOW_HTTP"
LISTING_SECONDS = 10
SAID_CHARS = 2000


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


class TimedOut(ApiFailure):
    """The server was reached, and did not answer in time."""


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
        is_here = address.hostname in LOOPBACK
        if self._key and address.scheme == "http" and not is_here and os.environ.get(ALLOW_HTTP) != "1":
            raise InputError(
                f"{role.key_variable} would go to {address.hostname} unencrypted. Use https, or unset the key if the "
                f"{role.noun} needs none. On a network that you trust, set {ALLOW_HTTP}=1."
            )

        import openai

        # A proxy that the environment names cannot reach this machine's own ports.
        direct = openai.DefaultHttpxClient(trust_env=False) if is_here else None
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

    def post(self, path: str, body: dict[str, Any], seconds: float) -> dict[str, Any]:
        """Return the server's JSON object. An error inside a 200, as gateways send, is raised like any other."""
        with self.explained():
            found = self.client.post(path, body=body, cast_to=object, options={"timeout": seconds})
        answer: Any = found[0] if isinstance(found, list) and found else found
        if not isinstance(answer, dict):
            raise self._not_an_api()
        if (error := answer.get("error") or (answer.get("object") == "error" and answer)) and not answer.get("choices"):
            code = str(error.get("code")) if isinstance(error, dict) else ""
            raise self._failure(int(code) if re.fullmatch(r"[45]\d\d", code) else 200, error)
        return answer

    def describe(self, path: str) -> dict[str, Any]:
        """Return what the server says of itself at a `path` beside /v1, which is nothing if it has no such page."""
        with suppress(ApiFailure), self.explained():
            page = self.url.removesuffix("/v1") + path
            found = self.client.get(page, cast_to=object, options={"timeout": LISTING_SECONDS})
            return found if isinstance(found, dict) else {}
        return {}

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn whatever goes wrong with a request into an ApiFailure that never quotes the key."""
        import openai

        try:
            yield
        except openai.APIStatusError as error:
            asked = re.fullmatch(r"\d{1,6}(\.\d+)?", error.response.headers.get("retry-after", ""))
            raise self._failure(error.status_code, error.body, float(asked[0]) if asked else 0.0) from error
        except openai.APITimeoutError as error:
            raise TimedOut(f"{self._server} took too long.") from error
        except openai.APIConnectionError as error:
            raise ApiFailure(f"{self._server} cannot be reached.") from error
        except Exception as error:  # The client does not check what it is sent, so a strange body fails anywhere.
            raise self._not_an_api() from error

    @property
    def _server(self) -> str:
        return f"The {self.role.noun} at {self.url}"

    def _not_an_api(self) -> NotAnApi:
        return NotAnApi(f"{self._server} does not answer as OpenAI's API does.")

    def _failure(self, status: int, body: Any, wait: float = 0.0) -> ApiFailure:
        said = " ".join(error_text(body).split())
        said = (said.replace(self._key, "(the key)") if self._key else said)[:SAID_CHARS]
        quoted = f": {said[:200]!r}." if said else "."
        cause = f"answered {status if status != 200 else 'with an error'}{quoted}"
        if status == 401:  # Its message may quote a part of the key.
            cause = f"refused access (401). Put its key in {self.role.key_variable}."
        elif status == 403:
            cause = f"refused access (403){quoted} Its key goes in {self.role.key_variable}."
        return ApiFailure(f"{self._server} {cause}", status, said, wait)


def error_text(body: Any, depth: int = 4) -> str:
    """Return the words of an error, which servers send as a string, an object, or a list of either."""
    if isinstance(body, str):
        return "" if body.lstrip().startswith("<") else body  # A proxy's HTML page says no more than its status.
    if isinstance(body, list) and depth:
        return " ".join(error_text(each, depth - 1) for each in body[:5])
    if not (isinstance(body, dict) and depth):
        return ""
    text = error_text(next(filter(None, map(body.get, ("message", "error", "detail", "msg"))), ""), depth - 1)
    place = body.get("loc")  # FastAPI names the field at fault here.
    notes = [body.get("code"), body.get("type"), body.get("param"), *(place[-1:] if isinstance(place, list) else ())]
    named = dict.fromkeys(note for note in notes if isinstance(note, str) and note not in text)
    return f"{text} ({', '.join(named)})" if named else text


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
