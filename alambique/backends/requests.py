"""Send many requests to an API at once, wait out its outages, and lose no answer that has been paid for.

A status rarely says whose fault an error is: an empty balance and a flagged input may both be a 400. So when errors
go on, a harmless request is sent. If that is answered the rows are at fault, and otherwise the server is.
"""

import logging
import math
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_random_exponential

from alambique.backends.completions import read_completion
from alambique.backends.dialect import BLAMES, Dialect, Exchange, Request, is_too_long
from alambique.backends.remote import Api, ApiFailure, NotAnApi, TimedOut
from alambique.backends.reply import Reply
from alambique.backends.servers import CUT, Server, padded
from alambique.errors import AlambiqueError, InputError

T = TypeVar("T")
Schema = dict[str, Any]

CONCURRENCY = 8
ANSWER_SECONDS = 600
FIRST_WAIT, LONGEST_WAIT = 0.25, 15.0  # These are seconds. Retry-After may ask for longer.
PATIENCE_SECONDS = 900  # The work stops after this long without one answer.
ROW_ATTEMPTS, RATE_LIMITED_ATTEMPTS, SLOW_ATTEMPTS = 6, 20, 2  # After so many, the row itself is suspected.
FAILURES_IN_A_ROW = 10
PASSING = (408, 409, 425, 429)
NO_CREDIT = re.compile(r"insufficient[ _](quota|balance|credit|funds)|credit balance", re.IGNORECASE)
HARMLESS = "Hello."
PROBE_TOKENS = 16
NOTICE_SECONDS = 30

log = logging.getLogger(__name__)


class OverBudget(Exception):
    """No further request may be sent."""


class Budget:
    """Counts the requests that are sent, retries and probes included, and allows no more than `limit`."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit, self.sent, self._lock = limit, 0, threading.Lock()

    @property
    def left(self) -> int | None:
        return None if self.limit is None else max(self.limit - self.sent, 0)

    def spend(self) -> None:
        with self._lock:
            if self.left == 0:
                raise OverBudget
            self.sent += 1


@dataclass(frozen=True)
class Sending:
    concurrency: int | None = None  # By default it is fitted to the server.
    fields: Mapping[str, Any] = field(default_factory=dict)  # These go into the body of every request.
    budget: Budget = field(default_factory=Budget)
    makes_room: bool = False  # Reasoning is turned off, and an answer that was cut off is asked for with more room.


class Requester:
    def __init__(self, api: Api, model: str | None, sending: Sending) -> None:
        self._api, self._named, self._sending = api, model, sending
        self._server: Server | None = None
        # One request goes first, whose reply tells what the server takes and how many it answers at once.
        self._most_flying = self._window = float(sending.concurrency or 1)
        self._answered_at, self._warned_at = time.monotonic(), -math.inf
        self._reached, self._failures_in_a_row, self._stopping = False, 0, threading.Event()

    @cached_property
    def model(self) -> str:
        return self._named or self._patiently(self._api.only_model, lambda: False)

    @cached_property
    def _dialect(self) -> Dialect:
        return Dialect(self.model, self._sending.fields)

    def replies(
        self, requests: Sequence[Request], max_tokens: int, schema: Schema | None = None
    ) -> Iterator[tuple[int, Reply]]:
        """Yield each request's index with its reply, as they arrive, until the budget is spent.

        The next request is sent only after the caller has taken a reply, so a kill loses just those in flight.
        """
        done: queue.SimpleQueue[tuple[int, Reply | Exception]] = queue.SimpleQueue()
        failure: Exception | None = None
        waiting, flying = iter(range(len(requests))), 0
        self._answered_at, self._stopping = time.monotonic(), threading.Event()
        exchange = partial(Exchange, self._dialect, max_tokens=max_tokens, schema=schema)

        def works(index: int) -> bool:
            return self._is_answered(exchange(requests[index].with_text(-1, HARMLESS)))

        def ask(index: int) -> None:
            try:
                done.put((index, self._ask(exchange(requests[index]), partial(works, index))))
            except Exception as error:
                done.put((index, error))

        try:
            while True:
                for index in islice(waiting, 0 if failure else max(int(self._window) - flying, 0)):
                    threading.Thread(target=ask, args=(index,), daemon=True).start()  # Ctrl-C must not wait for it.
                    flying += 1
                if not flying:
                    break
                (index, reply), flying = done.get(), flying - 1
                if isinstance(reply, Reply):
                    yield index, reply
                    failure = failure or self._outage(reply, partial(works, index))
                elif failure is None or isinstance(failure, OverBudget):
                    failure = reply
                if failure and not isinstance(failure, OverBudget):
                    self._stopping.set()  # The answers in flight are still taken, but nothing is tried again.
        finally:
            self._stopping.set()
        if failure and not isinstance(failure, OverBudget):
            raise failure

    def _outage(self, reply: Reply, works: Callable[[], bool]) -> AlambiqueError | None:
        """Return the error to stop with, if this reply ends a run of failures that are not their rows' fault."""
        self._failures_in_a_row = self._failures_in_a_row + 1 if reply.failed else 0
        if self._failures_in_a_row < FAILURES_IN_A_ROW:
            return None
        self._failures_in_a_row = 0
        advice = "No answer is lost. Fix that, then run the same command again."
        return None if works() else AlambiqueError(f"every request is refused. {reply.refusal} {advice}")

    def _ask(self, exchange: Exchange, works: Callable[[], bool]) -> Reply:
        """Return the request's last reply, with the tokens of all that were paid for."""
        read = wrote = 0
        while True:
            try:
                reply, again = self._patiently(partial(self._attempt, exchange), works)
            except ApiFailure as error:
                if self._is_fatal(error):
                    raise
                if exchange.reword(error):
                    continue
                reply, again = Reply("", True, refusal=str(error), failed=True), False
            read, wrote = read + reply.prompt_tokens, wrote + reply.completion_tokens
            if not again:
                return replace(reply, prompt_tokens=read, completion_tokens=wrote)

    def _attempt(self, exchange: Exchange) -> tuple[Reply, bool]:
        """Return a reply, and whether the request has since been changed and is worth sending again."""
        started, body = time.monotonic(), exchange.body()
        completion = self._post(exchange.path, body)
        reply, reasoned = read_completion(completion, exchange.request.texts[-1])
        if reply.failed:
            return reply, False
        self._answered_at = time.monotonic()
        server = self._server or self._meet(completion, self._answered_at - started)
        self._window = min(self._window + 1 / self._window, self._most_flying)
        if server.ignores_tools and "tools" in body and "tools" not in self._sending.fields:
            self._dialect.unsupported.add("tools")
            return reply, True
        exchange.accept(reply)
        if server.overflowed(reply) or (
            server.may_have_cut(exchange.request, reply) and self._was_cut(exchange, reply)
        ):
            return replace(reply, refusal=CUT, failed=True), False
        return reply, self._sending.makes_room and not reply.refusal and exchange.make_room(reply, reasoned)

    def _meet(self, completion: dict[str, Any], seconds: float) -> Server:
        server = self._server = Server.of(self._api, self.model, completion)
        # Even if an unknown server answers one request at a time, the last in its queue must not time out.
        in_time = max(1, min(CONCURRENCY, ANSWER_SECONDS // (2 * max(seconds, 1e-3))))
        self._most_flying = self._window = float(self._sending.concurrency or server.slots or in_time)
        return server

    def _post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        self._sending.budget.spend()
        return self._api.post(path, body, ANSWER_SECONDS)

    def _was_cut(self, exchange: Exchange, reply: Reply) -> bool:
        probe = exchange.probe(padded(exchange.request), PROBE_TOKENS)
        try:
            return read_completion(self._post(exchange.path, probe), "")[0].prompt_tokens == reply.prompt_tokens
        except ApiFailure as error:
            return not is_too_long(error)  # A server that refuses a long prompt does not cut one.

    def _is_answered(self, exchange: Exchange) -> bool:
        try:
            reply, _ = read_completion(self._post(exchange.path, exchange.body()), "")
        except (ApiFailure, OverBudget):
            return False
        return not reply.failed

    def _is_fatal(self, error: ApiFailure) -> bool:
        """Say whether no other row could fare better."""
        strange = not self._reached or (isinstance(error, NotAnApi) and self._server is None)
        return strange or error.status in (401, 402, 404) or bool(NO_CREDIT.search(error.said))

    def _may_pass(self, error: BaseException) -> bool:
        """Say whether waiting may help."""
        if not isinstance(error, ApiFailure):
            return False
        self._reached |= error.status is not None or isinstance(error, NotAnApi)
        if error.status == 404 and self._server is None:
            raise InputError(f"{error} Check the address and --api-model.") from error
        if (self._reached and self._is_fatal(error)) or is_too_long(error):
            return False
        if error.status == 500 and re.search(f"{BLAMES['system']}|--jinja|response_format", error.said, re.IGNORECASE):
            return False  # llama-server reports a template's objections as its own fault.
        return error.status is None or error.status >= 500 or error.status in PASSING

    def _patiently(self, attempt: Callable[[], T], works: Callable[[], bool]) -> T:
        """Repeat `attempt` for as long as waiting may help. `works` says whether other requests are answered."""
        backoff, stopping, others_work = (
            wait_random_exponential(FIRST_WAIT, LONGEST_WAIT, min=FIRST_WAIT),
            self._stopping,
            False,
        )

        def gives_up(state: RetryCallState) -> bool:
            nonlocal others_work
            error = _error_of(state)
            if others_work or (not self._reached and state.attempt_number > 2):
                return True
            if time.monotonic() + state.upcoming_sleep > self._answered_at + PATIENCE_SECONDS:
                if error.wait or not works():
                    raise AlambiqueError(f"{error} Run the same command again later.") from error
                return True
            others_work = not error.wait and state.attempt_number % _attempts_for(error) == 0 and works()
            return False

        def sleep(seconds: float) -> None:
            if stopping.wait(seconds):
                raise AlambiqueError("the work has stopped.")

        result = Retrying(
            retry=retry_if_exception(self._may_pass),
            wait=lambda state: max(_error_of(state).wait, backoff(state)),
            stop=gives_up,
            before_sleep=self._slow_down,
            sleep=sleep,
            reraise=True,
        )(attempt)
        self._reached = True
        return result

    def _slow_down(self, state: RetryCallState) -> None:
        error = _error_of(state)
        if error.status == 429 or isinstance(error, TimedOut):
            self._window = max(self._window / 2, 1)
        if isinstance(error, TimedOut):  # A rate limit passes, but a server's slots stay as few.
            self._most_flying = self._window
        if time.monotonic() - self._warned_at > NOTICE_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("%s Waiting, and trying again.", error)


def _error_of(state: RetryCallState) -> ApiFailure:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, ApiFailure)
    return error


def _attempts_for(error: ApiFailure) -> int:
    return (
        SLOW_ATTEMPTS if isinstance(error, TimedOut) else RATE_LIMITED_ATTEMPTS if error.status == 429 else ROW_ATTEMPTS
    )
