"""Having glibc give freed memory back to the system. With another C library, nothing is done."""

import ctypes
import platform

_M_MMAP_THRESHOLD = -3
_LEAST, _MOST = 2**17, 2**25
"""Left alone, glibc raises its threshold from the first to the second, as blocks are freed."""


def keep_off(size: int) -> None:
    """From now on, a block of `size` bytes or more is mapped by itself, and doesn't make the heap grow.

    In the heap, an aligned block leaves a hole that the next of its size doesn't fit.
    """
    if size < _MOST and (libc := _glibc()):
        libc.mallopt(_M_MMAP_THRESHOLD, max(size, _LEAST))


def trim() -> None:
    """Gives back the heap's free pages."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
