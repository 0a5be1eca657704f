"""Give one source's documents as blocks, in an order that depends on its files alone, not on any seed.

Each block draws on all files in proportion to their size, so training can start on the first block. Memory is one
block plus eight bytes a document, for duplicates.
"""

import hashlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from alambique.config.filters import parse_filter
from alambique.config.schema import Recipe
from alambique.data.files.data_file import DataFile
from alambique.data.files.finding import Finder, find_files
from alambique.data.files.header import Header, Usage
from alambique.data.files.pieces import Piece
from alambique.data.rows.blanks import blanks_are_none
from alambique.data.rows.cells import is_blank, written
from alambique.data.rows.columns import ORIGIN, is_header, shape_of
from alambique.data.rows.documents import Document
from alambique.data.rows.readers import Reading, pieces_of, read_piece, read_rows, text_size
from alambique.errors import InputError
from alambique.files import fingerprint

READING = 3  # A run records this. It rises when rows are read differently, so that no older shard is reused.
BLOCK_CHARS = 16 << 20
SNIFFED_ROWS = 2000
LANES = 16  # This many pieces are open at once.
TURN_CHARS = 64 << 10

# It maps each validation document's digest to what training keeps of its original, if it was cut from one.
HeldOut = Mapping[int, Document | None]
GIVEN_VALID = "valid"


def stable_order(count: int, *key: object) -> np.ndarray:
    """Return a permutation that depends on `key` alone. numpy's generators do not promise that across versions."""
    draws = hashlib.shake_128(repr(key).encode()).digest(8 * count)
    return np.argsort(np.frombuffer(draws, "<u8"), kind="stable")


@dataclass(frozen=True)
class Block:
    documents: list[Document]
    dropped: Counter[str]
    last: bool


@dataclass(frozen=True)
class Corpus:
    name: str
    files: Sequence[DataFile]
    reading: Reading

    @cached_property
    def hashes(self) -> list[tuple[str, str]]:
        return [(file.name, file.digest) for file in self.files]

    @cached_property
    def fingerprint(self) -> str:
        contents = [(file.kind, digest) for file, (_, digest) in zip(self.files, self.hashes, strict=True)]
        return fingerprint([contents, asdict(self.reading), READING])

    @cached_property
    def usage(self) -> Usage:
        """Return which column took which role, in the rows that were sampled."""
        return Usage()

    @cached_property
    def _remote(self) -> list[DataFile]:
        """Return the files that are fetched one by one, shuffled, since their names often sort them by date."""
        return sorted((file for file in self.files if file.remote), key=lambda file: file.digest)

    @cached_property
    def pieces(self) -> list[list[Piece]]:
        """Return the pieces of each file that training starts on, which is all but the later remote ones."""
        return [pieces_of(file) for file in [*(file for file in self.files if not file.remote), *self._remote[:1]]]

    @cached_property
    def size(self) -> float:
        """Estimate the bytes of text."""
        later = sum(text_size(file, file.name.lower().endswith(".gz")) for file in self._remote[1:])
        return later + sum(piece.size for piece in chain.from_iterable(self.pieces))

    def sample(self, dropped: Counter[str]) -> Iterator[Document]:
        """Yield about a block of documents, from the head and then all over each file, or all of a small corpus."""
        size = sum(piece.size for piece in chain.from_iterable(self.pieces))
        for pieces in self.pieces:
            room = BLOCK_CHARS * sum(piece.size for piece in pieces) / max(size, 1)
            rest = (pieces[1 + index] for index in stable_order(len(pieces) - 1, "sample"))
            streams = (read_piece(piece, self.reading, dropped, self.usage) for piece in chain(pieces[:1], rest))
            for document in chain.from_iterable(streams):
                yield document
                room -= document.size
                if room < 0 and (size > 4 * BLOCK_CHARS or room < -BLOCK_CHARS):
                    break

    def report_columns(self, place: str) -> None:
        """Read a sample, and log which column took which role in it."""
        deque(self.sample(Counter()), 0)
        self.usage.report(place, self.reading.columns)

    def blocks(self, held_out: HeldOut, check: Callable[[], None] = lambda: None) -> Iterator[Block]:
        """Yield the training documents. `check` is called now and then, and may raise to abandon the work."""
        dropped: Counter[str] = Counter()
        seen = np.empty(0, np.uint64)
        block: dict[int, Document] = {}
        met: set[int] = set()
        size = 0
        for document in self._documents(dropped, check):
            digest = document.digest()
            if digest in held_out:
                dropped["duplicate" if digest in met else "held out"] += 1
                rest = None if digest in met else held_out[digest]
                met.add(digest)
                if rest is None:
                    continue
                document, digest = rest, rest.digest()
            place = seen.searchsorted(np.uint64(digest))
            if digest in block or (place < len(seen) and seen[place] == digest):
                dropped["duplicate"] += 1
                continue
            if size >= BLOCK_CHARS:
                digests = np.array(sorted(block), np.uint64)
                seen = np.insert(seen, seen.searchsorted(digests), digests)
                yield Block(_by_digest(block), dropped.copy(), last=False)
                block, size = {}, 0
                dropped.clear()
            block[digest] = document
            size += document.size + 64  # Objects weigh too, when documents are tiny.
        yield Block(_by_digest(block), dropped, last=True)

    def _documents(self, dropped: Counter[str], check: Callable[[], None]) -> Iterator[Document]:
        yield from self._interleaved(self.pieces, dropped, check)
        for file in self._remote[1:]:
            file.fetch(check)
            yield from self._interleaved([pieces_of(file)], dropped, check)

    def _interleaved(
        self, files: list[list[Piece]], dropped: Counter[str], check: Callable[[], None]
    ) -> Iterator[Document]:
        keyed = [
            (fingerprint([file, index]), piece)
            for file, pieces in enumerate(files)
            for index, piece in enumerate(pieces)
        ]
        lanes: list[list[Piece]] = [[] for _ in range(LANES)]
        loads = [0] * LANES
        for _, piece in sorted(keyed, key=lambda pair: pair[0]):
            lightest = loads.index(min(loads))
            lanes[lightest].append(piece)
            loads[lightest] += int(piece.size) // 4096 + 1  # It is coarse, so fixing a row moves no piece.
        streams = {
            index: chain.from_iterable(read_piece(piece, self.reading, dropped) for piece in lane)
            for index, lane in enumerate(lanes)
        }
        taken = [0] * LANES
        while streams:
            check()
            lane = min(streams, key=lambda index: taken[index] / max(loads[index], 1))
            until = taken[lane] + TURN_CHARS
            for document in streams[lane]:
                yield document
                taken[lane] += document.size
                if taken[lane] >= until:
                    break
            else:
                del streams[lane]


def _by_digest(block: dict[int, Document]) -> list[Document]:
    """Shuffle the documents, and make a small corpus's tokens the same however its files were saved."""
    return [block[digest] for digest in sorted(block)]


def corpora(recipe: Recipe, find: Finder = find_files) -> tuple[list[Corpus], list[Corpus]]:
    """Return the corpora for training and for validation. No file that the run is measured on is trained on."""
    data = recipe.data
    plain = Reading(data.field, columns=data.columns, blank=data.blank, join_labels=data.join_labels)
    validation = [
        Corpus(source.name, find(source.valid, "validation"), replace(plain, field=source.field or data.field))
        for source in data.sources
        if source.valid
    ]
    if data.valid:
        if any(corpus.name == GIVEN_VALID for corpus in validation):
            raise InputError(f"data.valid is reported as {GIVEN_VALID}, and so is a source. Rename the source.")
        validation.append(Corpus(GIVEN_VALID, find(data.valid, "validation"), plain))
    reserved = {_place(file) for corpus in validation for file in corpus.files}
    measured = [*(data.watch or ()), *(gate.data for gate in recipe.gates or ())]
    reserved |= {_place(file) for spec in measured for file in find(spec, "test")}
    training = []
    for source in data.sources:
        found: dict[object, DataFile] = {}
        for file in (file for spec in source.path for file in find(spec, "train")):
            if _place(file) not in reserved:
                found.setdefault(_place(file), file)
        if not found:
            raise InputError(f"source {source.name}: its files are all validation files. Validate on other text.")
        where = parse_filter(source.where) if source.where else None
        reading = replace(plain, field=source.field or data.field, where=where, min_chars=data.min_chars)
        training.append(Corpus(source.name, list(found.values()), reading))
    if data.columns and len(training + validation) > 1:
        fitted = [_with_own_columns(corpus) for corpus in training + validation]
        if any(corpus.reading.columns for corpus in fitted):
            training, validation = fitted[: len(training)], fitted[len(training) :]
    if data.blank == "auto" and not recipe.decision:
        training = [_with_blank(corpus, _learns_blanks(corpus)) for corpus in training]
        learned = any(corpus.reading.blank == "none" for corpus in training)
        validation = [_with_blank(corpus, learned) for corpus in validation]
    return training, validation


def _with_blank(corpus: Corpus, none: bool) -> Corpus:
    return replace(corpus, reading=replace(corpus.reading, blank="none" if none else "unanswered"))


def _learns_blanks(corpus: Corpus) -> bool:
    """Say whether a source's blank answers mean "none", by the first rows of its first file."""
    file, named, field = corpus.pieces[0][0].file, corpus.reading.columns, corpus.reading.field
    answers: list[str | None] = []
    with suppress(InputError, ValueError, RecursionError):  # Reading the source names the row that is at fault.
        for _, row in islice(read_rows(file, partial(is_header, named=named, field=field), named=named), SNIFFED_ROWS):
            if not (isinstance(row, dict) and (column := shape_of(row, named, field).columns.get("completion"))):
                break
            if row[column] is not None and is_blank(row.get(ORIGIN)):
                answers.append(written(row[column], column))
    return blanks_are_none(file, answers)


def _place(file: DataFile) -> tuple[Path, str | None]:
    return file.path.resolve(), file.sheet


def _with_own_columns(corpus: Corpus) -> Corpus:
    """Read a corpus that has none of the named columns by its own names, since they are meant for another source."""
    named = corpus.reading.columns
    rows = read_rows(corpus.pieces[0][0].file, lambda names: bool(Header(names).present(named)), named=named)
    first = next((row for _, row in rows), None)
    if isinstance(first, dict) and Header(first).present(named):
        return corpus
    return replace(corpus, reading=replace(corpus.reading, columns=None))
