"""Keeps one copy of an adapter on a CPU, where the device pool and the host tier are the same memory."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from polyrank.kernels.host_memory import release_pages
from polyrank.lora.adapter import Packed


class SingleCopy:
    """Frees the host's copy of an adapter once it is in the pool, and restores a page before the pool overwrites it.

    So a `Packed` that has been through here has valid `pages` only for this pool. An adapter that is loaded a second
    time keeps both copies: the pool is then too small for the traffic, and restoring would slow every swap.
    """

    def __init__(self, values: Tensor) -> None:
        self._values = values  # the pool's pages
        self._lock = threading.Lock()  # held for one page at a time, so a large background load holds up no step
        # For each page of the pool that has the only copy: the adapter, and which of its pages that is.
        self._origins: dict[int, tuple[weakref.ref[Packed], int]] = {}
        self._first_places: weakref.WeakKeyDictionary[Packed, Sequence[int]] = weakref.WeakKeyDictionary()

    @contextmanager
    def loading(self, packed: Packed, pages: Sequence[int]) -> Iterator[None]:
        """The block must copy `packed` into these pages of the pool."""
        earlier_pages = self._first_places.get(packed)
        for page in earlier_pages or ():
            self._restore(page, only_for=packed)
        for page in pages:
            self._restore(page)
        yield
        if earlier_pages is None:
            self._free(packed, pages)

    def restore_all(self) -> None:
        """Gives every adapter its host copy back, so that the pool's contents may be lost."""
        for page in list(self._origins):
            self._restore(page)
        self._first_places.clear()

    def _restore(self, page: int, only_for: Packed | None = None) -> None:
        with self._lock:
            if page not in self._origins:
                return
            reference, index = self._origins[page]
            packed = reference()
            if only_for and packed is not only_for:
                return
            if packed:  # or else the host tier has dropped it
                packed.pages[index].copy_(self._values[page])
            del self._origins[page]

    def _free(self, packed: Packed, pages: Sequence[int]) -> None:
        reference = weakref.ref(packed)
        with self._lock:
            self._first_places[packed] = pages
            self._origins.update({page: (reference, index) for index, page in enumerate(pages)})
        release_pages(packed.pages.data_ptr(), len(pages) * packed.pages.stride(0) * packed.pages.element_size())
