"""This process's place among those that `torchrun` or `accelerate launch` started, known before torch is imported."""

import os


def processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_main() -> bool:
    """Only the main process writes to the run folder and prints."""
    return processes() == 1 or os.environ.get("RANK", "0") == "0"


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
