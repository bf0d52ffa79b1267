"""An adapter in host memory, already laid out as the device pool wants it."""

import hashlib
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from polyrank.errors import AdapterError
from polyrank.kernels.interface import ROW_ALIGN, ceil_div, round_up
from polyrank.lora.targets import Part, Target


@dataclass(frozen=True)
class Update:
    """One target's change: y += scale · B (A x)."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    """`digest` covers what changes the maths and nothing else; `parts` does so for each part that it touches."""

    digest: str
    parts: Mapping[Part, bytes]
    rank: int  # the highest
    pages: Tensor  # [pages, page size + overhang], overlapping windows on one run of rows: see `LoraTable`
    entries: Tensor
    scales: Tensor

    @property
    def page_count(self) -> int:
        return self.pages.shape[0]


class Layout:
    """How one base model's adapters are cut into pages. `rename` gives the present path of a module's former one."""

    def __init__(self, targets: Sequence[Target], dtype: torch.dtype, rename: Callable[[str], str] = str) -> None:
        self.targets = tuple(targets)
        self._numbers = {target.module: index for index, target in enumerate(targets)}
        self._rename = rename
        self.dtype = dtype
        self.overhang = round_up(max(max(target.inputs, target.outputs) for target in targets), ROW_ALIGN)
        self.page_size = 1 << (32 * self.overhang - 1).bit_length()  # the overhang wastes 3% at most
        self.page_bytes = (self.page_size + self.overhang) * dtype.itemsize

    def number(self, module: str) -> int | None:
        """The target at this path, as any version of transformers had it."""
        return self._numbers.get(self._rename(module))

    def pages_for(self, ranks: Mapping[int, int]) -> int:
        """Pages taken by an adapter with these ranks, by target number."""
        size = sum(
            rank * (round_up(self.targets[index].inputs, ROW_ALIGN) + round_up(self.targets[index].outputs, ROW_ALIGN))
            for index, rank in ranks.items()
        )
        return ceil_div(size, self.page_size)

    def most_pages(self, rank: int) -> int:
        return self.pages_for(dict.fromkeys(range(len(self.targets)), rank))

    def pack(self, updates: Mapping[int, Update]) -> Adapter:
        """`updates` is keyed by target number. The result shares no memory with it."""
        ranks = {index: len(update.a) for index, update in updates.items()}
        values = torch.zeros(self.pages_for(ranks) * self.page_size + self.overhang, dtype=self.dtype)
        entries, scales = [[0, 0, 0] for _ in self.targets], [0.0] * len(self.targets)
        hashes = {self.targets[index].part: hashlib.sha256() for index in updates}
        offset = 0
        for index, update in sorted(updates.items()):
            target, rank = self.targets[index], ranks[index]
            entries[index][0], scales[index] = rank, update.scale
            hashes[target.part].update(target.module.encode() + struct.pack("<xqd", rank, update.scale))
            for column, rows in enumerate((update.a, update.b.T), 1):
                size = rank * round_up(rows.shape[1], ROW_ALIGN)
                placed = values[offset : offset + size].view(rank, -1)
                placed[:, : rows.shape[1]] = rows
                if not placed.isfinite().all():
                    raise AdapterError(f"The adapter's weights for {target.module} are not finite in {self.dtype}")
                hashes[target.part].update(rows.float().contiguous().numpy().data)
                entries[index][column] = offset
                offset += size
        parts = {part: hashes[part].digest() for part in sorted(hashes)}
        return Adapter(
            digest=hashlib.sha256(b"".join(parts.values())).hexdigest(),
            parts=parts,
            rank=max(ranks.values()),
            pages=values.unfold(0, self.page_size + self.overhang, self.page_size),
            entries=torch.tensor(entries, dtype=torch.int64),
            scales=torch.tensor(scales, dtype=torch.float32),
        )
