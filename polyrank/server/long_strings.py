"""Builds a string of hundreds of megabytes without holding the GIL for long.

`str.join` copies everything in one call. So does `+=`, whenever the allocator moves the string or a wider character
comes. Only CPython's C API can allocate a string first, and then fill it piece by piece.
"""

import ctypes
from collections.abc import Callable, Iterator
from ctypes import c_ssize_t, c_uint32, c_void_p, py_object

_new_string = ctypes.PYFUNCTYPE(c_void_p, c_ssize_t, c_uint32)(("PyUnicode_New", ctypes.pythonapi))
_copy_characters = ctypes.PYFUNCTYPE(c_ssize_t, c_void_p, c_ssize_t, py_object, c_ssize_t, c_ssize_t)(
    ("PyUnicode_CopyCharacters", ctypes.pythonapi)
)
_release = ctypes.PYFUNCTYPE(None, c_void_p)(("Py_DecRef", ctypes.pythonapi))


def join(pieces: Callable[[], Iterator[str]]) -> str:
    """Joins what `pieces` yields. It is called twice and must yield the same, so that no piece need be kept."""
    length = 0
    widest = 0
    for piece in pieces():
        length += len(piece)
        if not piece.isascii():
            widest = max(widest, ord(max(piece)))
    address = _new_string(length, widest)  # not an object yet, since only a string with one reference may be written
    try:
        filled = 0
        for piece in pieces():
            filled += _copy_characters(address, filled, piece, 0, len(piece))
        assert filled == length
        text: str = ctypes.cast(address, py_object).value
        return text
    finally:
        _release(address)
