"""SIGINT and SIGTERM as a request to pause, acted on at once where work may be thrown away, and later elsewhere."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Pause(BaseException):
    """Not an Exception, so that no library's `except Exception` swallows it."""


class Signals:
    def __init__(self) -> None:
        self.requested = False
        self._immediate = False

    def _handle(self, *_: object) -> None:
        self.requested = True
        if self._immediate:
            self._immediate = False  # a second signal must not cut the saving short
            raise Pause

    @contextmanager
    def installed(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def abandonable(self, alone: bool = True) -> Iterator[None]:
        """A process that is not `alone` only takes note: all must leave at the same point, or the others hang."""
        self._immediate = alone
        try:
            if alone and self.requested:
                raise Pause
            yield
        finally:
            self._immediate = False
