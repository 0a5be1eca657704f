"""Read tokens with a tag each, in the IOB, BIOES or BILOU scheme: CoNLL files, lists of tokens, and a token a row."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from alambique.data.annotations.records import Annotation, Reader
from alambique.data.files.header import Header, field_key
from alambique.data.files.pieces import Rows
from alambique.data.rows.cells import is_blank, structure
from alambique.data.rows.columns import ANSWER
from alambique.data.rows.spans import Span

TAG = re.compile(r"O|([BIESLU])[-_](\S+)")
TOKENS = ("tokens", "words", "token", "word", "palavras", "palavra")
TAGS = ("nertags", "ner", "nertag", "tags", "tag", "labels", "label", "slots", "biotags")
SENTENCE = ("sentence", "sentenceid", "sentid", "sentenceidx", "frase")
DOCUMENT_START = "-DOCSTART-"


def recognise(head: Sequence[Any]) -> Reader | None:
    if not isinstance(first := head[0], dict) or (header := Header(first)).every(ANSWER):
        return None
    lists = (
        [name for name in header.every(keys) if isinstance(structure(first[name]), list)] for keys in (TOKENS, TAGS)
    )
    tokens, tags = (next(iter(names), None) for names in lists)
    if not (tokens and tags):
        return None
    # A list of labels beside tokens may be the text's classes, and those are seldom as many as its tokens.
    sized = [len(structure(row.get(tokens)) or ()) == len(structure(row.get(tags)) or ()) for row in head[:20] if row]
    return partial(_tagged, tokens, tags) if 2 * sum(sized) > len(sized) or field_key(tags) == "nertags" else None


def _tagged(tokens_column: str, tags_column: str, record: Any) -> list[Annotation]:
    tokens, tags = (structure(record[name]) for name in (tokens_column, tags_column))
    if len(tokens) != len(tags):
        raise ValueError(f"{len(tokens):,} tokens have {len(tags):,} tags. Give each token one.")
    if any(isinstance(tag, int) for tag in tags):
        raise ValueError(
            f'"{tags_column}" holds numbers, and nothing names them. Give tags such as B-PER, or the data set\'s own '
            "Parquet file, which holds the names."
        )
    spans: list[Span] = []
    start, is_open = 0, False
    for token, tag in zip(map(str, tokens), tags, strict=True):
        found = TAG.fullmatch(tag or "O")
        mark, kind = found.groups() if found else ("I", tag)  # Some files give only the type.
        if kind and is_open and mark in "IEL" and spans[-1][0] == kind:
            spans[-1] = kind, spans[-1][1], start + len(token)
        elif kind:
            spans.append((kind, start, start + len(token)))
        start, is_open = start + len(token) + 1, bool(kind) and mark in "BI"
    others = {name: cell for name, cell in record.items() if not isinstance(structure(cell), list)}
    intent = others.pop("intent", None)
    fields = others | {"text": " ".join(map(str, tokens))}
    choices = {"intent": [str(intent)]} if intent else {}
    return [Annotation(fields, choices, tuple(spans), answered=any(tags))] if tokens else []


def _cells(line: str) -> list[str]:
    """Return a line's cells, which are none for a comment. A hashtag's line has a tag, and a comment has none."""
    cells = [cell.strip() for cell in line.strip("\n").split("\t")] if "\t" in line.strip() else line.split()
    return [] if line.startswith("#") and not any(map(TAG.fullmatch, cells[1:])) else cells


def conll_columns(head: Sequence[str]) -> tuple[int, int] | None:
    """Return the places of the token and of its tag, if these lines are CoNLL's."""
    lines = [cells for line in head if (cells := _cells(line)) and cells[0] != DOCUMENT_START]
    lines = lines[1:] if lines and field_key(lines[0][0]) in TOKENS and field_key(lines[0][-1]) in TAGS else lines
    if not lines or sum(len(cells[0].split()) > 1 for cells in lines) > len(lines) / 10:
        return None
    width = max(map(len, lines))
    numbered = width > 2 and all(cells[0].isdecimal() for cells in lines)
    # CoNLL-2003 has chunks before its entities. Files that number their tokens put the outer entities first.
    for place in range(2, width) if numbered else (-1,):
        tags = [cells[place] if len(cells) > max(place, 1) else "" for cells in lines]
        if "O" in tags and sum(bool(TAG.fullmatch(tag)) for tag in tags) >= 0.98 * len(tags):
            return int(numbered), place
    return None


def conll_sentences(lines: Iterable[str], token: int = 0, tag: int = -1) -> Rows:
    """Yield each sentence as a record of tokens and tags, with the number of its first line."""
    for is_gap, group in groupby(enumerate(lines, 1), lambda pair: not pair[1].strip()):
        rows = [(number, cells) for number, line in group if not is_gap and (cells := _cells(line))]
        rows = [row for row in rows if row[1][0] != DOCUMENT_START and not (row[0] == 1 and _is_header(row[1]))]
        if short := next((number for number, cells in rows if len(cells) <= max(token + 1, tag)), None):
            yield short, {"tokens": ["?"], "ner_tags": []}  # It is refused as a token without a tag, by its own line.
        elif rows:
            yield rows[0][0], {"tokens": [c[token] for _, c in rows], "ner_tags": [c[tag] for _, c in rows]}


def _is_header(cells: list[str]) -> bool:
    return field_key(cells[0]) in TOKENS and field_key(cells[-1]) in TAGS


def token_table(head: Sequence[Any]) -> tuple[str, str, str] | None:
    """Return the columns of the sentence, the token and the tag, if each of these rows is one token."""
    header = Header(head[0] if isinstance(head[0], dict) else ())
    sentence, token, tag = (next(iter(header.every(keys)), "") for keys in (SENTENCE, TOKENS, TAGS))
    fits = sentence and token and tag and all(isinstance(r, dict) and TAG.fullmatch(str(r.get(tag))) for r in head)
    return (sentence, token, tag) if fits else None


def table_sentences(rows: Rows, sentence: str, token: str, tag: str) -> Rows:
    """Yield each sentence of a table, which names it in all of its rows or only in the first."""
    current = None

    def name_of(pair: tuple[int, Any]) -> Any:
        nonlocal current
        current = current if is_blank(pair[1].get(sentence)) else pair[1][sentence]
        return current

    for _, group in groupby(rows, name_of):
        own = list(group)
        yield own[0][0], {"tokens": [r.get(token) for _, r in own], "ner_tags": [r.get(tag) for _, r in own]}
