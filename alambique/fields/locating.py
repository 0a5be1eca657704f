"""Find where a value stands in its input, and work out in which spelling a field's values stand there."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cache, cached_property, lru_cache
from typing import Any

from alambique.runtime.spelling import Spelling
from alambique.runtime.words import split_words

LANGUAGES = ("en", "pt")
DATE_FORMS = ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%H:%M", "%H:%M:%S", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M")
LONGEST_PHRASE = 9  # A number or a date has at most this many words.
SAMPLE = 150
# A spelling other than the plain one must find this much more of a field's values, since it may need a parser.
GAIN = 0.03
_JOINERS = frozenset(".,/:-º°") | {"e", "and", "de", "of", "da", "às", "at", "m"}
_ENDINGS = frozenset({"st", "nd", "rd", "th", "h", "hs", "horas", "am", "pm", "tarde", "noite", "manhã"})

Place = tuple[int, int]  # These are the first word and the stop.


class Text:
    """An input, cut into words."""

    def __init__(self, text: str) -> None:
        self.text, self.words = text, split_words(text)

    @cached_property
    def _edges(self) -> tuple[dict[int, int], dict[int, int]]:
        starts = {start: at for at, (start, _) in enumerate(self.words)}
        return starts, {end: at + 1 for at, (_, end) in enumerate(self.words)}

    def place(self, start: int, end: int) -> Place | None:
        """Return the words that these characters are, or None if they cut a word."""
        starts, ends = self._edges
        return (starts[start], ends[end]) if start in starts and end in ends and start < end else None

    def span(self, place: Place) -> str:
        return self.text[self.words[place[0]][0] : self.words[place[1] - 1][1]]

    def locate(self, value: Any, spelling: Spelling) -> list[Place]:
        """Return each place that reads as `value`, in order. Of two that overlap, the longer is kept."""
        if isinstance(value, bool | dict | list) or value in (None, ""):
            return []
        found: list[Place] = []
        for place in self._candidates(value, spelling):
            if not (found and place[0] < found[-1][1]) and spelling.read(self.span(place)) == value:
                found.append(place)
        return found

    def _candidates(self, value: Any, spelling: Spelling) -> Iterator[Place]:
        if spelling.kind in ("number", "date"):
            yield from self._phrases(spelling)
        elif spelling.kind == "digits":
            pattern = r"[ ./()-]{0,2}".join(map(re.escape, str(value)))
            yield from filter(None, (self.place(*match.span()) for match in re.finditer(pattern, self.text)))
        elif isinstance(value, str):
            text, wanted = (self.text, value) if spelling.kind == "text" else (self.text.lower(), value.lower())
            start = text.find(wanted)
            while start >= 0:
                yield from filter(None, [self.place(start, start + len(wanted))])
                start = text.find(wanted, start + 1)

    def _phrases(self, spelling: Spelling) -> Iterator[Place]:
        """Yield the runs of words that a parser might read, from left to right and the longest first."""
        words = [self.text[start:end].lower() for start, end in self.words]
        roles = [_role(word, spelling.language, spelling.kind == "date") for word in words]
        for first, role in enumerate(roles):
            if role == "part" or (words[first] == "-" and spelling.kind == "number"):
                stop = first + 1
                while stop < min(len(roles), first + LONGEST_PHRASE) and roles[stop]:
                    stop += 1
                yield from ((first, end) for end in range(stop, first, -1) if roles[end - 1] in ("part", "ending"))


@lru_cache(1 << 16)
def _role(word: str, language: str, in_date: bool) -> str | None:
    from text_to_num import alpha2digit

    if word in _JOINERS:
        return "joiner"
    if alpha2digit(word, language, 0)[:1].isdigit() or (in_date and word in _months(language)):
        return "part"
    return "ending" if in_date and word in _ENDINGS else None


@cache
def _months(language: str) -> frozenset[str]:
    from dateparser.languages.loader import default_loader

    names, months = default_loader.get_locale(language).info, default_loader.get_locale("en").info
    keys = [
        "january",
        "february",
        "march",
        "april",
        "may",
        "june",
        "july",
        "august",
        "september",
        "october",
        "november",
        "december",
    ]
    return frozenset(name.lower() for key in keys for name in (*names[key], *months[key]))


def best_spelling(values: Sequence[tuple[Text, Any]]) -> tuple[Spelling, float]:
    """Return the spelling in which most of the values stand in their inputs, and the share that do."""
    sample = values[:: 1 + len(values) // SAMPLE]

    def share(spelling: Spelling) -> float:
        return sum(bool(text.locate(value, spelling)) for text, value in sample) / max(len(sample), 1)

    best = Spelling(), share(Spelling())
    for spelling in _spellings([value for _, value in sample]) if best[1] <= 1 - GAIN else ():
        if (found := share(spelling)) > best[1] + (GAIN if best[0] == Spelling() else 0):
            best = spelling, found
    return best


def _spellings(values: Sequence[Any]) -> Iterator[Spelling]:
    def mostly(matches: Sequence[Any]) -> bool:
        return sum(map(bool, matches)) > len(values) / 2

    texts = [value for value in values if isinstance(value, str)]
    forms = ["int" if all(isinstance(value, int) for value in values) else "float"] if not texts else []
    if mostly([re.fullmatch(r"-?\d+(\.\d+)?", text) for text in texts]):
        yield Spelling("digits")
        decimals = {len(text.partition(".")[2]) for text in texts}
        forms.append(f"%.{min(decimals)}f" if len(decimals) == 1 else "%.12g")
    elif texts:
        yield from map(Spelling, ("lower", "upper", "title"))
    if any(not isinstance(value, bool | dict | list) for value in values):
        yield from (Spelling("number", language, form) for form in forms for language in LANGUAGES)
    for form in DATE_FORMS:
        if mostly(dates := [_parsed_date(text, form) for text in texts]):
            year = Counter(date.year for date in dates if date).most_common(1)[0][0]
            yield from (Spelling("date", language, form, max(year, 1970)) for language in LANGUAGES)


def _parsed_date(text: str, form: str) -> datetime | None:
    try:
        return datetime.strptime(text, form)
    except ValueError:
        return None
