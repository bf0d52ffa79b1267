"""How one base model's adapters are identified, and cut into pages."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from polyrank.errors import AdapterError
from polyrank.kernels.interface import ENTRY, REMOVED, ROW_ALIGN, ceil_div, round_up
from polyrank.lora.adapter import Adapter, Manifest, Packed
from polyrank.lora.targets import ALORA, DECODER, HEAD, Part, Target
from polyrank.lora.weights import LoraWeights, ModuleWeights

_LEAST_OVERHANG = 128  # kernels read this many columns of a wide row for one look-up
_MAP_ROWS = 2  # an int32 takes two 16-bit values
_SCALED = ("a", "b", "bias")


@dataclass(frozen=True)
class _Block:
    """Rows for one field of an entry. A wide block's are padded to the vocabulary and the room for added tokens."""

    field: str
    rows: Tensor
    wide: bool

    @property
    def size(self) -> int:
        return 0 if self.wide else len(self.rows) * round_up(self.rows.shape[1], ROW_ALIGN)


def _blocks(target: Target, update: ModuleWeights) -> Iterator[_Block]:
    for name, tensor in update.tensors.items():
        if name != "tokens":
            wide = name == "a" if target.kind == "embedding" else target.kind == "head" and name not in ("a", "rows")
            yield _Block(name, tensor.T if name == "b" else torch.atleast_2d(tensor), wide)


class Layout:
    """`rename` gives the present path of a module's former one. `parameters` are those of towers and projectors."""

    ranks = 1

    def __init__(
        self,
        targets: Sequence[Target],
        dtype: torch.dtype,
        rename: Callable[[str], str] = str,
        parameters: Mapping[str, Part] | None = None,
        added_tokens: int = 0,
        least_overhang: int = _LEAST_OVERHANG,
    ) -> None:
        self.targets, self.dtype, self.rename = tuple(targets), dtype, rename
        self.parameters, self.added_tokens = parameters or {}, added_tokens
        self.numbers = {target.module: index for index, target in enumerate(targets)}
        self.tables: dict[str, Target] = {
            target.kind: target for target in targets if target.kind in ("embedding", "head")
        }
        tables = self.tables.values()
        sizes = ((each.outputs, each.inputs) if each.kind == "head" else (each.inputs, each.outputs) for each in tables)
        self.vocabulary, self._hidden = next(sizes, (0, 0))
        self._wide = round_up(self.vocabulary + added_tokens, ROW_ALIGN)
        self._linears = [target for target in targets if target.kind == "linear"]
        widths = (width for target in self._linears for width in (target.inputs, target.outputs))
        self.overhang = round_up(max(least_overhang, *widths), ROW_ALIGN)
        self.page_size = 1 << (32 * self.overhang - 1).bit_length()  # the overhang wastes 3% at most
        self.page_bytes = (self.page_size + self.overhang) * dtype.itemsize

    def target(self, module: str) -> Target | None:
        return self.targets[self.numbers[module]] if module in self.numbers else None

    def lora_pages(self, rank: int) -> int:
        """Of a LoRA on every linear layer."""
        widths = (round_up(each, ROW_ALIGN) for target in self._linears for each in (target.inputs, target.outputs))
        return ceil_div(ROW_ALIGN + rank * sum(widths), self.page_size)

    def most_pages(self, rank: int) -> int:
        """Of any adapter: that, vectors everywhere, both tables with a LoRA each, and whole towers."""
        size = sum(3 * round_up(target.outputs, ROW_ALIGN) for target in self.targets)
        size += sum(2 * each.inputs * each.outputs for each in self._linears if each.part != DECODER)
        if self.tables:
            hidden = round_up(self._hidden, ROW_ALIGN)
            size += 2 * (self._wide * (hidden + rank + _MAP_ROWS + 2) + rank * hidden)
        return self.lora_pages(rank) + ceil_div(size, self.page_size)

    def most_values(self, updates: Mapping[str, Sequence[int]], parameters: Mapping[str, int]) -> int:
        """Of what an adapter with this outline has for these layers."""
        size = ROW_ALIGN + sum(round_up(parameters.get(name, 0), ROW_ALIGN) for name in self.parameters)
        for target in (each for each in self.targets if each.module in updates):
            rank, vectors, rows = updates[target.module]
            inputs = self._wide if target.kind == "embedding" else round_up(target.inputs, ROW_ALIGN)
            outputs = self._wide if target.kind == "head" else round_up(target.outputs, ROW_ALIGN)
            size += rank * (inputs + outputs) + vectors * outputs
            if rows >= 0:
                size += min(rows, self._wide) * round_up(self._hidden, ROW_ALIGN) + _MAP_ROWS * self._wide
        return size

    def adapter(self, manifest: Manifest, owner: str = "") -> Adapter:
        return Adapter(manifest, ceil_div(manifest.values + manifest.wide_rows * self._wide, self.page_size), owner)

    def describe(self, changes: LoraWeights) -> Manifest:
        hashes: defaultdict[Part, Any] = defaultdict(hashlib.sha256)
        regions: dict[str, set[str]] = {"adapts": set(), "alters": set(), "replaces": set()}

        def digest(part: Part, name: str, tensor: Tensor, scale: float = 1.0) -> None:
            hashes[part].update(repr((name, tuple(tensor.shape), float(scale))).encode())
            hashes[part].update((tensor.float() if tensor.is_floating_point() else tensor).contiguous().numpy().data)

        for module, update in sorted(changes.updates.items()):
            target = self.targets[self.numbers[module]]
            for name, tensor in update.tensors.items():
                gated = changes.trigger and name in _SCALED and target.part == DECODER
                digest(ALORA if gated else target.part, f"{module}:{name}", tensor, update.scale if name == "a" else 1)
                regions["adapts" if name in _SCALED else "alters"].add(target.region)
            if update.tokens is not None:
                regions["replaces"].add(target.region)
        for name, tensor in sorted(changes.parameters.items()):
            digest(part := self.parameters[name], name, tensor)
            regions["alters"].add(str(part))
            if tensor.ndim > 1:
                regions["replaces"].add(str(part))
        if changes.vocabulary:
            digest(HEAD, "vocabulary", torch.tensor([changes.vocabulary]))

        parts = tuple((*part, hashes[part].hexdigest()) for part in sorted(hashes))
        return Manifest(
            digest=hashlib.sha256(repr((parts, changes.trigger)).encode()).hexdigest(),
            parts=parts,
            **self.measure(changes).model_dump(include={"rank", "values", "wide_rows"}),
            outline=changes.outline(),
            trigger=changes.trigger,
            vocabulary=changes.vocabulary,
            extras=any(self.targets[self.numbers[module]].kind != "linear" for module in changes.updates),
            **{name: tuple(sorted(each)) for name, each in regions.items()},
        )

    def measure(self, changes: LoraWeights) -> Manifest:
        """Only the sizes, so no weights are read. The first row is empty, so that an offset of 0 can mean none."""
        updates = changes.updates.items()
        blocks = [block for module, each in updates for block in _blocks(self.targets[self.numbers[module]], each)]
        values = ROW_ALIGN + sum(block.size for block in blocks)
        values += sum(round_up(each.numel(), ROW_ALIGN) for each in changes.parameters.values())
        maps = sum(each.tokens is not None for _, each in updates)
        wide_rows = _MAP_ROWS * maps + sum(len(block.rows) for block in blocks if block.wide)
        rank = max((len(each.a) for _, each in updates if each.a is not None), default=0)
        return Manifest(digest="", parts=(), rank=rank, values=values, wide_rows=wide_rows)

    def pack(self, changes: LoraWeights) -> Packed:
        """The result shares no memory with `changes`."""
        size = self.adapter(self.measure(changes)).page_count * self.page_size
        values, offset = torch.zeros(size + self.overhang, dtype=self.dtype), ROW_ALIGN

        def place(name: str, rows: Tensor, width: int) -> int:
            nonlocal offset
            start, offset = offset, offset + len(rows) * width
            placed = values[start:offset].view(len(rows), width)
            placed[:, : rows.shape[1]] = rows
            if len(rows) and not all(map(math.isfinite, torch.aminmax(placed))):
                raise AdapterError(f"The adapter's weights for {name} are not finite in {self.dtype}")
            return start

        entries, scales = [[0] * len(ENTRY) for _ in self.targets], [0.0] * len(self.targets)
        for module, update in changes.updates.items():
            target = self.targets[number := self.numbers[module]]
            entry = {"rank": 0 if update.a is None else len(update.a)}
            for block in _blocks(target, update):
                width = self._wide if block.wide else round_up(block.rows.shape[1], ROW_ALIGN)
                entry[block.field] = place(module, block.rows, width)
            if update.tokens is not None:
                entry["row_map"], offset = offset, offset + _MAP_ROWS * self._wide
                row_map = values[entry["row_map"] : offset].view(torch.int32)
                if changes.vocabulary is not None:
                    row_map[changes.vocabulary : self.vocabulary] = REMOVED
                row_map[update.tokens] = torch.arange(1, len(update.tokens) + 1, dtype=torch.int32)
            entries[number], scales[number] = [entry.get(name, 0) for name in ENTRY], update.scale
        parameters = {
            name: (
                self.parameters[name],
                place(name, each.reshape(1, -1), round_up(each.numel(), ROW_ALIGN)),
                each.shape,
            )
            for name, each in changes.parameters.items()
        }
        pages = values.unfold(0, self.page_size + self.overhang, self.page_size)
        return Packed(pages, torch.tensor(entries), torch.tensor(scales, dtype=torch.float32), parameters)
