"""Read files of decisions. They are held in memory whole, since the labels of all rows make the options of each."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from alambique.data.files.finding import DataFile, find_files, row_error
from alambique.data.files.header import Header, Named, Usage, flag, found, likely_texts
from alambique.data.rows import format_1
from alambique.data.rows.columns import decision_columns, is_decision_header
from alambique.data.rows.corpus import Corpus
from alambique.data.rows.labels import first_combined, join_spellings, respellings
from alambique.data.rows.readers import Reading, passes, read_rows
from alambique.decide.fields import MAX_OPTIONS, Row, Shares, to_row
from alambique.errors import InputError
from alambique.files import write_text

MAX_ROWS = 5_000_000


def read_corpus(corpus: Corpus) -> list[Row]:
    """Return a source's rows. Only those without an answer keep their `fields`, to save memory."""
    return _read(corpus.files, corpus.reading, {}, corpus.usage, keep_fields=False)


def read_decisions(
    spec: str,
    field: str | None = None,
    columns: Named | None = None,
    trained: Named | None = None,
    scored: bool = False,
) -> list[Row]:
    """Return a file's rows. `field` and `trained` are a run's own names for columns, and apply where they are there."""
    usage, hints = Usage(), dict(trained or {}) | ({"text": field} if field else {})
    rows = _read(find_files(spec, "test"), Reading(columns=columns), hints, usage, keep_fields=True, scored=scored)
    usage.report(spec, columns)
    return rows


def _read(
    files: Sequence[DataFile], reading: Reading, hints: Named, usage: Usage, keep_fields: bool, scored: bool = False
) -> list[Row]:
    rows: list[Row] = []
    shared: dict[tuple[str, ...], tuple[str, ...]] = {}
    layouts: dict[tuple[str, ...], dict[str, str]] = {}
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
            layouts[names] = (
                format_1.decision_columns(raw, reading.field)
                if reading.format_1
                else decision_columns(raw, all_named(names), scored)
            )
            usage.see(names)
            usage.roles |= {name: "label" if role == "fallback" else role for role, name in layouts[names].items()}
        return layouts[names]

    def is_header(names: list[str]) -> bool:
        return is_decision_header(names, all_named(names))

    for file in files:
        name = str(file)
        for place, raw in read_rows(file, is_header, format_1=reading.format_1):
            raw = {named.get("text", "text"): raw.rstrip("\n")} if isinstance(raw, str) else raw
            try:
                if reading.where and not passes(raw, reading.where, usage):
                    continue
                row = to_row(raw, f"{name}, {place}", columns_of(raw), reading.format_1)
            except ValueError as error:
                raise row_error(file, place, str(error)) from error
            except RecursionError as error:
                raise row_error(file, place, "nested hundreds of levels deep, past the limit. Flatten it.") from error
            fields = raw if keep_fields or not row.wanted else no_fields
            rows.append(replace(row, options=shared.setdefault(row.options, row.options), fields=fields))
            if len(rows) > MAX_ROWS:
                raise InputError(f"{file}: more than {MAX_ROWS:,} decisions, the limit. Give a sample of them.")
    if not rows:
        raise InputError(f"{files[0]}: no decisions in it{' that pass the filter' if reading.where else ''}.")
    return rows if reading.format_1 else _with_one_spelling(rows, str(files[0]))


def _with_one_spelling(rows: list[Row], place: str) -> list[Row]:
    labels = [label for row in rows if not row.options for label in (*row.answer, *row.stored)]
    if combined := first_combined(labels):
        label, problem = combined
        raise InputError(f"{next(row.place for row in rows if label in (*row.answer, *row.stored))}: {problem}")
    return respelled(rows, join_spellings(labels, place))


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
    """Give `options` to the rows that list none, and spell those rows' labels as the options are spelled."""
    rows = respelled(rows, respellings(labels_of(rows), options))
    bare, options = next((row for row in rows if not row.options), None), tuple(options)
    if bare and len(options) < 2:
        found = f"every label is {options[0]!r:.60}" if options else "no labels to make them from"
        raise InputError(f'{bare.place}: no "options", and {found}. A decision needs two or more.')
    if bare and len(options) > MAX_OPTIONS:
        raise InputError(f"{bare.place}: {len(options):,} different labels, and the limit is {MAX_OPTIONS:,} options.")
    return [row if row.options else replace(row, options=options) for row in rows]


def joined(labels: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    """Return a file's labels, with the `known` ones if the task is the same. A sample seldom shows every label."""
    spellings = respellings(labels, known)
    labels = [spellings.get(label, label) for label in labels]
    same_task = 2 * len(set(labels) & set(known)) >= min(len(labels), len(known))
    return tuple(sorted({*labels, *known}) if same_task else dict.fromkeys(labels))


def write_decisions(rows: Iterable[Row], path: Path) -> None:
    lines = ({"state": r.state, "question": r.question, "options": r.options, "votes": r.wanted} for r in rows)
    write_text(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
