"""Gives parts of the process's main memory back to the system."""

import ctypes
import mmap

_LIBC = ctypes.CDLL(None)


def release_pages(address: int, size: int) -> None:
    """Takes the whole pages among these bytes out of resident memory. The addresses stay valid.

    Pages that map a file are read from it again when they are touched. Any others lose their contents.
    """
    start = address + -address % mmap.PAGESIZE
    length = (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
