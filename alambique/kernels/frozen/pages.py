"""Give back the memory of weights that are mapped from a file. They stay valid: the next read maps them in again."""

import ctypes
import mmap
import sys
from pathlib import Path

from torch import Tensor


def release_pages(weight: Tensor) -> None:
    """Unmap the pages of `weight`, if this is Linux and it is a view of a file. Any other memory would be zeroed."""
    if sys.platform != "linux":
        return
    storage = weight.untyped_storage()
    if storage.resizable():  # torch allocated it
        return
    start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (weight.data_ptr() + weight.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end and _maps_a_file(start, end):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _maps_a_file(start: int, end: int) -> bool:
    try:
        mappings = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return False
    for mapping in mappings:
        addresses, _, _, _, inode, *_ = mapping.split()
        low, high = (int(address, 16) for address in addresses.split(b"-"))
        if low <= start and end <= high:
            return inode != b"0"
    return False
