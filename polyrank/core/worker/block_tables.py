"""Every batch slot's block table, kept on the device. A step uploads only the entries that have changed."""

from array import array
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from polyrank.core.kv_cache.groups import NULL_PAGE
from polyrank.core.worker.input_batch import Integers
from polyrank.core.worker.staging import StagingBuffer
from polyrank.kernels.interface import PAGE_TOKENS, ceil_div, round_up


class BlockTables:
    """`pages[column]` is `PagedRows.pages`. In it, a batch slot's table starts at the slot's number times `entries`.

    The host keeps a copy, as it will be once all staged steps have run. Entries past the end of a table are left over
    from earlier sequences, and are never read.
    """

    def __init__(self, device: torch.device, batch_slots: int, columns: int, max_length: int) -> None:
        self.entries = round_up(ceil_div(max_length, PAGE_TOKENS), 4)  # so that each column is aligned to 16 bytes
        self.pages = torch.empty((columns, batch_slots * self.entries), dtype=torch.int32, device=device)
        self._columns = columns
        self._copy = np.empty((batch_slots, self.entries * columns), np.int32)  # in the scheduler's order
        self.clear()

    def clear(self) -> None:
        """Makes host and device agree again, after a step that was staged and has not run."""
        self.pages.fill_(NULL_PAGE)
        self._copy.fill(NULL_PAGE)

    def stage(self, staging: StagingBuffer, tables: Mapping[int, "array[int]"]) -> None:
        """Takes new tables by batch slot, and stages what differs from the old ones."""
        if not tables:
            return
        new = np.frombuffer(b"".join(tables.values()), np.int32)
        old = np.concatenate([self._copy[batch_slot, : len(table)] for batch_slot, table in tables.items()])
        changed = (new != old).nonzero()[0]
        if not len(changed):
            return
        starts = np.array([0, *map(len, tables.values())]).cumsum()
        shifts = np.array(list(tables)) * self._copy.shape[1] - starts[:-1]
        places = changed + shifts[starts.searchsorted(changed, "right") - 1]
        pages = new[changed]
        self._copy.ravel()[places] = pages
        entries, columns = np.divmod(places, self._columns)
        staging["page places"] = columns * self.pages.shape[1] + entries
        staging["pages"] = pages

    def update(self, staging: StagingBuffer) -> None:
        """Applies the staged changes on the device."""
        if "pages" in staging:
            self.pages.view(-1).index_copy_(0, staging["page places"], staging["pages"])

    def slots(self, batch_slots: Integers, positions: Integers) -> NDArray[np.int64]:
        """Returns `PagedRows.slots` for tokens at these positions, as [columns, tokens]."""
        entries = positions // PAGE_TOKENS  # several times as fast as divmod
        offsets = positions - entries * PAGE_TOKENS
        pages = self._copy.reshape(-1, self._columns).take(batch_slots * self.entries + entries, axis=0)
        return pages.T.astype(np.int64) * PAGE_TOKENS + offsets
