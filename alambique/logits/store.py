"""Store sampled teacher targets on disk, by row. Parts are only added, so runs share a store without a lock."""

import json
import logging
import time
import uuid
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from alambique.digests import BLANK, DamagedError, check_file, sealed_file
from alambique.files import check_format

FORMAT = 1
PART_TARGETS = 1 << 20
PART_SECONDS = 60  # A kill loses at most this much of the teacher's work.

Entry = tuple[np.ndarray, np.ndarray]  # sampled tokens [targets, samples], the teacher's entropy [targets]

log = logging.getLogger(__name__)


def bytes_per_token(samples: int, vocab_size: int) -> int:
    """Return the size of one target. An id takes two bytes, or three past 65,536, and the entropy takes two."""
    return samples * (2 if vocab_size <= 1 << 16 else 3) + 2


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._index: dict[int, tuple[Path, int, int]] = {}
        self._unwritten: dict[int, Entry] = {}
        self._unwritten_targets, self._written_at = 0, time.monotonic()
        self._open = lru_cache(maxsize=256)(lambda part: safe_open(part, "np"))
        self._parts: set[Path] = set()
        self.refresh()

    def __contains__(self, key: int) -> bool:
        return key in self._index or key in self._unwritten

    def __len__(self) -> int:
        return len(self._index) + len(self._unwritten)

    def refresh(self) -> None:
        """Index the parts that are new, whichever process wrote them."""
        for part in sorted(set(self.folder.glob("part-*.safetensors")) - self._parts):
            self._parts.add(part)
            try:
                check_file(part)
                file = self._open(part)
                stored_format = json.loads(file.metadata()["alambique"])["format"]
            except (DamagedError, SafetensorError, FileNotFoundError, ValueError):
                log.warning("%s is damaged; the teacher will compute its rows again.", part)
                with suppress(OSError):
                    part.unlink()
                continue
            check_format(stored_format, FORMAT, part)
            ends = file.get_tensor("ends").tolist()
            for key, start, stop in zip(file.get_tensor("keys").tolist(), [0, *ends], ends, strict=False):
                self._index.setdefault(key, (part, start, stop))

    def get(self, key: int) -> Entry:
        if key in self._unwritten:
            return self._unwritten[key]
        part, start, stop = self._index[key]
        file: Any = self._open(part)
        tokens = file.get_slice("low")[start:stop].astype(np.int32)
        if "high" in file.keys():  # noqa: SIM118 (not a dict)
            tokens |= file.get_slice("high")[start:stop].astype(np.int32) << 16
        return tokens, file.get_slice("entropy")[start:stop]

    def put(self, key: int, tokens: np.ndarray, entropy: np.ndarray) -> None:
        self._unwritten[key] = tokens.astype(np.int32), entropy.astype(np.float16)
        self._unwritten_targets += len(entropy)
        if self._unwritten_targets >= PART_TARGETS or time.monotonic() - self._written_at > PART_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._unwritten:
            tokens, entropy = (np.concatenate(column) for column in zip(*self._unwritten.values(), strict=True))
            tensors = {
                "keys": np.array(list(self._unwritten), np.int64),
                "ends": np.cumsum([len(row) for row, _ in self._unwritten.values()]),
                "low": tokens.astype(np.uint16),
                "entropy": entropy,
            }
            if tokens.max() >> 16:
                tensors["high"] = (tokens >> 16).astype(np.uint8)
            with sealed_file(self.folder / f"part-{uuid.uuid4().hex}.safetensors") as scratch:
                save_file(tensors, scratch, {"alambique": json.dumps(BLANK | {"format": FORMAT})})
            self.refresh()
        self._unwritten, self._unwritten_targets, self._written_at = {}, 0, time.monotonic()
