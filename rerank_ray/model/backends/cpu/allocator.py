"""Make glibc reuse freed memory. Each page that it returns to the system causes a page fault in the next pass."""

import ctypes
import platform

import torch

# Parameters of mallopt, from malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_MAX = -4


def raise_mmap_threshold() -> None:
    """Make glibc retain one batch's memory. This is mild enough for a process that the user owns.

    glibc retains twice the size of the largest block that has been freed, for blocks of up to 32 MB.
    """
    torch.empty(30 << 20, dtype=torch.uint8)


def disable_malloc_trim() -> None:
    """Make glibc retain all freed memory, so the process stays at its peak size.

    Use it only in the project's own worker processes, which repeat the same work.
    """
    if platform.libc_ver()[0] == "glibc":
        # A thread's 64 MB heaps are unmapped when empty, unless M_TOP_PAD exceeds their size.
        for parameter, value in ((M_TRIM_THRESHOLD, -1), (M_TOP_PAD, 128 << 20), (M_MMAP_MAX, 0)):
            ctypes.CDLL(None).mallopt(parameter, value)
