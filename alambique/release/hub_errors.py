"""What to do when the Hub refuses a publisher: wait and try again, or say what to mend. Never with the token."""

import json
import logging
import re
import time
from collections.abc import Callable
from typing import TypeVar

import huggingface_hub as hf
from huggingface_hub import errors

from alambique.errors import AlambiqueError, InputError

logger = logging.getLogger(__name__)
T = TypeVar("T")

WAITS = (1, 2, 4, 8, 16)  # seconds
LONGEST_WAIT = 300  # the Hub counts requests in windows of five minutes
PASSING = (408, 409, 412, 429)  # with 409 and 412 another writer came first, and the next attempt sees what it did
LOG_IN = "Set HF_TOKEN to a token with write access, or run `hf auth login`."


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
    return AlambiqueError(f"{repo} was not published ({said}). Mend that and run the same command again.")
