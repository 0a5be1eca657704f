"""Read a task's examples: each input, with its answer and that answer's origin where it has one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from typing import Any, Literal, get_args

from alambique.config.values import Blank
from alambique.data.files.header import Named, field_key
from alambique.data.files.splits import Purpose
from alambique.data.files.tables import is_heading
from alambique.data.rows.answers import label_text, one_form_of_labels, respelled_fields, with_types
from alambique.data.rows.blanks import blanks_are_none
from alambique.data.rows.cells import clean, is_blank
from alambique.data.rows.columns import ANSWER, ANY_OF, CHOSEN, CLASS, LABEL, ORIGIN, SPANS, is_header, shape_of
from alambique.data.rows.documents import blank_answer, is_unwanted, to_question
from alambique.data.rows.joining import as_named, is_joined
from alambique.data.rows.logs import Call, call_in, conversations_of
from alambique.data.rows.review_sheet import is_review, with_fix
from alambique.data.rows.source import MAX_ROWS, Row, exam_rows
from alambique.data.rows.spans import Span, read_spans
from alambique.errors import InputError
from alambique.task.prompts import Prompt

Origin = Literal["given", "corrected", "teacher", "written"]
Role = Literal["label", "completion"]

PURPOSES: Mapping[str, Purpose] = {"--test": "test", "--valid": "validation"}


@dataclass(frozen=True, slots=True)
class Example:
    row: Row
    prompt: Prompt  # It is laid out as training will lay out the row once it has a `completion`.
    answer: str | None  # "" is the answer "none", and None is no answer yet. Several labels are a JSON list.
    answer_role: Role
    origin: Origin = "given"
    spans: tuple[Span, ...] = ()  # Each is a type, a start and an end in the text of the prompt's last turn.


def read_rows_by_flag(
    specs: Mapping[str, Sequence[str]], columns: Named | None, blank: Blank = "auto", join_labels: bool = True
) -> dict[str, list[Example]]:
    """Read the files of each flag, with all their answers in one form. Only the rows of --data may lack an answer."""
    found: dict[str, list[Example]] = {flag: [] for flag in specs}
    for flag, paths in specs.items():
        # A file that must have every answer agrees with the files before it on what a blank means.
        has_none = any(row.answer == "" for rows in found.values() for row in rows)
        meaning = "none" if has_none and flag != "--data" else blank
        found[flag] = _read_together(paths, columns, meaning, PURPOSES.get(flag, "train"))
        if flag != "--data" and (lacking := next((row for row in found[flag] if row.answer is None), None)):
            with lacking.row.blamed():
                raise ValueError(f"{flag} takes rows with answers, and this has none. Add a completion or a label.")
    settled = iter(_in_one_form(list(chain.from_iterable(found.values())), join_labels))
    return {flag: [next(settled) for _ in rows] for flag, rows in found.items()}


def read_examples(
    spec: str, columns: Named | None = None, blank: Blank = "auto", purpose: Purpose = "train"
) -> list[Example]:
    """Return every row of a file, whether or not it has an answer. `blank` is the recipe key data.blank."""
    return _read_together([spec], columns, blank, purpose)


def _read_together(specs: Sequence[str], columns: Named | None, blank: Blank, purpose: Purpose) -> list[Example]:
    """Return the rows of several paths. Logged calls come last, since a Batch result may be in a later file."""
    columns = as_named(columns)
    layouts: dict[tuple[str, ...], _Layout] = {}
    found: list[Example | Call] = []

    def known(names: Sequence[str]) -> bool:
        return is_review(names) or is_header(names, columns, asking=True)

    def parse(row: Row) -> Example | Call:
        if not is_review(row.fields):
            return call_in(row) or _example(layouts, row)
        row.usage.own_form = True
        return _example(layouts, Row(row.file, row.place, with_fix(row.fields)))

    for spec in specs:
        found += exam_rows(spec, columns, known, parse, purpose=purpose)
        if len(found) > MAX_ROWS:
            raise InputError(f"{spec}: with it there are over {MAX_ROWS:,} rows, the limit. Give a part of them.")
    files = groupby((each for each in found if isinstance(each, Example)), lambda each: id(each.row.file))
    examples = [each for _, rows in files for each in _settled(list(rows), blank)]
    for row in conversations_of([each for each in found if isinstance(each, Call)]):
        with row.blamed():
            examples.append(replace(example_of(row), origin="teacher"))
    return examples


def example_of(row: Row, layouts: "dict[tuple[str, ...], _Layout] | None" = None) -> Example:
    """Return one row's example. With no other rows to judge by, a blank answer is no answer.

    Give the rows of one file the same `layouts`, at first empty, which remember what their columns mean.
    """
    example = _example({} if layouts is None else layouts, row)
    return example if example.answer else replace(example, answer=None)


def _settled(examples: list[Example], blank: Blank) -> Iterator[Example]:
    """Give one file's blank answers their meaning. A blank that has an origin is an answer that a job wrote."""
    answers = [each.answer if each.answer or _is_empty_string(each) else None for each in examples]
    none = blanks_are_none(examples[0].row.file, answers, blank)
    for example, answer in zip(examples, answers, strict=True):
        if example.answer != "" or not is_blank(example.row.fields.get(ORIGIN)):
            yield example
        else:
            yield example if none and (answer == "" or blank == "none") else replace(example, answer=None)


def _is_empty_string(example: Example) -> bool:
    """Say whether an answer is a blank that could mean either thing: not a null, and with no origin."""
    row = example.row
    if example.answer != "" or not is_blank(row.fields.get(ORIGIN)):
        return False
    name = _label_column(row) or shape_of(row.fields, row.named, asking=True).columns.get("completion")
    return name is None or isinstance(row.fields[name], str)


@dataclass(frozen=True)
class _Layout:
    """Holds what a row's column names settle, so that it is worked out once for each set of names."""

    asked: str | None
    answer: str | None
    label: str | None
    plain: bool  # No other column shapes the prompt or the answer.
    bare: bool
    by_name: bool  # Otherwise the prompt is the one column that holds words, which each row must confirm.


def _layout(row: Row) -> _Layout:
    if len(row.fields) == 1 and not is_heading(name := next(iter(row.fields))):
        raise ValueError(f'the header {name!r:.60} looks like a row. Put a line that says "text" above it.')
    shape, completed = (shape_of(each, row.named, asking=True) for each in (row.fields, _completed(row.fields)))
    asked, answer, label = shape.columns.get("prompt"), shape.columns.get("completion"), _label_column(row)
    plain = (
        asked == completed.columns.get("prompt")
        and {*shape.columns.values(), *shape.contexts, *completed.contexts} <= {asked, answer or label}
        and field_key(answer or "") not in (*ANY_OF, *CHOSEN)
        and not (answer and label)
    )
    if plain:
        to_question(row.fields, row.named, row.usage)  # It records the columns' roles.
    for name in row.fields.keys() & {ORIGIN, SPANS}:
        row.take(name, field_key(name))
    return _Layout(
        asked, answer, label, plain, completed.kind == "pair", is_header(list(row.fields), row.named, asking=True)
    )


def _completed(fields: dict[str, Any]) -> dict[str, Any]:
    return fields if "completion" in map(field_key, fields) else fields | {"completion": None}


def _example(layouts: dict[tuple[str, ...], _Layout], row: Row) -> Example:
    """Return a row's example, whose answer is "" wherever it is blank."""
    fields, names = row.fields, tuple(row.fields)
    layout = layouts.get(names) or layouts.setdefault(names, _layout(row))
    text, said = fields.get(layout.asked or ""), fields.get(layout.answer or "")
    answer: str | None
    plain = layout.plain and (
        layout.by_name or shape_of(fields, row.named, asking=True).columns["prompt"] == layout.asked
    )
    if plain and _is_plain_text(text) and (not layout.answer or _is_plain_text(said)):
        prompt = Prompt((("user", clean(text, str(layout.asked))),), layout.bare)
        answer, wanted = clean(said, str(layout.answer)) or None, True
    else:
        _, answers = to_question(fields, row.named, row.usage)
        prompt = Prompt.of(to_question(_completed(fields), row.named)[0])
        wanted = not is_unwanted(fields, row.named, row.usage)
        answer = None if not wanted else answers[0] if answers else "" if blank_answer(fields, row.named) else None
    role: Role = "completion"
    if wanted and layout.label and (not answer or (isinstance(said, dict) and layout.label in said)):
        cell = row.take(layout.label, "label")
        return Example(row, prompt, label_text(cell), role if isinstance(cell, dict) else "label", _origin(row))
    spans: tuple[Span, ...] = ()
    if answer and SPANS in fields:
        shown = prompt.turns[-1][1]
        raw = fields.get("text", text)  # Annotations point into this column, whatever stands beside it.
        spans = read_spans(fields[SPANS], raw if isinstance(raw, str) else shown, shown)
    return Example(row, prompt, answer, role, _origin(row), spans)


def _is_plain_text(cell: Any) -> bool:
    return isinstance(cell, str) and bool(cell.strip("\0").strip()) and not cell.startswith("[{")


def _origin(row: Row) -> Origin:
    if is_blank(origin := row.fields.get(ORIGIN)):
        return "given"
    for known in get_args(Origin):
        if known == str(origin).strip().lower():
            return known
    raise ValueError(f'"{ORIGIN}" is {origin!r:.40}. Use one of {", ".join(get_args(Origin))}.')


def _label_column(row: Row) -> str | None:
    """Return the column of a row's label, which it has only if it was named or there is none for a completion."""
    header = row.header
    if "label" in row.named:
        return header.given("label", required=False) or header.first("label", ["label"])
    return None if header.every(ANSWER) else next(iter(header.every((*LABEL, *CLASS))), None)


def _in_one_form(examples: list[Example], join_labels: bool) -> list[Example]:
    """Return the examples with one spelling for each label, and the same keys in every answer made from spans."""
    examples, name = list(examples), examples[0].row.named.get("label", "") if examples else ""

    def rewrite(applies: Callable[[Example], bool], change: Callable[[list[str], list[str]], list[str]]) -> None:
        places = [at for at, each in enumerate(examples) if each.answer is not None and applies(each)]
        answers, inputs = (
            [examples[at].answer or "" for at in places],
            [examples[at].prompt.turns[-1][1] for at in places],
        )
        for at, answer in zip(places, change(answers, inputs) if places else (), strict=True):
            if answer != examples[at].answer:
                examples[at] = replace(examples[at], answer=answer)

    place = next((str(each.row.file) for each in examples if each.answer_role == "label"), "")
    rewrite(lambda each: each.answer_role == "label", partial(one_form_of_labels, place=place, join=join_labels))
    rewrite(lambda each: join_labels and bool(each.answer) and is_joined(name, each.row.fields), respelled_fields)
    if types := {kind for each in examples for kind, _, _ in each.spans}:
        rewrite(lambda each: SPANS in each.row.fields, lambda answers, _: [with_types(a, types) for a in answers])
    return examples
