"""A collection that stays sorted while its items come, go and change their places."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from typing import Any, Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)
Place = tuple[Any, ...]  # the lowest comes first


class Ranking(Generic[Item]):
    """Items in the order of their places, which must all differ. A change takes a binary search."""

    def __init__(self) -> None:
        self.place_of: dict[Item, Place] = {}
        self._places: list[Place] = []
        self._items: list[Item] = []

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self._items)

    def __contains__(self, item: object) -> bool:
        return item in self.place_of

    def first(self) -> Item:
        return self._items[0]

    def put(self, item: Item, place: Place) -> None:
        """Adds an item, or moves it."""
        self.discard(item)
        index = bisect_left(self._places, place)
        self._places.insert(index, place)
        self._items.insert(index, item)
        self.place_of[item] = place

    def discard(self, item: Item) -> None:
        place = self.place_of.pop(item, None)
        if place is not None:
            index = bisect_left(self._places, place)
            del self._places[index]
            del self._items[index]
