"""Computes the digests of one base model's adapters, and packs their weights into pages."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from polyrank.errors import AdapterError
from polyrank.kernels.interface import ENTRY, EXPERT_ENTRY, REMOVED, ROW_ALIGN, ceil_div, round_up
from polyrank.lora.adapter import Adapter, Manifest, Packed
from polyrank.lora.targets import ALORA, CLASSIFIER, DECODER, HEAD, Part, Target
from polyrank.lora.weights import LoraWeights, ModuleWeights

_LEAST_OVERHANG = 128  # kernels read this many columns of a wide row for one look-up
_MAP_ROWS = 2  # an int32 takes two 16-bit values
_RANK_PAGES = 64  # the most that a LoRA takes for each unit of its rank, which keeps the page tables small
_ON_LINEAR_LAYERS = ("linear", "experts")
_SCALED = ("a", "b", "bias")  # the fields of `ModuleWeights` that a scale applies to


@dataclass(frozen=True)
class _Block:
    """The rows for one field of a slot table entry.

    The rows of a `wide` block are padded to the vocabulary size plus the room for added tokens.
    """

    field: str
    rows: Tensor  # [rows, width], or for experts [experts, rows, width]
    wide: bool

    @property
    def size(self) -> int:
        return 0 if self.wide else math.prod(self.rows.shape[:-1]) * round_up(self.rows.shape[-1], ROW_ALIGN)


def _blocks(target: Target, module_weights: ModuleWeights) -> Iterator[_Block]:
    for name, tensor in module_weights.tensors.items():
        if name != "tokens":
            by_input_token = target.kind == "embedding" and name == "a"
            by_output_token = target.kind == "head" and name not in ("a", "rows")
            wide = by_input_token or by_output_token
            yield _Block(name, tensor.mT if name == "b" else torch.atleast_2d(tensor), wide)


def _values_per_rank(target: Target) -> int:
    if target.kind == "experts" and target.module.endswith("gate_up_proj"):
        return 0  # the separate gate and up have more, and an adapter has one form or the other
    return max(1, target.experts) * (round_up(target.inputs, ROW_ALIGN) + round_up(target.outputs, ROW_ALIGN))


class Layout:
    """The modules of a base model that adapters may change, and how adapter weights are arranged in pages.

    `rename` maps a module's path in older transformers to its current path. `parameters` names the parameters of towers
    and projectors, which an adapter may replace whole.
    """

    ranks = 1

    def __init__(
        self,
        targets: Sequence[Target],
        dtype: torch.dtype,
        rename: Callable[[str], str] = str,
        parameters: Mapping[str, Part] | None = None,
        added_tokens: int = 0,
        least_overhang: int = _LEAST_OVERHANG,
        least_page_size: int = 0,
    ) -> None:
        self.targets = tuple(targets)
        self.dtype = dtype
        self.rename = rename
        self.parameters = parameters or {}
        self.added_tokens = added_tokens
        self.numbers = {target.module: index for index, target in enumerate(targets)}
        self.expert_modules = {target.module.rpartition(".")[0] for target in targets if target.experts}
        self.tables: dict[str, Target] = {
            target.kind: target for target in targets if target.kind in ("embedding", "head")
        }
        sizes = (
            (table.outputs, table.inputs) if table.kind == "head" else (table.inputs, table.outputs)
            for table in self.tables.values()
        )
        self.vocabulary, self._hidden = next(sizes, (0, 0))
        self._wide = round_up(self.vocabulary + added_tokens, ROW_ALIGN)
        self._linears = [target for target in targets if target.kind in _ON_LINEAR_LAYERS]
        widths = (width for target in self._linears for width in (target.inputs, target.outputs))
        self.overhang = round_up(max(least_overhang, *widths), ROW_ALIGN)
        self._values_per_rank = sum(map(_values_per_rank, self._linears))
        least_page_size = max(least_page_size, self._values_per_rank // _RANK_PAGES)
        self.page_size = 1 << (max(least_page_size, 32 * self.overhang) - 1).bit_length()  # the overhang is 3% at most
        self.page_bytes = (self.page_size + self.overhang) * dtype.itemsize

    def target(self, module: str) -> Target | None:
        return self.targets[self.numbers[module]] if module in self.numbers else None

    def lora_pages(self, rank: int) -> int:
        """Returns the pages that a LoRA of this rank on every linear layer takes."""
        return ceil_div(ROW_ALIGN + rank * self._values_per_rank, self.page_size)

    def most_pages(self, rank: int) -> int:
        """Returns an upper bound on the pages of any adapter of this rank.

        It allows for a LoRA on every linear layer, bias, gain and shift vectors on every target, a whole embedding and
        head with a LoRA each, and whole towers and projectors.
        """
        size = sum(3 * round_up(target.outputs, ROW_ALIGN) for target in self.targets)
        size += sum(2 * linear.inputs * linear.outputs for linear in self._linears if linear.part != DECODER)
        if self.tables:
            hidden = round_up(self._hidden, ROW_ALIGN)
            size += 2 * (self._wide * (hidden + rank + _MAP_ROWS + 2) + rank * hidden)
        return self.lora_pages(rank) + ceil_div(size, self.page_size)

    def most_values(self, modules: Mapping[str, Sequence[int]], parameters: Mapping[str, int]) -> int:
        """Returns an upper bound on the pool values that an adapter with this outline takes for these layers."""
        size = ROW_ALIGN + sum(round_up(parameters.get(name, 0), ROW_ALIGN) for name in self.parameters)
        for target in self.targets:
            if target.module not in modules:
                continue
            rank, vectors, rows, *copies = modules[target.module]
            a_copies, b_copies = copies or (1, 1)
            inputs = self._wide if target.kind == "embedding" else round_up(target.inputs, ROW_ALIGN)
            outputs = self._wide if target.kind == "head" else round_up(target.outputs, ROW_ALIGN)
            size += rank * (a_copies * inputs + b_copies * outputs) + vectors * outputs
            if rows >= 0:
                size += min(rows, self._wide) * round_up(self._hidden, ROW_ALIGN) + _MAP_ROWS * self._wide
        return size

    def adapter(self, manifest: Manifest, owner: str = "") -> Adapter:
        return Adapter(manifest, ceil_div(manifest.values + manifest.wide_rows * self._wide, self.page_size), owner)

    def labels(self, weights: LoraWeights) -> int:
        """Returns how many labels the adapter's own classifier has, or 0 if it has none."""
        own = [name for name, part in self.parameters.items() if part == CLASSIFIER and name in weights.parameters]
        return len(weights.parameters[own[-1]]) if own else 0

    def describe(self, weights: LoraWeights) -> Manifest:
        """Returns the manifest of these weights, with their digests."""
        hashes: defaultdict[Part, Any] = defaultdict(hashlib.sha256)
        regions: dict[str, set[str]] = {"adapts": set(), "alters": set(), "replaces": set()}

        def digest(part: Part, name: str, tensor: Tensor, scale: float = 1.0) -> None:
            hashes[part].update(repr((name, tuple(tensor.shape), float(scale))).encode())
            hashes[part].update((tensor.float() if tensor.is_floating_point() else tensor).contiguous().numpy().data)

        for module, module_weights in sorted(weights.updates.items()):
            target = self.targets[self.numbers[module]]
            for name, tensor in module_weights.tensors.items():
                part = ALORA if weights.trigger and name in _SCALED and target.part == DECODER else target.part
                digest(part, f"{module}:{name}", tensor, module_weights.scale if name == "a" else 1)
                regions["adapts" if name in _SCALED else "alters"].add(target.region)
            if module_weights.tokens is not None:
                regions["replaces"].add(target.region)
        for name, tensor in sorted(weights.parameters.items()):
            part = self.parameters[name]
            digest(part, name, tensor)
            regions["alters"].add(str(part))
            if tensor.ndim > 1:
                regions["replaces"].add(str(part))
        if weights.vocabulary:
            digest(HEAD, "vocabulary", torch.tensor([weights.vocabulary]))

        parts = tuple((*part, hashes[part].hexdigest()) for part in sorted(hashes))
        return Manifest(
            digest=hashlib.sha256(repr((parts, weights.trigger)).encode()).hexdigest(),
            parts=parts,
            **self.measure(weights).model_dump(include={"rank", "values", "wide_rows"}),
            labels=self.labels(weights),
            outline=weights.outline(),
            trigger=weights.trigger,
            vocabulary=weights.vocabulary,
            extras=any(self.targets[self.numbers[module]].kind not in _ON_LINEAR_LAYERS for module in weights.updates),
            **{name: tuple(sorted(names)) for name, names in regions.items()},
        )

    def measure(self, weights: LoraWeights) -> Manifest:
        """Returns a manifest with only the sizes filled in, which reads no tensor's values."""
        modules = weights.updates.values()
        blocks = [
            block
            for module, module_weights in weights.updates.items()
            for block in _blocks(self.targets[self.numbers[module]], module_weights)
        ]
        values = ROW_ALIGN + sum(block.size for block in blocks)  # the first row is empty, so offset 0 can mean none
        values += sum(round_up(tensor.numel(), ROW_ALIGN) for tensor in weights.parameters.values())
        maps = sum(module.tokens is not None for module in modules)
        wide_rows = _MAP_ROWS * maps + sum(len(block.rows) for block in blocks if block.wide)
        rank = max((module.rank for module in modules), default=0)
        return Manifest(digest="", parts=(), rank=rank, values=values, wide_rows=wide_rows)

    def pack(self, weights: LoraWeights) -> Packed:
        """Copies the weights into pages. The result shares no memory with `weights`."""
        size = self.adapter(self.measure(weights)).page_count * self.page_size
        values = torch.zeros(size + self.overhang, dtype=self.dtype)
        offset = ROW_ALIGN

        def place(name: str, rows: Tensor, width: int) -> int:
            nonlocal offset
            start = offset
            offset += math.prod(rows.shape[:-1]) * width
            placed = values[start:offset].view(*rows.shape[:-1], width)
            placed[..., : rows.shape[-1]] = rows
            if len(rows) and not all(map(math.isfinite, torch.aminmax(placed))):
                raise AdapterError(f"The adapter's weights for {name} are not finite in {self.dtype}")
            return start

        entries = [[0] * len(ENTRY) for _ in self.targets]
        scales = [0.0] * len(self.targets)
        for module, module_weights in weights.updates.items():
            number = self.numbers[module]
            target = self.targets[number]
            entry = {"rank": module_weights.rank}
            for block in _blocks(target, module_weights):
                width = self._wide if block.wide else round_up(block.rows.shape[-1], ROW_ALIGN)
                entry[block.field] = place(module, block.rows, width)
                if target.experts and len(block.rows) > 1:
                    entry[f"{block.field}_stride"] = module_weights.rank * width
            if module_weights.tokens is not None:
                entry["row_map"] = offset
                offset += _MAP_ROWS * self._wide
                row_map = values[entry["row_map"] : offset].view(torch.int32)
                if weights.vocabulary is not None:
                    row_map[weights.vocabulary : self.vocabulary] = REMOVED
                row_map[module_weights.tokens] = torch.arange(1, len(module_weights.tokens) + 1, dtype=torch.int32)
            fields = EXPERT_ENTRY if target.experts else ENTRY
            entries[number][: len(fields)] = [entry.get(name, 0) for name in fields]
            scales[number] = module_weights.scale
        parameters = {}
        for name, tensor in weights.parameters.items():
            part = self.parameters[name]
            start = place(name, tensor.reshape(1, -1), round_up(tensor.numel(), ROW_ALIGN))
            parameters[name] = part, start, tensor.shape
        pages = values.unfold(0, self.page_size + self.overhang, self.page_size)
        return Packed(pages, torch.tensor(entries), torch.tensor(scales, dtype=torch.float32), parameters)
