"""Giving freed memory back to the system, which glibc would keep. Elsewhere this does nothing."""

import ctypes

LARGE_BYTES = 8 << 20

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_little_free_memory() -> None:
    """Or once a large block has been freed, each of up to eight heaps for each core keeps 64 MiB at
    its end, where `return_free_memory` does not reach.
    """
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_TRIM_THRESHOLD, LARGE_BYTES)
        set_option(_M_MMAP_THRESHOLD, LARGE_BYTES // 2)


def return_free_memory() -> None:
    """That which lies between blocks in use. It takes milliseconds."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
