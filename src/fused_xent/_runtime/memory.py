"""Advice to the operating system about fresh buffers."""

import ctypes
import mmap
import sys
from typing import Final

HUGE_FROM: Final = 1 << 22  # bytes
# Looking it up takes as long as the kernel does on 256 KiB.
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def prefer_huge_pages(address: int, size: int) -> None:
    """Do for a framework's new buffer what NumPy does for its own.

    Faulting in small pages costs several times as much as the kernel.
    """
    if size >= HUGE_FROM and _madvise is not None:
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
        _madvise(start, length, mmap.MADV_HUGEPAGE)
