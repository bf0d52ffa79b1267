"""Which encoder outputs the runner holds. Accounting only."""

from collections import OrderedDict
from dataclasses import dataclass


@dataclass
class Entry:
    rows: int
    pieces: int = 0  # encoded so far, steps in flight included
    users: int = 0


class EncoderCache:
    """Least recently used first out. An item larger than the whole cache is let in when nothing else is in use."""

    def __init__(self, rows: int) -> None:
        self._capacity = rows
        self._entries: dict[bytes, Entry] = {}
        self._idle: OrderedDict[bytes, None] = OrderedDict()
        self.rows = 0
        self.held_rows = 0

    def __getitem__(self, key: bytes) -> Entry:
        return self._entries[key]

    def hold(self, key: bytes, rows: int, dropped: list[bytes]) -> bool:
        """Pin an entry, making it if there is room. The keys evicted for it are added to `dropped`."""
        if key not in self._entries:
            if self.held_rows and self.held_rows + rows > self._capacity:
                return False
            while self._idle and self.rows + rows > self._capacity:
                dropped.append(self._idle.popitem(last=False)[0])
                self.rows -= self._entries.pop(dropped[-1]).rows
            self._entries[key] = Entry(rows)
            self.rows += rows
        entry = self._entries[key]
        if not entry.users:
            self._idle.pop(key, None)
            self.held_rows += entry.rows
        entry.users += 1
        return True

    def release(self, key: bytes) -> None:
        entry = self._entries[key]
        entry.users -= 1
        if not entry.users:
            self._idle[key] = None
            self.held_rows -= entry.rows
