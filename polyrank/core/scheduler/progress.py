"""The running sequences' counters, as arrays by batch slot.

Most of a large batch only decodes. A few operations on these arrays find all such sequences and move them on, so
scheduling runs no Python for each. `RunningState` reads and writes one sequence's entries of the same arrays.
"""

from array import array
from typing import Protocol, TypeAlias

import numpy as np

# The rows of the table. `RunningState` says what the first five mean.
COMPUTED_TOKENS, LENGTH, STEPS_IN_FLIGHT, ALLOCATED_UNTIL, PREEMPTING, _SEQUENCE, _TENANT = range(7)

Slots: TypeAlias = "array[int]"  # batch slots, of the type code "q". NumPy reads them far faster than a list


class _HasCounters(Protocol):
    counters: memoryview


class Counter:
    """An attribute whose value is kept in a row of the table."""

    def __init__(self, row: int) -> None:
        self._row = row

    def __get__(self, state: _HasCounters, owner: type | None = None) -> int:
        return state.counters[self._row]

    def __set__(self, state: _HasCounters, value: int) -> None:
        state.counters[self._row] = value


class Progress:
    """The table of counters. It has a column for each batch slot, which is all zeros while the slot is free."""

    def __init__(self, batch_slots: int) -> None:
        self._table = np.zeros((_TENANT + 1, batch_slots), np.int64)
        self._computed_tokens = self._table[COMPUTED_TOKENS]
        self._lengths = self._table[LENGTH]
        self._steps_in_flight = self._table[STEPS_IN_FLIGHT]
        self._allocated_until = self._table[ALLOCATED_UNTIL]
        self._preempting = self._table[PREEMPTING]
        self._sequences = self._table[_SEQUENCE]
        self._tenants = self._table[_TENANT]
        self._weights = np.ones(batch_slots)
        self._columns = [column.data for column in self._table.T]
        self.in_use: Slots = array("q")  # oldest first

    def counters(self, batch_slot: int) -> memoryview:
        """A view of one slot's column."""
        return self._columns[batch_slot]

    def add(self, batch_slot: int, sequence: int, tenant: int, weight: float) -> None:
        self._sequences[batch_slot] = sequence
        self._tenants[batch_slot] = tenant
        self._weights[batch_slot] = weight
        self.in_use.append(batch_slot)

    def remove(self, batch_slot: int) -> None:
        self._table[:, batch_slot] = 0
        self.in_use.remove(batch_slot)

    def sequences_in(self, batch_slots: Slots) -> list[int]:
        sequences: list[int] = self._sequences[np.array(batch_slots)].tolist()
        return sequences

    def short_of(self, position: int) -> list[int]:
        """The sequences that have not computed as far as `position`, oldest first."""
        slots = np.array(self.in_use)
        sequences: list[int] = self._sequences[slots[self._computed_tokens[slots] < position]].tolist()
        return sequences

    def split(self, batch_slots: Slots) -> tuple[Slots, list[int]]:
        """Returns those of the slots that can decode with the pages that they have, and the sequences in the others."""
        slots = np.array(batch_slots)
        can_decode = ((self._computed_tokens < self._allocated_until) & (self._preempting == 0))[slots]
        return array("q", slots[can_decode].tobytes()), self._sequences[slots[~can_decode]].tolist()

    def add_decodes(self, batch_slots: Slots, cost: float) -> list[float]:
        """Moves these slots on by a token of this cost. Returns the weighted cost to each tenant, by its number."""
        slots = np.array(batch_slots)
        self._computed_tokens[slots] += 1
        self._lengths[slots] += 1
        costs: list[float] = np.bincount(self._tenants[slots], cost / self._weights[slots], len(self._tenants)).tolist()
        return costs

    def count_step(self, batch_slots: Slots, change: int) -> None:
        """Counts a step of these slots as launched, with 1, or as committed, with -1."""
        self._steps_in_flight[np.array(batch_slots)] += change
