"""Run a teacher once per row, and store its distribution as 32 sampled tokens a position.

Keeping its top tokens would bias the gradient; samples leave the expected gradient equal to the full KL's (arXiv
2503.16870). A row is computed when a step first needs it, so only the rows that a budget uses are ever paid for.
"""

import hashlib
import time
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch

from alambique.data.tokens.batches import Batch, Row
from alambique.files import cache_folder, fingerprint
from alambique.kernels.devices import to_device
from alambique.logits.objective import LiveTeacher
from alambique.logits.store import FORMAT, Store
from alambique.trainer.loss import Samples, sample_targets

SAMPLES = 32
CPU_CHUNK_LOGITS, ACCELERATOR_CHUNK_LOGITS = 1 << 22, 1 << 25


def row_key(row: Row) -> int:
    """Return a hash of the row's content, which stands for the data, the tokenizer and the context at once."""
    return int.from_bytes(hashlib.sha256(row[0].tobytes() + row[1].tobytes()).digest()[:8], signed=True)


class CachedTeacher:
    def __init__(
        self,
        load: Callable[[], LiveTeacher],
        identity: list[str],
        temperature: float,
        vocab_size: int,
        device: torch.device,
    ) -> None:
        """`identity` names the teacher and its precision. `load` is called only if a row is missing."""
        self._load, self._temperature, self._vocab_size, self._device = load, temperature, vocab_size, device
        self.store = Store(cache_folder() / "teachers" / fingerprint([FORMAT, SAMPLES, identity, temperature])[:32])
        self.filled_tokens, self.fill_seconds = 0, 0.0

    @cached_property
    def _teacher(self) -> LiveTeacher:
        with torch.random.fork_rng(devices=[]):  # loading mid-step must not move the student's dropout
            return self._load()

    def targets(self, batch: Batch) -> Samples:
        keys = [row_key(row) for row in batch.rows]
        missing = [row for key, row in zip(keys, batch.rows, strict=True) if key not in self.store]
        if missing:
            started = time.monotonic()
            # On a CPU a row goes alone, so that its targets never depend, even by rounding, on its neighbours.
            for rows in [[row] for row in missing] if self._device.type == "cpu" else [missing]:
                self._fill(rows)
            self.fill_seconds += time.monotonic() - started
        entries = [self.store.get(key) for key in keys] or [(np.empty((0, SAMPLES)), np.empty(0))]
        tokens, entropy = (torch.from_numpy(np.concatenate(column)) for column in zip(*entries, strict=True))
        return Samples(to_device(tokens.long(), self._device), to_device(entropy.float(), self._device))

    def _fill(self, rows: list[Row]) -> None:
        """Store the targets of `rows`, which come back from the device together."""
        logits = self._teacher.targets(Batch(rows))
        keys, counts = [row_key(row) for row in rows], [Batch([row]).targets for row in rows]
        draws = b"".join(
            hashlib.shake_128(str(key).encode()).digest(2 * n) for key, n in zip(keys, counts, strict=True)
        )
        offsets = to_device(
            torch.from_numpy((np.frombuffer(draws, "<u2").astype(np.float32) + 0.5) / 65536), self._device
        )
        size = max(1, (CPU_CHUNK_LOGITS if offsets.is_cpu else ACCELERATOR_CHUNK_LOGITS) // self._vocab_size)
        rows_bounds = pairwise(accumulate(counts, initial=0))
        chunks = [slice(at, min(at + size, end)) for start, end in rows_bounds for at in range(start, end, size)]
        parts = [
            sample_targets(logits(chunk)[:, : self._vocab_size], self._temperature, SAMPLES, offsets[chunk])
            for chunk in chunks
        ]
        tokens = torch.cat([part.tokens for part in parts]).cpu().split(counts)
        entropy = torch.cat([part.entropy for part in parts]).cpu().split(counts)
        for key, own_tokens, own_entropy in zip(keys, tokens, entropy, strict=True):
            self.store.put(key, own_tokens.numpy(), own_entropy.numpy())
        self.filled_tokens += sum(counts)
