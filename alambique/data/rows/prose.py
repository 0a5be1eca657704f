"""Cut running text into documents of about 3,000 characters, at paragraph ends wherever there are any."""

from collections.abc import Iterable, Iterator

TARGET_CHARS = 3000
LINE_CHARS = 4 * TARGET_CHARS  # the reader hands longer lines over in parts
SHORT_TAIL = 500
UNWRAPPED_LINE = 200


def cut_documents(lines: Iterable[str]) -> Iterator[str]:
    """Yield the documents. A short tail joins the one before it, so that no minimum length drops a file's end."""
    held = ""
    for part in _parts(lines):
        if held and len(part) >= SHORT_TAIL:
            yield _trim(held)
            held = ""
        held += part
    if held.strip():
        yield _trim(held)


def _trim(text: str) -> str:
    return text.lstrip("\n").rstrip()


def _parts(lines: Iterable[str]) -> Iterator[str]:
    text, full = "", False
    for line in lines:
        blank = line.isspace() and line.endswith("\n") and (not text or text.endswith("\n"))
        if blank:
            if text and not text.endswith("\n\n"):
                text += "\n"
            full = len(text) >= TARGET_CHARS
            continue
        if full:
            yield text
            text = ""
        text += line.rstrip() + "\n" if line.endswith("\n") else line
        while len(text) > LINE_CHARS:
            cut = natural_break(text, TARGET_CHARS, 2 * TARGET_CHARS)
            yield text[:cut]
            text = text[cut:]
        # Without blank lines, a long line is a paragraph.
        full = len(text) >= TARGET_CHARS and len(line) > UNWRAPPED_LINE and line.endswith("\n")
    yield text


def natural_break(text: str, low: int, high: int) -> int:
    """Return the first end of a paragraph between `low` and `high`, or else of a line, sentence or word, or `low`."""
    for mark in ("\n\n", ".\n", "\n", ". ", " "):
        if (found := text.find(mark, low, high)) >= 0:
            return found + len(mark)
    return low
