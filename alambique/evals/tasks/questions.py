"""Read multiple-choice questions, in the layouts of ENEM, OAB, ARC, MMLU, ASSIN2, Story Cloze and spreadsheets."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count, groupby, takewhile
from string import ascii_lowercase
from typing import Any

from alambique.data.files.header import (
    IDENTIFIER,
    Header,
    Named,
    ambiguous,
    field_key,
    flag,
    found,
    is_numbering,
    likely_texts,
    plain_name,
)
from alambique.data.rows import columns
from alambique.data.rows.cells import is_blank, listed
from alambique.data.rows.source import Row, as_text, exam_rows
from alambique.evals.tasks.marks import is_scored, marked_option

OPTIONS = (*columns.OPTIONS, "targetscores", "mc1targets")
ASKED = ("question", "query", "pergunta", "questao", "enunciado", "instruction", "prompt", "goal", "ctx")
TEXT = ("input", "text", "texto")  # One of these is the question if no other is, and else its passage.
PASSAGE = (*columns.CONTEXT, "premise", "textobase", "textodeapoio", "article", "paragraph")
ANSWER = (
    *("gold", "answerkey", "answerindex", "answer", "label", "gabarito", "resposta", "correta", "correct", "target"),
    *("answerrightending", "entailmentjudgment", "entailment", "respostacorreta", "alternativacorreta"),
    "correctanswer",
)
OPTION_COLUMN = re.compile(
    r"(option|choice|answer|opcao|alternativa|alternative|ending|sol|(?:randomfifth)?sentencequiz|)([a-z]|\d\d?)"
)
STORY = tuple(f"inputsentence{number}" for number in range(1, 5))
ANNULLED = ("anulado", "anulada", "annulled", "nullified", "cancelled", "canceled")
FIGURE = "[[placeholder]]"  # ENEM writes this for a picture, which `description` puts into words.
MAX_OPTIONS = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    text: str
    options: list[str]
    right: int
    fields: dict[str, Any] = field(default_factory=dict, compare=False)  # These are the file's cells.


@dataclass(frozen=True)
class _Unkeyed:
    row: Row
    text: str
    options: list[str]
    labels: list[str]  # These are the file's own names for the options, if it has any.
    key: Any


def read_questions(spec: str, named: Named | None = None) -> list[Question | None]:
    """Return a file's questions, with None for each annulled one."""

    def is_header(names: list[str]) -> bool:
        header = Header(names, named)
        return _asks(header) and header.offers(ANSWER, "answer", "label")

    questions: list[Question | None] = []
    rows = exam_rows(spec, named, is_header, lambda row: (row.file, _parse(row)), _mmlu_header)
    for _, group in groupby(rows, lambda pair: pair[0]):
        items = [item for _, item in group]
        read_key = _key_reading([item for item in items if item])
        questions += [
            Question(item.text, item.options, read_key(item) or 0, item.row.fields) if item else None for item in items
        ]
    return questions


def _asks(header: Header) -> bool:
    return header.offers((*ASKED, *TEXT, *PASSAGE, STORY[0], "hypothesis"), "question", "prompt", "text")


def _mmlu_header(first_row: list[str]) -> list[str] | None:
    """Return the column names of MMLU's own files, which have no header."""
    return ["question", *"ABCD", "answer"] if len(first_row) == 6 and first_row[-1] in tuple("ABCD") else None


def _parse(row: Row) -> _Unkeyed | None:
    key = row.find("answer", ANSWER, "label")
    if not (row.header.given("question", "prompt", "text") or _asks(row.header)):
        raise ValueError(_missing(row))
    if plain_name(str(key)) in ANNULLED or plain_name(str(row.find("annulled", ANNULLED))) in ("true", "1", "sim"):
        return None
    key = as_text(key, "answer") if isinstance(key, str) else key
    given = row.find("options", OPTIONS)
    if row.header.has("hypothesis") and given is None and key is not None:
        return _entailment(row, key)
    passages, asked = _question(row)
    if isinstance(asked, dict):  # ARC's own release nests them.
        given, asked = asked.get("choices"), asked.get("stem")
    story = " ".join(as_text(row.find("question", [name]), name) for name in STORY if row.header.has(name)).strip()
    parts = [*passages, story or as_text(asked, "question")]
    labelled = _options(given) if given is not None else _option_columns(row)
    texts = ["\n".join(part.strip() for part in parts if part), *(as_text(o, "choices") for _, o in labelled)]
    described = row.find("description", ["description"]) if any(FIGURE in text for text in texts) else None
    descriptions = iter(described if isinstance(described := listed(described), list) else ())
    text, *options = (
        re.sub(re.escape(FIGURE), lambda _: as_text(next(descriptions, ""), "description"), part).strip()
        for part in texts
    )
    if key is None:
        if not (marked := marked_option(given, options)):
            blank = 'the question has no answer. Give one, or mark it "annulled".'
            raise ValueError(blank if _has_key(row) else _missing(row))
        options, key, labelled = *marked, [(str(place), "") for place in range(len(options))]
    if not options:
        raise ValueError("no choices. Give them as a list, named with --column options=NAME, or in columns A, B, C.")
    if not (text and all(options) and 2 <= len(options) <= MAX_OPTIONS):
        raise ValueError(f"a question needs a text and 2 to {MAX_OPTIONS:,} choices, none empty. Fix the row.")
    return _Unkeyed(row, text, options, [field_key(str(label)) for label, _ in labelled if label != ""], key)


def _has_key(row: Row) -> bool:
    return row.header.offers(ANSWER, "answer", "label")


def _missing(row: Row) -> str:
    options = _option_names(row).values()
    asked = next((name for name in likely_texts(row.fields) if name not in options), "NAME")
    flags = [] if _asks(row.header) else [flag("question", asked)]
    if not _has_key(row):
        listing = row.column(OPTIONS, "options")
        labelled = _options(row.fields[listing]) if listing else _option_columns(row)
        item = _Unkeyed(row, "", [str(text) for _, text in labelled], [], None)
        others = (
            name for name in reversed(row.fields) if name not in (*options, listing) and not IDENTIFIER.search(name)
        )
        keys = (
            name for name in others if any(read(replace(item, key=row.fields[name])) is not None for read in READINGS)
        )
        if not (key := next(keys, None)):
            return f'no column says which choice is right {found(row.fields)}. Add one called "answer".'
        flags.append(flag("answer", key))
    return f"expected a question, its choices and the answer {found(row.fields)}. Name them: {' '.join(flags)}."


def _question(row: Row) -> tuple[list[str], Any]:
    """Return a row's passages and its question. A column that only numbers the questions is neither."""
    filled = [name for name in row.header.every((*ASKED, *TEXT)) if not is_blank(row.fields[name])]
    worded = [name for name in filled if not is_numbering(row.fields[name])]
    asked = row.header.given("question", "prompt", "text") or next(iter(worded or filled), None)
    if asked in filled and not worded:
        options = _option_names(row).values()
        others = [name for name in likely_texts(row.fields) if name not in (*options, *row.usage.roles, asked)]
        if others and " " in row.fields[others[0]].strip():
            raise ambiguous("question", [others[0], str(asked)])
    # A statement beside a question, and a text beside either, is the passage that the question is about.
    passages = [row.column(PASSAGE, "context")]
    passages += [name for name in worded[::-1] if name != asked and field_key(name) in (*TEXT, "enunciado")]
    passages += [row.header.given("text")] if row.header.given("question", "prompt") else []
    question = row.take(asked, "question")
    whole = question if isinstance(question, str) else None  # A text that holds the question is the row, rendered.
    names = [name for name in passages if name and not (whole and name in worded and whole in str(row.fields[name]))]
    return [as_text(row.take(name, "context"), name) for name in names], question


def _entailment(row: Row, key: Any) -> _Unkeyed:
    """Return a row of ASSIN2 as a question in Portuguese."""
    if str(key).strip().isdigit() and not row.header.has("entailmentjudgment"):  # Data sets number these both ways.
        raise ValueError(f"the label {key} may mean either answer. Write it as Entailment or None.")
    premise, hypothesis = (as_text(row.find(name, [name]), name).strip() for name in ("premise", "hypothesis"))
    text = f"Premissa: {premise}\nHipótese: {hypothesis}\nA hipótese decorre da premissa?\nResposta:"
    return _Unkeyed(row, text, ["Não", "Sim"], ["none", "entailment"], key)


def _options(cell: Any) -> list[tuple[Any, Any]]:
    """Return the (label, text) pairs of a cell that lists the choices."""
    given = listed(cell)
    if isinstance(given, dict):
        if is_scored(given):
            return [("", text) for text in given.get("choices", given)]
        if not isinstance(texts := given.get("text"), list):
            return list(given.items())
        labels = given.get("label")
        labels = labels if isinstance(labels, list) and len(labels) == len(texts) else [""] * len(texts)
        return list(zip(labels, texts, strict=True))
    if not isinstance(given, list):
        raise ValueError(f'the choices {given!r:.40} are not a list. Write them as ["a", "b"].')
    return [(each.get("label", ""), each.get("text")) if isinstance(each, dict) else ("", each) for each in given]


def _option_names(row: Row) -> dict[str, str]:
    """Return the longest run of columns such as A, B, C or option1, option2, by label. A lone `n` is in no run."""
    families: dict[str, dict[str, str]] = {}
    for name in row.header.every(dict.fromkeys(map(field_key, row.fields))):
        if match := OPTION_COLUMN.fullmatch(field_key(name)):
            families.setdefault(match[1], {})[match[2].lstrip("0") or "0"] = name
    runs = [
        {label: family[label] for label in takewhile(family.__contains__, labels)}
        for family in families.values()
        for labels in (iter(ascii_lowercase), map(str, count(0)), map(str, count(1)))
    ]
    return max(runs, key=len, default={})


def _option_columns(row: Row) -> list[tuple[Any, Any]]:
    """Return the (label, text) pairs of the option columns. A question with fewer choices leaves the last empty."""
    ordered = [(label, row.take(name, "options")) for label, name in _option_names(row).items()]
    while ordered and ordered[-1][1] is None:
        ordered.pop()
    return ordered


def _place(wanted: str, among: list[str]) -> int | None:
    return among.index(wanted) if wanted in among else None


def _numbered_from(first: int) -> Callable[[_Unkeyed], int | None]:
    return lambda item: _place(
        str(item.key).strip().removesuffix(".0"), [str(first + index) for index in range(len(item.options))]
    )


def _by_label(item: _Unkeyed) -> int | None:
    labels = item.labels if len(item.labels) == len(item.options) else list(ascii_lowercase[: len(item.options)])
    key = plain_name(str(item.key)).strip("(). ")
    if (column := OPTION_COLUMN.fullmatch(field_key(key))) and column[1] and column[2] in labels:
        key = column[2]  # COPA's classes are called after the options' columns.
    return _place(key, labels)


def _by_text(item: _Unkeyed) -> int | None:
    return _place(item.key.strip(), item.options) if isinstance(item.key, str) else None


READINGS = (_by_label, _by_text, _numbered_from(0), _numbered_from(1))


def _key_reading(items: list[_Unkeyed]) -> Callable[[_Unkeyed], int | None]:
    """Choose one reading of the answers for a whole file, since "1" may mean the first choice or the second."""
    best = max(READINGS, key=lambda reading: sum(reading(item) is not None for item in items))
    for item in items:
        if best(item) is None:
            with item.row.blamed():
                raise ValueError(
                    f"the answer {item.key!r:.40} names none of the {len(item.options)} choices in the way that the "
                    "other rows do. Give a letter, a number from 0 or the choice's text, the same in every row."
                )
    if best is READINGS[2] and len(items) >= 20 and all(map(best, items)):
        log.warning(
            "%s: no answer is 0, yet they are read as numbers from 0. Letters leave no doubt.", items[0].row.file
        )
    return best
