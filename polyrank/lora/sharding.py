"""Shards an adapter the way the model is sharded, so that it adds no communication between ranks.

Where a rank has some of a layer's outputs (column parallel), it gets all of A and those rows of B. Where it has some of
the inputs (row parallel), it gets those columns of A and all of B: its share of B A x then joins the all-reduce that
the base layer needs anyway.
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
    """Selects outputs of a vector, of a matrix, or of each expert's matrix."""
    if tensor.ndim == 3:
        return torch.cat([tensor[:, run.start : run.stop] for run in runs], dim=1)
    return torch.cat([tensor[run.start : run.stop] for run in runs])


def _shard_module(module_weights: ModuleWeights, target: Target) -> ModuleWeights:
    kept = module_weights.tensors
    inputs, outputs = target.shard
    if outputs is not None:
        kept |= {name: rows_of(kept[name], outputs) for name in kept.keys() & {"b", "bias", "gain", "shift"}}
    if inputs is not None and module_weights.a is not None:
        kept["a"] = module_weights.a[..., inputs.start : inputs.stop]
    if inputs is not None and inputs.start:  # the all-reduce sums the ranks, so only the first keeps the constant terms
        kept = {name: tensor for name, tensor in kept.items() if name not in ("bias", "shift")}
    tokens = target.tokens
    if tokens is not None and module_weights.tokens is not None:
        own = (tokens.start <= module_weights.tokens) & (module_weights.tokens < tokens.stop)
        kept |= {"tokens": module_weights.tokens[own] - tokens.start, "rows": kept["rows"][own]}
    return ModuleWeights(scale=module_weights.scale, **kept)


def shard_of(weights: LoraWeights, layout: Layout) -> LoraWeights:
    """Returns the weights that act on the layers of one rank."""
    held = ((layout.target(module), module_weights) for module, module_weights in weights.updates.items())
    modules = {target.module: _shard_module(module_weights, target) for target, module_weights in held if target}
    parameters = {name: tensor for name, tensor in weights.parameters.items() if name in layout.parameters}
    vocabulary = weights.vocabulary
    tokens = next((table.tokens for table in layout.tables.values()), None)
    if vocabulary and tokens:
        vocabulary = min(max(0, vocabulary - tokens.start), len(tokens))
    return LoraWeights(modules, parameters, weights.trigger, vocabulary)


@lru_cache(maxsize=1024)
def _most_values(outline: str, shards: tuple[Layout, ...]) -> int:
    modules, parameters = read_outline(outline)
    return max(shard.most_values(modules, parameters) for shard in shards)


class ShardedLayout(Layout):
    """The layout of a whole model that is sharded over several ranks.

    The ranks' pools are alike, so one scheduler does the accounting for all: an adapter takes the same pages on every
    rank, as many as its largest shard needs.
    """

    def __init__(self, whole: Layout, shards: Sequence[Layout]) -> None:
        super().__init__(whole.targets, whole.dtype, whole.rename, whole.parameters, whole.added_tokens)
        sizes = self.overhang, self.page_size
        self.shards = tuple(
            Layout(shard.targets, shard.dtype, shard.rename, shard.parameters, shard.added_tokens, *sizes)
            for shard in shards
        )
        self.ranks = len(shards)

    def measure(self, weights: LoraWeights) -> Manifest:
        return super().measure(weights).model_copy(update={"outline": weights.outline()})

    def adapter(self, manifest: Manifest, owner: str = "") -> Adapter:
        """Sizes an adapter by its largest shard, or as if unsharded if it was stored with no outline."""
        if not manifest.outline:
            return super().adapter(manifest, owner)
        return Adapter(manifest, ceil_div(_most_values(manifest.outline, self.shards), self.page_size), owner)

    def pack(self, weights: LoraWeights) -> Packed:
        own, *others = (shard.pack(shard_of(weights, shard)) for shard in self.shards)
        return dataclasses.replace(own, others=tuple(others))
