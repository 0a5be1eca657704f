"""Read a span of the input as the value that it stands for: "twenty" as 20, or "5 de março" as a date."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache
from typing import Any

PARSERS = {"number": ("text2num",), "date": ("text2num", "dateparser")}  # A release lists those that it needs.
_CASES: dict[str, Callable[[str], str]] = {"text": str, "lower": str.lower, "upper": str.upper, "title": str.title}
_LONGEST = 100


@dataclass(frozen=True)
class Spelling:
    kind: str = "text"  # This is text, lower, upper, title, digits, number or date.
    language: str = ""  # This is en or pt. It decides the decimal sign, and whether the day comes first.
    form: str = ""  # For a date this is a strftime format. For a number it is int, float or a %-format.
    year: int = 2000  # A date that names no year is of this one.

    def read(self, span: str) -> Any:
        """Return the span's value, or None if it spells none."""
        if self.kind in _CASES:
            return _CASES[self.kind](span)
        if self.kind == "digits":
            return re.sub(r"\D", "", span) or None
        if len(span) > _LONGEST:
            return None
        if self.kind == "date":
            date = _date(span.lower(), self.language, self.year, "%H" in self.form, "%d" in self.form)
            return date and date.strftime(self.form)
        if (number := _number(span.lower(), self.language)) is None or (self.form == "int" and number % 1):
            return None
        return int(number) if self.form == "int" else number if self.form == "float" else self.form % number


@lru_cache(1 << 14)
def _number(span: str, language: str) -> float | None:
    from text_to_num import text2num

    group, point = (".", ",") if language == "pt" else (",", ".")
    if re.fullmatch(rf"-?(\d+|\d{{1,3}}(\{group}\d{{3}})+)(\{point}\d+)?", span):
        return float(span.replace(group, "").replace(point, "."))
    try:
        return float(span if re.fullmatch(r"-?\d+\.\d+", span) else text2num(span, language))
    except ValueError:
        return None


@cache
def _date_parser(language: str, year: int, whole_date: bool) -> Any:
    from dateparser.date import DateDataParser

    settings = {"PARSERS": ["absolute-time"], "RELATIVE_BASE": datetime(year, 1, 1)}
    return DateDataParser([language], settings=settings | ({"REQUIRE_PARTS": ["day", "month"]} if whole_date else {}))


@lru_cache(1 << 16)
def _date(span: str, language: str, year: int, has_time: bool, has_day: bool) -> datetime | None:
    from text_to_num import alpha2digit

    # dateparser knows neither Portuguese number words and ordinals, nor hours such as 14h30.
    span = re.sub(r"[º°ª]", "", alpha2digit(span, language, 0))
    span = re.sub(r"(\d)\s?h(?:oras?|s)?(\d\d)?\b", lambda hour: f"{hour[1]}:{hour[2] or '00'}", span)
    span = re.sub(r"da (tarde|noite)", "pm", span).replace("da manhã", "am")
    if has_time and not re.search(r"\d:\d|[ap]\.?m", span):
        return None
    try:
        return _date_parser(language, year, has_day).get_date_data(span).date_obj
    except (ValueError, OverflowError):
        return None
