"""Run the chat's loop: a line in, a reply out. Replies and verdicts go to stdout, and all else to stderr."""

import io
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from alambique.data.files.data_file import is_unicode
from alambique.errors import InputError
from alambique.serve.judge import Judge, NoVerdict

if TYPE_CHECKING:
    from alambique.serve.conversation import Conversation

# Control characters but tab and newline, marks that reorder a line, and halves of surrogate pairs. A sequence that has
# lost its ESC is plain text, however it was cut into tokens.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
MAX_CHARS = 1_000_000
HELP = "/reset starts again, /exit or Ctrl-D leaves, Ctrl-C stops a reply, and \\ at a line's end continues it."

log = logging.getLogger(__name__)


def printable(text: str) -> str:
    return CONTROLS.sub("", text)


def talk(conversation: "Conversation", judge: Judge | None) -> None:
    typed = sys.stdin.isatty()
    if typed:
        log.info(HELP)
    for number, message in _messages(typed):
        if message in ("/exit", "/quit"):
            return
        if message == "/reset":
            conversation.reset()
            log.info("(The conversation starts again.)")
            continue
        try:
            _reply(conversation, message)
        except InputError as error:
            if not typed:  # nobody is there to try again, and later replies would answer the wrong lines
                raise InputError(f"stdin, line {number}: {error}") from error
            log.warning("%s", error)
            continue
        if conversation.shortened == "interrupted":
            if not typed:
                raise KeyboardInterrupt
        elif judge:
            _assess(judge, conversation, typed)


def _reply(conversation: "Conversation", message: str) -> None:
    if not is_unicode(message) or "\0" in message:
        raise InputError("the message is not valid UTF-8. Save it, or set the terminal, as UTF-8.")
    if len(message) > MAX_CHARS:
        raise InputError(f"the message has over {MAX_CHARS:,} characters, which is the limit. Shorten it.")
    conversation.answer(message, lambda piece: print(printable(piece), end="", flush=True))
    print(flush=True)
    if conversation.shortened:
        log.info("(The reply was %s.)", conversation.shortened)


def _assess(judge: Judge, conversation: "Conversation", typed: bool) -> None:
    try:
        verdict = printable(judge.assess(conversation.turns))
    except NoVerdict as error:
        log.warning("%s The conversation goes on without this verdict.", printable(str(error)))
    except KeyboardInterrupt:
        if not typed:
            raise
        log.info("(The judge was interrupted.)")
    else:
        print("\n".join(f"judge: {line}" for line in verdict.splitlines() if line.strip()), flush=True)


def _messages(typed: bool) -> Iterator[tuple[int, str]]:
    """Yield each message with the number of its last line."""
    begun, number = "", 0
    lines = _typed_lines(lambda: "... " if begun else "\n>>> ") if typed else _piped_lines()
    for number, line in enumerate(lines, 1):
        if line.endswith("\\"):
            begun += line[:-1] + "\n"
            continue
        message, begun = (begun + line).strip(), ""
        if message:
            yield number, message
    if begun.strip():
        yield number, begun.strip()


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return (line.rstrip("\r\n") for line in sys.stdin)


def _typed_lines(prompt: Callable[[], str]) -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if sys.stdout.isatty():
                yield input(prompt())
            else:  # `input` would write its prompt among the replies
                print(prompt(), end="", file=sys.stderr, flush=True)
                yield input()
    print(file=sys.stderr)
