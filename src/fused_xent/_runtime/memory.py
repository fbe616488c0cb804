"""Advice to the operating system about fresh buffers."""

import ctypes
import mmap
import sys


def prefer_huge_pages(address: int, size: int) -> None:
    """Do for a framework's new buffer what NumPy does for its own.

    Faulting in small pages costs several times as much as the kernel.
    """
    if size >= 1 << 22 and sys.platform == "linux":
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
