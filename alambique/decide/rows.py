"""Read files of decisions. They are held in memory whole, since the labels of all rows make the options of each."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from alambique.config.values import Blank
from alambique.data.files.data_file import DataFile, row_error
from alambique.data.files.finding import find_files
from alambique.data.files.header import Header, Named, Usage, flag, found, likely_texts
from alambique.data.rows.blanks import blanks_are_none
from alambique.data.rows.columns import decision_columns, is_decision_header
from alambique.data.rows.corpus import Corpus
from alambique.data.rows.joining import is_joined
from alambique.data.rows.labels import first_combined, join_spellings, respellings
from alambique.data.rows.precedence import precedence_of
from alambique.data.rows.readers import Reading, passes, read_rows
from alambique.decide.fields import MAX_OPTIONS, Row, Shares, to_row
from alambique.errors import InputError
from alambique.files import write_text

MAX_ROWS = 5_000_000
NO_LABEL = "none"  # An option cannot be empty, so this stands for a blank that is the answer.


def read_corpus(corpus: Corpus, known: Sequence[str] = ()) -> list[Row]:
    """Return a source's rows, spelled as the `known` labels are. Only those without an answer keep their `fields`."""
    rows = _read(corpus.files, corpus.reading, {}, corpus.usage, keep_fields=False)
    return with_one_spelling(rows, str(corpus.files[0]), known) if corpus.reading.join_labels else rows


def read_decisions(
    spec: str,
    field: str | None = None,
    columns: Named | None = None,
    trained: Named | None = None,
    scored: bool = False,
    blank: Blank = "auto",
    join_labels: bool = True,
) -> list[Row]:
    """Return a file's rows. `field` and `trained` are a run's own names for columns, and apply where they are there."""
    usage, hints = Usage(), dict(trained or {}) | ({"text": field} if field else {})
    rows = _read(
        find_files(spec, "test"), Reading(columns=columns, blank=blank), hints, usage, keep_fields=True, scored=scored
    )
    usage.report(spec, columns)
    return with_one_spelling(rows, spec) if join_labels else rows


def _read(
    files: Sequence[DataFile], reading: Reading, hints: Named, usage: Usage, keep_fields: bool, scored: bool = False
) -> list[Row]:
    rows: list[Row] = []
    shared: dict[tuple[str, ...], tuple[str, ...]] = {}
    layouts: dict[tuple[str, ...], dict[str, str]] = {}
    answered = scored or not keep_fields  # Rows that are only to be decided may all be blank.
    named, no_fields = (
        dict(reading.columns or {}) | ({"text": reading.field} if reading.field else {}),
        dict[str, Any](),
    )

    def all_named(names: Iterable[str]) -> Named:
        return {role: name for role, name in Header(names).present(hints).items() if name not in named.values()} | named

    def columns_of(raw: Any) -> Mapping[str, str]:
        if not isinstance(raw, dict):
            raise ValueError('expected an object, such as {"state": "…", "options": ["a", "b"], "label": "a"}.')
        if (names := tuple(raw)) not in layouts:
            layouts[names] = decision_columns(raw, all_named(names), scored)
            if is_joined(layouts[names].get("label", ""), raw):
                raise ValueError("a decision has one label. Name one column, or learn both with `distill`.")
            usage.see(names)
            usage.roles |= {name: "label" if role == "fallback" else role for role, name in layouts[names].items()}
        return layouts[names]

    def is_header(names: list[str]) -> bool:
        return is_decision_header(names, all_named(names))

    for file in files:
        name, start, cells = str(file), len(rows), list[str | None]()
        for place, raw in read_rows(file, is_header, None, dict(hints) | named):
            raw = {named.get("text", "text"): raw.rstrip("\n")} if isinstance(raw, str) else raw
            try:
                if reading.where and not passes(raw, reading.where, usage):
                    continue
                row = to_row(raw, f"{name}, {place}", columns_of(raw))
            except ValueError as error:
                raise row_error(file, place, str(error)) from error
            except RecursionError as error:
                raise row_error(file, place, "nested hundreds of levels deep, past the limit. Flatten it.") from error
            cell = raw.get(columns_of(raw).get("label", ""))
            cells.append(next(iter(row.wanted), "" if isinstance(cell, str) else None))
            fields = raw if keep_fields or not row.wanted else no_fields
            options = shared.setdefault(row.options, row.options)
            rows.append(replace(row, options=options, fields=fields, precedence=precedence_of(raw)))
            if len(rows) > MAX_ROWS:
                raise InputError(f"{file}: more than {MAX_ROWS:,} decisions, the limit. Give a sample of them.")
        rows[start:] = _with_blanks_settled(rows[start:], cells, file, reading.blank) if answered else rows[start:]
    if not rows:
        raise InputError(f"{files[0]}: no decisions in it{' that pass the filter' if reading.where else ''}.")
    labels = [label for row in rows if not row.options for label in (*row.answer, *row.stored)]
    if combined := first_combined(labels):
        label, problem = combined
        raise InputError(f"{next(row.place for row in rows if label in (*row.answer, *row.stored))}: {problem}")
    return rows


def _with_blanks_settled(rows: list[Row], cells: list[str | None], file: DataFile, blank: Blank) -> list[Row]:
    """Label the rows whose blank means "none". Those that the user calls unanswered are left out."""
    if blank == "unanswered":
        return [row for row in rows if row.wanted]
    if not blanks_are_none(file, cells, blank):
        return rows
    return [
        replace(row, answer={NO_LABEL: 1.0}) if not (cell or row.options) and (cell == "" or blank == "none") else row
        for row, cell in zip(rows, cells, strict=True)
    ]


def with_one_spelling(rows: Sequence[Row], place: str, known: Sequence[str] = ()) -> list[Row]:
    """Give each label one spelling, which is the `known` one if there is one."""
    pairs = [(label, row.state) for row in rows if not row.options for label in (*row.answer, *row.stored)]
    labels, inputs = ([pair[side] for pair in pairs] for side in (0, 1))
    return respelled(rows, join_spellings(labels, place, inputs, known) | respellings(set(labels), known))


def respelled(rows: Sequence[Row], spellings: Mapping[str, str]) -> list[Row]:
    """Return the rows with their labels replaced as `spellings` says. A row that lists its options is left alone."""

    def changed(shares: Shares) -> Shares:
        summed: Shares = {}
        for label, share in shares.items():
            label = spellings.get(label, label)
            summed[label] = summed.get(label, 0.0) + share
        return summed

    if not spellings:
        return list(rows)
    return [
        row if row.options else replace(row, answer=changed(row.answer), stored=changed(row.stored)) for row in rows
    ]


def check_answered(rows: Iterable[Row]) -> None:
    for row in rows:
        if not row.wanted:
            others = [name for name in likely_texts(row.fields) if row.fields[name].strip() not in row.state]
            raise InputError(
                f'{row.place}: no "label", "votes" or "probabilities" {found(row.fields)}. Fill it in, or name its '
                f"column with {flag('label', ['NAME', *others][-1])}."
            )


def labels_of(rows: Iterable[Row]) -> tuple[str, ...]:
    """Return every label of the rows that list no options."""
    return tuple(sorted({label for row in rows if not row.options for label in (*row.answer, *row.stored)}))


def with_options(rows: Sequence[Row], options: Sequence[str]) -> list[Row]:
    """Give `options` to the rows that list none."""
    bare, options = next((row for row in rows if not row.options), None), tuple(options)
    if bare and len(options) < 2:
        found = f"every label is {options[0]!r:.60}" if options else "no labels to make them from"
        raise InputError(f'{bare.place}: no "options", and {found}. A decision needs two or more.')
    if bare and len(options) > MAX_OPTIONS:
        raise InputError(f"{bare.place}: {len(options):,} different labels, and the limit is {MAX_OPTIONS:,} options.")
    return [row if row.options else replace(row, options=options) for row in rows]


def joined(labels: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    """Return a file's labels, with the `known` ones if the task is the same. A sample seldom shows every label."""
    same_task = 2 * len(set(labels) & set(known)) >= min(len(labels), len(known))
    return tuple(sorted({*labels, *known}) if same_task else dict.fromkeys(labels))


def write_decisions(rows: Iterable[Row], path: Path) -> None:
    lines = ({"state": r.state, "question": r.question, "options": r.options, "votes": r.wanted} for r in rows)
    write_text(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
