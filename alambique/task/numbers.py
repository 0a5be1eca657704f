"""Read an answer's final number, however it is typeset: in LaTeX, with a unit or a currency, or as a fraction.

Libraries that check maths answers read 1.500 and 2,5 in the English way only, so the reading is done here.
"""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

FINAL = "####"  # GSM8K puts this before the result.
MAX_DIGITS = 200
_CURRENCY = r"(?:R\$|US\$|[$€£¥])"
_DIGITS = r"(?:\d+(?:[.,]\d+|[\u00a0\u202f\u2009]\d{3}(?!\d))*|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}\b)?"
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])[-−](?:{_CURRENCY}\s?)?)?"
    rf"(?:(?P<whole>\d+) (?=\d+/\d))?(?P<digits>{_DIGITS})"
    rf"(?:(?<!/\d)(?<!/\d\d) ?/ ?(?P<below>\d+)(?![\d/]))?"
    r"(?P<percent> ?%)?(?: (?P<scale>mil|thousand|milh(?:ão|ões)|millions?|bilh(?:ão|ões)|billions?)\b)?"
)
_SCALES = {"mil": 10**3, "thou": 10**3, "milh": 10**6, "mill": 10**6, "bilh": 10**9, "bill": 10**9}
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\{([,.])\}(?:\\!)?|([,.])\\!", r"\1\2"),
        (r"(?<=\d)(?:\\[,;: ]|~)(?=\d{3}(?!\d))", "\u202f"),
        (r"\\[,;:! ]|\\q?quad\b|~", " "),
        (r"(-?)\\[dtc]?frac\s*(?:\{\s*(-?)([^{}]+?)\s*\}|(\d))\s*(?:\{\s*([^{}]+?)\s*\}|(\d))", r" \1\2\3\4/\5\6"),
        (r"\s*(?:\\times|\\cdot|[×·x*])\s*10\s*\^\s*\{?([-+]?\d{1,3})\}?", r"e\1"),
        (r"\^\s*\{?\\circ\}?", "°"),
        (r"(?<=[^\W\d_])\}?\^\s*\{?-?\d\}?|(?<=[\d\s])([ckdm]?m)[23]\b", r"\1"),  # This is a unit's exponent.
        (r"\\([$%])|\\[a-zA-Z]+|\\[()\[\]]|[{}]|\*\*|(?<!\\)\$(?!\s?\d)", r"\1"),
    )
]
_VULGAR = re.compile("[¼½¾⅐-⅞]")


def without_markup(text: str) -> str:
    """Return the text with its LaTeX and emphasis rewritten as plain characters."""
    text = _VULGAR.sub(lambda found: " " + unicodedata.normalize("NFKC", found[0]).replace("⁄", "/"), text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return re.sub(" +", " ", text)


def is_number(text: str) -> bool:
    """Say whether the whole text is one number, perhaps with a currency."""
    found = _NUMBER.fullmatch(re.sub(rf"^{_CURRENCY} ?| ?€$", "", without_markup(text).strip()))
    return bool(found and _readings(found))


def final_number(text: str) -> set[Fraction]:
    """Return the readings of the number after ####, or in the last box, or else of the last number.

    English and Portuguese readings both count, so 1,500 is both 1500 and 1.5.
    """
    for marked in (text.partition(FINAL)[2], _last_box(text)):
        plain = without_markup(marked)
        if found := _NUMBER.search(plain.rpartition("=")[2] if "\n" not in plain.strip() else plain):
            spaced = re.match(r"\d{1,3}( \d{3})+(?![\d/])", found.string[found.start("digits") :])
            joined = spaced and _NUMBER.search(found.string.replace(spaced[0], spaced[0].replace(" ", "")))
            return _readings(joined or found)
    last = [*_NUMBER.finditer(without_markup(text))][-1:]
    return _readings(last[0]) if last else set()


def _last_box(text: str) -> str:
    _, opened, rest = text.rpartition("\\boxed{")
    depth = 1
    for place, letter in enumerate(rest if opened else ""):
        if not (depth := depth + (letter == "{") - (letter == "}")):
            return rest[:place]
    return rest if opened else ""


def _readings(found: re.Match[str]) -> set[Fraction]:
    digits = "".join(found["digits"].split())  # Thousands may be set apart by narrow or no-break spaces.
    if len(found[0]) > MAX_DIGITS or not int(found["below"] or 1):
        return set()
    values = {
        Fraction(Decimal(digits.replace(group, "").replace(point, ".")))
        for group, point in (",.", ".,")
        if re.fullmatch(rf"(\d*|[1-9]\d{{0,2}}(\{group}\d{{3}})+)(\{point}\d+)?([eE].+)?", digits)
    }
    values = {int(found["whole"] or 0) + value / int(found["below"] or 1) for value in values}
    if found["scale"]:  # The expected answer may be in units or, as the question asked, in thousands.
        values |= {value * _SCALES[found["scale"][:4]] for value in values}
    return {-value if found["sign"] else value for value in values}
