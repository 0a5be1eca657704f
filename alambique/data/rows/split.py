"""Choose validation documents by their hash, before training, and keep them with the run."""

import heapq
import json
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from alambique.data.rows.corpus import Corpus, HeldOut
from alambique.data.rows.documents import Document
from alambique.data.rows.prose import natural_break
from alambique.errors import InputError
from alambique.files import check_format, read_json, write_text

FORMAT = 1
CHARS_PER_TOKEN = 4  # the tokenizer may not exist yet
MAX_SHARE = 0.05
CAUSES = {
    "short": "under data.min_chars",
    "empty": "empty",
    "filtered": "filtered out",
    "unwanted": "marked as not to be learned",
    "duplicate": "duplicates",
    "held out": "held out for validation",
    "no target": "without an answer",
    "too long": "longer than data.context",
}


@dataclass(frozen=True)
class Split:
    valid: dict[str, list[Document]]  # by source
    held_out: HeldOut

    def save(self, path: Path) -> None:
        valid = {name: [asdict(document) for document in documents] for name, documents in self.valid.items()}
        held_out = {f"{digest:016x}": rest and rest.text for digest, rest in self.held_out.items()}
        write_text(path, json.dumps({"format": FORMAT, "valid": valid, "held_out": held_out}, ensure_ascii=False))

    @staticmethod
    def load(path: Path) -> "Split":
        stored = read_json(path)
        check_format(stored.get("format"), FORMAT, path)
        valid = {
            name: [
                Document(row["text"], tuple(map(tuple, row["turns"])), row["kind"], row.get("extras", ""))
                for row in rows
            ]
            for name, rows in stored["valid"].items()
        }
        return Split(
            valid, {int(key, 16): Document(rest) if rest else None for key, rest in stored["held_out"].items()}
        )


def describe_dropped(dropped: Counter[str]) -> str:
    return ", ".join(f"{dropped[cause]:,} {words}" for cause, words in CAUSES.items() if dropped[cause])


def split_off(training: Iterable[Corpus], given: Iterable[Corpus], tokens: int, unused: Collection[int] = ()) -> Split:
    """Take up to `tokens` from each `given` validation set, and from each `training` corpus that needs one cut.

    Training documents with the digests in `unused` go to neither side.
    """
    valid: dict[str, list[Document]] = {}
    held_out: dict[int, Document | None] = dict.fromkeys(sorted(unused))
    wanted = tokens * CHARS_PER_TOKEN
    for corpus in given:
        valid[corpus.name], _ = _lowest_digests(corpus, wanted)
        # All that was read stays out of training, so that a later `eval` on the whole file is honest too.
        held_out |= {document.digest(): None for document in corpus.sample(Counter())}
    for corpus in training:
        candidates, total = _lowest_digests(corpus, wanted, unused)
        room = max(1, min(wanted, int(total * MAX_SHARE)))
        valid[corpus.name] = []
        for document in candidates:
            digest = document.digest()
            held_out[digest] = None
            if document.kind == "text" and document.size > max(2 * room, total // 4):
                document, held_out[digest] = _cut_tail(corpus, document, max(room, document.size // 10))
                held_out[document.digest()] = None
            elif document.size == total:
                raise InputError(f"{corpus.files[0]}: one example cannot both train and validate. Add more.")
            elif valid[corpus.name] and document.size > 2 * room:
                del held_out[digest]
                break
            valid[corpus.name].append(document)
            if (room := room - document.size) <= 0:
                break
    return Split(valid, held_out)


def check_heads(corpus: Corpus) -> None:
    """Read a sample of every file now, so that a wrong field or encoding is not met hours into the run."""
    _lowest_digests(corpus, 1)


def _lowest_digests(corpus: Corpus, chars: int, unused: Collection[int] = ()) -> tuple[list[Document], int]:
    """Return enough distinct documents of the lowest digests to fill `chars`, and the size of all that was seen."""
    dropped: Counter[str] = Counter()
    heap: list[tuple[int, Document]] = []
    seen = set(unused)
    kept = total = 0
    for document in corpus.sample(dropped):
        if (digest := document.digest()) in seen:
            continue
        seen.add(digest)
        heapq.heappush(heap, (-digest, document))
        kept, total = kept + document.size, total + document.size
        while kept - heap[0][1].size >= chars:
            kept -= heapq.heappop(heap)[1].size
    if not heap:
        advice = " Lower it with --set data.min_chars=0." if dropped["short"] else ""
        place = corpus.files[0] if len(corpus.files) == 1 else f"{corpus.files[0]} and the files beside it"
        raise InputError(f"{place}: no usable document ({describe_dropped(dropped) or 'nothing but blanks'}).{advice}")
    return [document for _, document in sorted(heap, reverse=True)], total


def _cut_tail(corpus: Corpus, document: Document, chars: int) -> tuple[Document, Document]:
    """Return the end of a document that is much of the corpus, for validation, and its start."""
    text = document.text
    cut = natural_break(text, max(0, len(text) - 2 * chars), len(text) - chars // 2 - 1)
    head, tail = text[:cut].rstrip(), text[cut:]
    if not (head and tail.strip()) or head == tail:
        raise InputError(f"{corpus.files[0]}: {len(text)} characters are too few to train and validate on. Add text.")
    return Document(tail), Document(head)
