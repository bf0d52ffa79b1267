"""Loads one rank's embedding and LM head from a checkpoint."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.kernels.interface import ROW_ALIGN, Weight, round_up
from polyrank.layers.linear import Linear
from polyrank.layers.vocabulary import Embedding, Head, Vocabulary
from polyrank.lora.targets import DECODER, HEAD, UNSHARDED, Shard, Target
from polyrank.models.placement import WHOLE, Placement
from polyrank.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class VocabularySpec:
    """Where a model's two tables are, and what is done to their outputs."""

    embedding_path: str
    head_path: str = "lm_head"
    tokens: int
    width: int
    tied: bool  # the head may be absent from the checkpoint, and is then the embedding
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_soft_cap: float = 0.0


def load_vocabulary(spec: VocabularySpec, weights: Weights, added_tokens: int, placement: Placement) -> Vocabulary:
    return _Loader(spec, weights, added_tokens, placement).load()


def load_embedding(spec: VocabularySpec, weights: Weights, added_tokens: int) -> Vocabulary:
    """For a model on one device that has no LM head."""
    return _Loader(spec, weights, added_tokens, WHOLE).load(with_head=False)


class _Loader:
    def __init__(self, spec: VocabularySpec, weights: Weights, added_tokens: int, placement: Placement) -> None:
        self._spec = spec
        self._weights = weights
        self._placement = placement
        self._size = spec.tokens + added_tokens
        self._tokens = placement.tokens(self._size)
        self._sharded = placement.tp_size > 1
        # A shard ends with rows of zeros, the first of which stands for all the other ranks' tokens.
        self._rows = round_up(len(self._tokens) + 1, ROW_ALIGN) if self._sharded else self._size

    def load(self, with_head: bool = True) -> Vocabulary:
        table = None
        embedding = None
        head = None
        if self._placement.first:
            table = self._take_table(self._spec.embedding_path)
            embedding = self._embedding(table)
        if with_head and self._placement.last:
            head = self._head(table, embedding)
        return Vocabulary(self._size, self._tokens, self._rows, embedding, head)

    def _embedding(self, table: Tensor) -> Embedding:
        spec = self._spec
        shard = Shard(inputs=self._tokens) if self._sharded else UNSHARDED
        target = Target(spec.embedding_path, DECODER, len(table), spec.width, kind="embedding", shard=shard)
        weight = self._pack(table, w8a8=self._weights.w8a8 and spec.tied)  # the head will share it
        return Embedding(self._weights.kernels, weight, self._weights.add_target(target), spec.embedding_scale)

    def _head(self, embedding_table: Tensor | None, embedding: Embedding | None) -> Head:
        spec = self._spec
        if not spec.tied or f"{spec.head_path}.weight" in self._weights:
            table = self._take_table(spec.head_path)
        elif embedding_table is None:
            table = self._take_table(spec.embedding_path)
        else:
            table = embedding_table
        is_equal = embedding_table is not None and _are_equal(table, embedding_table)
        if embedding and is_equal and embedding.weight.w8a8 == self._weights.w8a8:
            weight = embedding.weight
        else:
            weight = self._pack(table, w8a8=self._weights.w8a8)
        shard = Shard(outputs=(self._tokens,)) if self._sharded else UNSHARDED
        target = Target(spec.head_path, HEAD, spec.width, len(table), kind="head", shard=shard)
        linear = Linear(
            kernels=self._weights.kernels,
            weight=weight,
            bias=self._head_bias(len(table)),
            first_target=self._weights.add_target(target),
            widths=(self._rows,),
        )
        return Head(linear, spec.logit_scale, spec.logit_soft_cap)

    def _head_bias(self, own_tokens: int) -> Tensor | None:
        """The checkpoint's bias or zeros, and then -inf for the rows that are no token of the base model's."""
        name = f"{self._spec.head_path}.bias"
        if name in self._weights:
            bias = self._weights.take(name, self._spec.tokens)[self._tokens.start : self._tokens.stop]
        elif self._rows > own_tokens:
            bias = torch.zeros(own_tokens)
        else:
            return None
        padded = functional.pad(bias, (0, self._rows - own_tokens), value=-torch.inf)
        return self._weights.on_device(padded, self._weights.kernels.activation_dtype)

    def _take_table(self, path: str) -> Tensor:
        table = self._weights.take(f"{path}.weight", self._spec.tokens, self._spec.width)
        return table[self._tokens.start : self._tokens.stop]

    def _pack(self, table: Tensor, w8a8: bool) -> Weight:
        kernels = self._weights.kernels
        padding = self._rows - len(table)
        matrices = [table, table.new_zeros(padding, table.shape[1])] if padding else [table]
        return kernels.pack_w8a8(torch.cat(matrices)) if w8a8 else kernels.pack_stacked(matrices)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first is second or (not first.is_meta and torch.equal(first, second))
