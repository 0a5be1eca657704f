"""Keep token shards: one block of a corpus each, made when first needed, cached by content, and memory-mapped.

A shard is a safetensors file with `tokens`, the `spans` of its rows in them, and, when it holds answers, a `learn`
mask. Text is packed into rows of context + 1 tokens that overlap by one; an example with answers has a span to itself,
and with `data.pack` several spans share a row.
"""

import json
import threading
from array import array
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from alambique.data.rows.corpus import BLOCK_CHARS, Block, Corpus, HeldOut
from alambique.data.tokens.chat import AnswerEncoder, whole_answers
from alambique.data.tokens.tokenizer import Vocabulary
from alambique.digests import BLANK, is_intact, sealed_file
from alambique.files import cache_folder, check_format, fingerprint, locked

FORMAT = 1
IGNORE = -100  # the label of a position that is not learned


class Abandoned(Exception):
    """The shards were closed while one was being made."""


class Shard:
    def __init__(self, path: Path, pack_to: int | None = None) -> None:
        self._file = safe_open(path, "np")
        facts = json.loads(self._file.metadata()["alambique"])
        check_format(facts["format"], FORMAT, path)
        self.last: bool = facts["last"]
        self.counts: Counter[str] = Counter(facts["counts"])
        self._spans = self._file.get_tensor("spans")
        self._tokens = self._file.get_slice("tokens")
        self._learn = self._file.get_slice("learn") if facts["masked"] else None
        self._pack_to = pack_to

    @cached_property
    def _packs(self) -> list[list[int]] | None:
        return pack((self._spans[:, 1] - self._spans[:, 0] - 1).tolist(), self._pack_to) if self._pack_to else None

    def __len__(self) -> int:
        return len(self._packs or self._spans)

    def examples(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the examples that row `index` is made of."""
        return [self.row(span) for span in (self._packs[index] if self._packs else [index])]

    def row(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs and the label that each predicts, [length] each."""
        start, stop = map(int, self._spans[index])
        tokens = self._tokens[start:stop].astype(np.int64)
        labels = tokens[1:] if self._learn is None else np.where(self._learn[start + 1 : stop], tokens[1:], IGNORE)
        return tokens[:-1], labels


class Shards:
    def __init__(
        self, corpus: Corpus, held_out: HeldOut, vocabulary: Vocabulary, context: int, packed: bool = False
    ) -> None:
        self.pack_to = context if packed else None
        self.corpus, self._held_out, self._vocabulary, self._context = corpus, held_out, vocabulary, context
        excluded = sorted((digest, rest.digest() if rest else 0) for digest, rest in held_out.items())
        framing = [vocabulary.fingerprint, vocabulary.document_start, vocabulary.chat_template]
        key = fingerprint([FORMAT, BLOCK_CHARS, corpus.fingerprint, excluded, framing, context])
        self._folder = cache_folder() / "shards" / key[:32]
        self._blocks: Iterator[Block] | None = None
        self._next_block = 0
        self._making = threading.Lock()
        self._closed = False

    def get(self, index: int) -> Shard | None:
        """Return shard `index`, making it if it is missing or damaged, or None if the corpus ends before it."""
        path = self._folder / f"{index:06}.safetensors"
        if (shard := self._stored(path)) is not None:
            return shard
        with self._making, locked(self._folder / ".lock"):
            if (shard := self._stored(path)) is not None:  # Another run or thread made it while this one waited.
                return shard
            if (block := self._block(index)) is None:
                return None
            self._write(block, path)
        return Shard(path, self.pack_to)

    def _stored(self, path: Path) -> Shard | None:
        return Shard(path, self.pack_to) if is_intact(path) else None

    def counts(self) -> Counter[str]:
        """Return the sum of the counts of all shards that have been made."""
        total: Counter[str] = Counter()
        for path in self._folder.glob("[0-9]" * 6 + ".safetensors"):
            with suppress(OSError, SafetensorError, ValueError, KeyError):  # A damaged one is made again when needed.
                total.update(json.loads(safe_open(path, "np").metadata()["alambique"])["counts"])
        return total

    def close(self) -> None:
        self._closed = True

    def _check_open(self) -> None:
        if self._closed:
            raise Abandoned

    def _block(self, index: int) -> Block | None:
        # Earlier blocks are read again, but not tokenised: they say which documents are duplicates.
        blocks, self._blocks = self._blocks, None  # a reader that raised cannot go on
        if blocks is None or index < self._next_block:
            blocks, self._next_block = self.corpus.blocks(self._held_out, self._check_open), 0
        for block in blocks:
            self._next_block += 1
            if self._next_block > index:
                self._blocks = None if block.last else blocks
                return block
        return None

    def _write(self, block: Block, path: Path) -> None:
        vocabulary, context = self._vocabulary, self._context
        counts = block.dropped + Counter(documents=len(block.documents))
        tokens = array("I")
        for ids in vocabulary.encode_all([document.text for document in block.documents if not document.turns]):
            self._check_open()
            tokens.extend(vocabulary.document_start + ids)
        if tokens:
            tokens.append(vocabulary.end)
        spans = [(start, min(start + context + 1, len(tokens))) for start in range(0, len(tokens) - 1, context)]
        learn = bytearray(b"\1") * len(tokens)
        encoder = AnswerEncoder(vocabulary)
        for document in block.documents:
            if document.turns:
                self._check_open()
                whole = encoder.encode(document)
                ids, wanted = whole_answers(whole, context)
                if not ids:
                    counts.update({"too long" if any(whole[1][1:]) else "no target": 1, "documents": -1})
                    continue
                counts["shortened"] += len(ids) < len(whole[0])
                spans.append((len(tokens), len(tokens) + len(ids)))
                tokens.extend(ids)
                learn.extend(wanted)
        stored = np.asarray(tokens).astype(np.uint16 if vocabulary.size <= 1 << 16 else np.uint32)
        counts["tokens"] = sum(stop - start - 1 for start, stop in spans)
        counts["chars"] = sum(document.size for document in block.documents)
        counts["unknown"] = 0 if vocabulary.unknown is None else int((stored == vocabulary.unknown).sum())
        tensors = {"tokens": stored, "spans": np.array(spans, np.int64).reshape(-1, 2)}
        if masked := 0 in learn:
            tensors["learn"] = np.frombuffer(learn, np.uint8)
        facts = {"format": FORMAT, "last": block.last, "masked": masked, "counts": counts}
        with sealed_file(path) as scratch:
            save_file(tensors, scratch, {"alambique": json.dumps(facts | BLANK)})  # Two keys would come in any order.


def pack(lengths: Sequence[int], context: int) -> list[list[int]]:
    """Return the indexes of each row's examples, placed longest first into the fullest row that has room."""
    rows: list[list[int]] = []
    rooms: list[int] = []  # sorted, each size once
    waiting: dict[int, list[list[int]]] = {}
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect_left(rooms, lengths[index])
        if place == len(rooms):
            room, row = context, list[int]()
            rows.append(row)
        else:
            room = rooms[place]
            row = waiting[room].pop()
            if not waiting[room]:
                del waiting[room], rooms[place]
        row.append(index)
        room -= lengths[index]
        if room not in waiting:
            insort(rooms, room)
        waiting.setdefault(room, []).append(row)
    return rows
