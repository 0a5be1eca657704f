"""Send many requests to an API at once, wait out its outages, and lose no answer that has been paid for."""

import logging
import math
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from alambique.backends.remote import Api, ApiFailure, NotAnApi
from alambique.backends.reply import Reply
from alambique.errors import AlambiqueError, InputError

T = TypeVar("T")
Request = str | list[dict[str, Any]]  # It is a text to continue, or the messages of a chat.

CONCURRENCY = 8
ANSWER_SECONDS = 600
FIRST_WAIT, LONGEST_WAIT = 0.25, 15.0  # These are seconds. Retry-After may ask for longer.
PATIENCE_SECONDS = 900  # The work stops after this long without one answer.
ROW_ATTEMPTS = 10  # A row is given up after so many 500s, if other rows are answered meanwhile.
REFUSALS_IN_A_ROW = 20
PASSING = (408, 409, 425, 429)
ROW_FAULTS = (400, 413, 422)
NOTICE_SECONDS = 30

log = logging.getLogger(__name__)


class Requester:
    def __init__(self, api: Api, model: str | None, concurrency: int = CONCURRENCY) -> None:
        self._api, self._concurrency = api, concurrency
        self._named, self._unsupported = model, set[str]()
        self._answered, self._answered_at, self._warned_at = 0, time.monotonic(), -math.inf
        self._reached, self._stopping, self._jitter = False, threading.Event(), random.Random()

    @property
    def model(self) -> str:
        self._named = self._named or self._patiently(self._api.only_model)
        return self._named

    def replies(
        self, requests: Sequence[Request], max_tokens: int, schema: dict[str, Any] | None = None
    ) -> Iterator[tuple[int, Reply]]:
        """Yield each request's index with its reply, as they arrive.

        The next request is sent only after the caller has taken a reply, so a kill loses just those in flight.
        """
        done: queue.SimpleQueue[tuple[int, Reply | Exception]] = queue.SimpleQueue()
        waiting, flying, refused, failure = iter(range(len(requests))), 0, 0, None
        self._answered_at, self._stopping = time.monotonic(), threading.Event()
        model = self.model

        def ask(index: int) -> None:
            try:
                done.put((index, self._ask(model, requests[index], max_tokens, schema)))
            except Exception as error:
                done.put((index, error))

        try:
            while True:
                for index in islice(waiting, 0 if failure else self._concurrency - flying):
                    threading.Thread(target=ask, args=(index,), daemon=True).start()  # Ctrl-C must not wait for it.
                    flying += 1
                if not flying:
                    break
                (index, reply), flying = done.get(), flying - 1
                if isinstance(reply, Reply):
                    yield index, reply
                    refused = refused + 1 if reply.refusal and not self._answered else 0
                    if refused < min(REFUSALS_IN_A_ROW, max(len(requests), 2)):
                        continue
                    reply = AlambiqueError(f"every request is refused. {reply.refusal}")
                failure = failure or reply
                self._stopping.set()  # The answers in flight are still taken, but nothing is tried again.
        finally:
            self._stopping.set()
        if failure:
            raise failure

    def _ask(self, model: str, request: Request, max_tokens: int, schema: dict[str, Any] | None) -> Reply:
        dropped = set(self._unsupported)
        while True:
            options = _options(max_tokens, schema, isinstance(request, str), dropped)
            try:
                reply = self._patiently(partial(self._send, model, request, options))
            except ApiFailure as error:
                if error.status not in (*ROW_FAULTS, 500):
                    raise
                # Servers differ in the options that they take, and most name the one that they refuse.
                named = next((name for name in options if name in error.said), None)
                blamed = named or ("response_format" if "response_format" in options and not self._answered else None)
                if blamed is None or blamed in dropped:
                    return Reply("", True, refusal=str(error))
                dropped.add(blamed)
                continue
            if "response_format" in dropped - self._unsupported:
                log.warning("The server takes no response_format, so answers in another shape will be set aside.")
            self._unsupported |= dropped
            self._answered, self._answered_at = self._answered + 1, time.monotonic()
            return reply

    def _send(self, model: str, request: Request, options: dict[str, Any]) -> Reply:
        client: Any = self._api.client
        options = options | {"model": model, "timeout": ANSWER_SECONDS}
        with self._api.explained():
            if isinstance(request, str):
                answer = client.completions.create(prompt=request, **options)
                text, refusal = answer.choices[0].text, None
            else:
                answer = client.chat.completions.create(messages=request, **options)
                message = answer.choices[0].message
                text, refusal = message.content, getattr(message, "refusal", None)
            reason = answer.choices[0].finish_reason
            refusal = refusal or ("The server's content filter withheld it." if reason == "content_filter" else None)
            used = [int(getattr(answer.usage, kind, None) or 0) for kind in ("prompt_tokens", "completion_tokens")]
            return Reply((text or "").rpartition("</think>")[2], reason != "length", None, refusal, used[0], used[1])

    def _patiently(self, attempt: Callable[[], T]) -> T:
        """Repeat `attempt` for as long as waiting may help."""
        failures, answered_before, stopping = 0, self._answered, self._stopping
        while True:
            try:
                result = attempt()
            except ApiFailure as error:
                failures, status = failures + 1, error.status
                self._reached |= status is not None
                if status in (401, 403, 404) or isinstance(error, NotAnApi) or (not self._reached and failures > 2):
                    if status == 404 and not self._answered:
                        raise InputError(f"{error} Check the address and --api-model.") from error
                    raise
                if status is not None and status < 500 and status not in PASSING:
                    raise
                if status == 500 and failures >= ROW_ATTEMPTS and self._answered > answered_before:
                    raise
                wait = max(
                    error.wait, min(FIRST_WAIT * 2 ** min(failures, 20), LONGEST_WAIT) * self._jitter.uniform(0.5, 1)
                )
                if time.monotonic() + wait > self._answered_at + PATIENCE_SECONDS:
                    raise AlambiqueError(f"{error} Run the same command again later.") from error
                if time.monotonic() - self._warned_at > NOTICE_SECONDS:
                    self._warned_at = time.monotonic()
                    log.warning("%s Waiting, and trying again.", error)
                if stopping.wait(wait):
                    raise AlambiqueError(str(error)) from error
            else:
                self._reached = True
                return result


def _options(max_tokens: int, schema: dict[str, Any] | None, is_text: bool, dropped: set[str]) -> dict[str, Any]:
    # Ollama knows only max_tokens, and OpenAI's reasoning models only max_completion_tokens.
    options: dict[str, Any] = {"temperature": 0, "max_tokens": max_tokens}
    if "max_tokens" in dropped and not is_text:
        options["max_completion_tokens"] = max_tokens
    if schema and not is_text:
        shape = {"name": "answer", "schema": schema, "strict": _is_strict(schema)}
        options["response_format"] = {"type": "json_schema", "json_schema": shape}
    return {name: value for name, value in options.items() if name not in dropped}


def _is_strict(schema: dict[str, Any]) -> bool:
    """Say whether OpenAI's strict mode takes this schema, which it does only if no key is optional."""
    inner = [*schema.get("properties", {}).values(), *schema.get("anyOf", ())]
    inner += [schema["items"]] if "items" in schema else []
    complete = len(schema.get("required", ())) == len(schema.get("properties", ()))
    return bool(schema) and complete and all(map(_is_strict, inner))
