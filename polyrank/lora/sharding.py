"""Cuts an adapter as the model is cut, so that it adds no communication between ranks.

Where a rank has some of a layer's outputs, it gets all of A and those rows of B. Where it has some of the inputs, it
gets those columns of A and all of B: its share of B A x then joins the sum that the base layer needs anyway.
"""

import dataclasses
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from polyrank.kernels.interface import ceil_div
from polyrank.lora.adapter import Adapter, Manifest, Packed
from polyrank.lora.layout import Layout
from polyrank.lora.targets import Target
from polyrank.lora.weights import LoraWeights, ModuleWeights, read_outline


def rows_of(tensor: Tensor, runs: Sequence[range]) -> Tensor:
    return torch.cat([tensor[run.start : run.stop] for run in runs])


def _cut(update: ModuleWeights, target: Target) -> ModuleWeights:
    kept, (inputs, outputs) = update.tensors, target.shard
    if outputs is not None:
        kept |= {name: rows_of(kept[name], outputs) for name in kept.keys() & {"b", "bias", "gain", "shift"}}
    if inputs is not None and update.a is not None:
        kept["a"] = update.a[:, inputs.start : inputs.stop]
    if inputs is not None and inputs.start:  # the ranks' results are added up, so only the first has the constants
        kept = {name: each for name, each in kept.items() if name not in ("bias", "shift")}
    if (tokens := target.tokens) is not None and update.tokens is not None:
        own = (tokens.start <= update.tokens) & (update.tokens < tokens.stop)
        kept |= {"tokens": update.tokens[own] - tokens.start, "rows": kept["rows"][own]}
    return ModuleWeights(scale=update.scale, **kept)


def shard_of(changes: LoraWeights, layout: Layout) -> LoraWeights:
    """What acts on the layers of one rank."""
    held = ((layout.target(module), update) for module, update in changes.updates.items())
    updates = {target.module: _cut(update, target) for target, update in held if target}
    parameters = {name: each for name, each in changes.parameters.items() if name in layout.parameters}
    vocabulary = changes.vocabulary
    if vocabulary and (tokens := next((each.tokens for each in layout.tables.values()), None)):
        vocabulary = min(max(0, vocabulary - tokens.start), len(tokens))
    return LoraWeights(updates, parameters, changes.trigger, vocabulary)


@lru_cache(maxsize=1024)
def _most_values(outline: str, shards: tuple[Layout, ...]) -> int:
    updates, parameters = read_outline(outline)
    return max(shard.most_values(updates, parameters) for shard in shards)


class ShardedLayout(Layout):
    """The whole model's, over the layouts of its ranks. Their pools are alike, so one scheduler keeps the books of
    all: an adapter takes the same pages everywhere, as many as its largest shard needs."""

    def __init__(self, whole: Layout, shards: Sequence[Layout]) -> None:
        super().__init__(whole.targets, whole.dtype, whole.rename, whole.parameters, whole.added_tokens)
        self.shards = tuple(
            Layout(each.targets, each.dtype, each.rename, each.parameters, each.added_tokens, self.overhang)
            for each in shards
        )
        self.ranks = len(shards)

    def measure(self, changes: LoraWeights) -> Manifest:
        return super().measure(changes).model_copy(update={"outline": changes.outline()})

    def adapter(self, manifest: Manifest, owner: str = "") -> Adapter:
        """One that was stored with no outline is given the room of the whole."""
        if not manifest.outline:
            return super().adapter(manifest, owner)
        return Adapter(manifest, ceil_div(_most_values(manifest.outline, self.shards), self.page_size), owner)

    def pack(self, changes: LoraWeights) -> Packed:
        own, *others = (shard.pack(shard_of(changes, shard)) for shard in self.shards)
        return dataclasses.replace(own, others=tuple(others))
