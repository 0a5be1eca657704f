"""Log a line now and then, while work takes long."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

EVERY_SECONDS = 10

log = logging.getLogger(__name__)


@contextmanager
def still(doing: str) -> Iterator[None]:
    """Say now and then that work goes on, where it has no steps to count."""
    done = threading.Event()

    def remind() -> None:
        while not done.wait(EVERY_SECONDS):
            log.info("Still %s.", doing)

    (thread := threading.Thread(target=remind, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Progress:
    def __init__(self, total: int, noun: str) -> None:
        self._total, self._noun, self._done, self._said_at = total, noun, 0, time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        if self._done < self._total and time.monotonic() - self._said_at > EVERY_SECONDS:
            log.info("%s of %s %s.", f"{self._done:,}", f"{self._total:,}", self._noun)
            self._said_at = time.monotonic()
