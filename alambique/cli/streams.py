"""Set up the process's output, so that printing progress can never end a run."""

import io
import os
import sys
from typing import Any


class _MayBeUnread(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:  # a closed pipe, a terminal that has gone, a full disk under a log
            return len(data)


def prepare_streams() -> None:
    if os.name == "posix":  # a Windows console is not a plain file
        raw = _MayBeUnread(sys.stderr.fileno(), "w", closefd=False)
        sys.stderr = io.TextIOWrapper(io.BufferedWriter(raw), sys.stderr.encoding, line_buffering=True)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
