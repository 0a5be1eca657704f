"""Set up the command line's own process. These settings cannot be put back, so the Python API leaves them alone."""

import _thread
import ctypes
import gc
import io
import os
import sys
import threading
from typing import Any


class _MayBeUnread(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:  # a closed pipe, a terminal that has gone, a full disk under a log
            return len(data)


def prepare_streams() -> None:
    """Make sure that printing progress can never end a run."""
    if os.name == "posix":  # a Windows console is not a plain file
        raw = _MayBeUnread(sys.stderr.fileno(), "w", closefd=False)
        sys.stderr = io.TextIOWrapper(io.BufferedWriter(raw), sys.stderr.encoding, line_buffering=True)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


def keep_interrupts() -> None:
    """Raise a Ctrl-C again if it came during a finaliser or a hook of fork, where Python prints it and goes on."""
    report = sys.unraisablehook

    def hook(lost: "sys.UnraisableHookArgs") -> None:
        if issubclass(lost.exc_type, KeyboardInterrupt):
            threading.Timer(0.01, _thread.interrupt_main).start()  # Raised inside this hook, it would be lost again.
        else:
            report(lost)

    sys.unraisablehook = hook


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it unmaps each one, and the next step pays page faults for it."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
        return
    trim_threshold, mmap_threshold = -1, -3
    libc.mallopt(mmap_threshold, 32 << 20)  # the most that glibc accepts
    libc.mallopt(trim_threshold, 1 << 30)


def collect_rarely() -> None:
    """Have Python look for garbage less often. Importing torch and transformers makes a million objects that stay."""
    gc.set_threshold(100_000, 10, 10)
