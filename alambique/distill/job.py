"""Keep the folder of a `distill` command: which stages are done, what they found, and the time that they took."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alambique.digests import read_record, write_record
from alambique.errors import InputError
from alambique.files import PARTIAL, check_can_be_folder, check_format, locked

FORMAT = 1
STATE_FILE, LOCK_FILE = "distill.json", ".lock"


class Job:
    def __init__(self, folder: Path, state: dict[str, Any], started: float) -> None:
        self.folder, self._state, self._since = folder, state, started
        self.labelled, self.train, self.test = (folder / f"{name}.jsonl" for name in ("labelled", "train", "test"))
        self.student, self.release = folder / "student", folder / "release"
        self.predictions = folder / "predictions.jsonl"

    @property
    def seconds(self) -> float:
        """Return the time that counts against --minutes, over all invocations."""
        return self._state["seconds"] + time.monotonic() - self._since

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        self.save()
        try:
            yield
        finally:
            self._since = time.monotonic()

    def recall(self, stage: str) -> Any:
        return self._state["stages"].get(stage)

    def remember(self, stage: str, found: Any) -> Any:
        self._state["stages"][stage] = found
        self.save()
        return found

    def save(self) -> None:
        self._state["seconds"], self._since = self.seconds, time.monotonic()
        write_record(self.folder / STATE_FILE, self._state)


@contextmanager
def open_job(folder: Path, settings: Mapping[str, Any], started: float) -> Iterator[Job]:
    """Begin a job in `folder`, or resume the one that was begun there with the same `settings`, keyed by flag."""
    check_can_be_folder(folder)
    file = folder / STATE_FILE
    ours = (LOCK_FILE, PARTIAL)
    if not file.exists() and folder.is_dir() and any(not each.name.startswith(ours) for each in folder.iterdir()):
        raise InputError(
            f"{folder} is not empty and has no {STATE_FILE}. Nothing is overwritten: choose another --out."
        )
    with locked(folder / LOCK_FILE, f"{folder} is in use by another process. Wait for it, or choose another --out."):
        state: dict[str, Any] = read_record(file) if file.exists() else {"format": FORMAT, "stages": {}}
        check_format(state.get("format"), FORMAT, file)
        stored = state.setdefault("settings", dict(settings))
        for flag, stage in _FIRST_USED.items():
            if stored.get(flag) != settings[flag] and stage in state["stages"]:
                kept = f" Its teacher's answers can be reused: give --data {folder / 'labelled.jsonl'}."
                raise InputError(
                    f"{folder} was begun with another {flag}. Undo the change to go on, or choose another --out."
                    + (kept if (folder / "labelled.jsonl").exists() else "")
                )
        state |= {"settings": dict(settings), "seconds": state.get("seconds", 0.0) if state["stages"] else 0.0}
        job = Job(folder, state, started)
        job.save()
        try:
            yield job
        finally:
            job.save()


# A flag may be corrected until the stage that depends on it has been stored.
_FIRST_USED = {
    **dict.fromkeys(("--data", "--examples", "--valid", "--teacher", "--api-model", "--system"), "rows"),
    **dict.fromkeys(("--base", "--size", "--minutes", "--quant", "--set"), "begun"),
    "--version": "release",
}
