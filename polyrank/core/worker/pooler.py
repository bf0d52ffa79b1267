"""Reduces prompts' hidden states to vectors, and passes those through their heads."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polyrank.core.scheduler.output import Chunk, Pool, Results, Scored
from polyrank.core.worker.input_batch import PlacedChunks
from polyrank.core.worker.staging import download, upload
from polyrank.lora.memory.pool import AdapterPool
from polyrank.lora.memory.slots import Stack
from polyrank.lora.targets import CLASSIFIER
from polyrank.models.pooling.heads import PoolingHeads


class _Pooled(NamedTuple):
    """A chunk of a prompt that is being pooled."""

    row: int
    chunk: Chunk
    pool: Pool


def _pooled_chunks(chunks: PlacedChunks) -> list[_Pooled]:
    return [_Pooled(row, chunk, chunk.output) for row, chunk in chunks if isinstance(chunk.output, Pool)]


def rows_for_label_tokens(chunks: PlacedChunks) -> list[tuple[int, Chunk]]:
    """The last row of each prompt that is scored by the LM head's logits, with its chunk."""
    return [
        (row + len(chunk.tokens) - 1, chunk)
        for row, chunk, pool in _pooled_chunks(chunks)
        if pool.head == "label_tokens" and chunk.end == pool.length
    ]


def token_types(chunks: PlacedChunks, rows: int, device: torch.device) -> Tensor | None:
    """`Batch.token_types` for a step."""
    typed = [pooled for pooled in _pooled_chunks(chunks) if pooled.pool.token_types]
    if not typed:
        return None
    types = np.zeros(rows, np.int64)
    for row, chunk, pool in typed:
        types[row : row + len(chunk.tokens)] = pool.token_types[chunk.start : chunk.end]
    return upload(types, torch.int64, device)


class Pooler:
    """Every mode is a weighted sum or a maximum over positions, so a prompt may come in any chunks.

    Until its last chunk, the result so far is kept by the prompt's batch slot.
    """

    def __init__(self, heads: PoolingHeads, adapters: AdapterPool) -> None:
        self._heads = heads
        self._adapters = adapters
        self._unfinished: dict[tuple[int, int], Tensor] = {}  # by batch slot and the mode's index

    def pool(
        self, chunks: PlacedChunks, states: Tensor, logits_of: Callable[[int, Chunk], Tensor]
    ) -> list[Callable[[], Results]]:
        """Takes a step's hidden states. If prompts end in it, returns a function that waits for their vectors."""
        sequences: list[int] = []
        outputs: list[Tensor] = []
        for row, chunk in rows_for_label_tokens(chunks):
            logits = logits_of(row, chunk)
            true, *false = (logits[token].float() for token in self._heads.label_tokens)
            sequences.append(chunk.sequence)
            outputs.append((true - sum(false)).view(1, 1))
        alike: defaultdict[tuple[str, Sequence[str]], list[_Pooled]] = defaultdict(list)
        for pooled in _pooled_chunks(chunks):
            if pooled.pool.head != "label_tokens" and pooled.chunk.end > pooled.pool.first:
                alike[pooled.pool.head, pooled.pool.modes].append(pooled)
        for (head, modes), group in alike.items():
            vectors = torch.cat([self._reduce(index, group, states) for index in range(len(modes))], dim=1)
            for places, output in self._apply_head(head, group, vectors):
                sequences += [group[place].chunk.sequence for place in places]
                outputs.append(output)
        if not outputs:
            return []
        wait = download(outputs)

        def result() -> Results:
            rows: list[Any] = [row if math.isfinite(sum(row)) else [] for output in wait() for row in output]
            return dict(zip(map(Scored, sequences), rows, strict=True))

        return [result]

    def _reduce(self, index: int, group: Sequence[_Pooled], states: Tensor) -> Tensor:
        """For one of the modes, returns each chunk's result so far."""
        mode = group[0].pool.modes[index]
        rows = []
        weights = []
        for row, chunk, pool in group:
            positions = _positions(mode, pool, chunk)
            rows.append(positions + (row - chunk.start))
            weights.append(_weights(mode, pool, positions))
        device = states.device
        terms = states.index_select(0, upload(np.concatenate(rows), torch.int64, device)).float()
        terms *= upload(np.concatenate(weights), torch.float32, device)[:, None]
        lengths = upload([len(own_rows) for own_rows in rows], torch.int64, device)
        if len(terms):
            results = torch.segment_reduce(terms, "max" if mode == "max" else "sum", lengths=lengths, unsafe=True)
        else:
            results = terms.new_zeros(len(group), terms.shape[1])
        combine = torch.maximum if mode == "max" else torch.add
        for place, (_, chunk, pool) in enumerate(group):
            if chunk.start > pool.first:
                results[place] = combine(results[place], self._unfinished.pop((chunk.batch_slot, index)))
            if chunk.end < pool.length:
                self._unfinished[chunk.batch_slot, index] = results[place].clone()
        return results

    def _apply_head(self, head: str, group: Sequence[_Pooled], vectors: Tensor) -> Iterator[tuple[list[int], Tensor]]:
        """Yields the places in `group` of prompts that have ended, with their outputs. A classifier goes by stack."""
        by_stack: defaultdict[Stack, list[int]] = defaultdict(list)
        for place, (_, chunk, pool) in enumerate(group):
            if chunk.end == pool.length:
                by_stack[chunk.stack if head == "classifier" else ()].append(place)
        for stack, places in by_stack.items():
            x = vectors.index_select(0, upload(places, torch.int64, vectors.device))
            if head == "classifier":
                own = self._adapters.parameters(stack, CLASSIFIER)
                yield places, self._heads.classifier(x, own, self._adapters.on_all_rows(stack, len(x)))
            else:
                yield places, self._heads.apply_modules(x)


def _positions(mode: str, pool: Pool, chunk: Chunk) -> NDArray[np.int64]:
    """The chunk's positions that count in this mode."""
    start = pool.length - 1 if mode == "lasttoken" else pool.first
    stop = pool.first + 1 if mode == "cls" else pool.length
    return np.arange(max(start, chunk.start), min(stop, chunk.end))


def _weights(mode: str, pool: Pool, positions: NDArray[np.int64]) -> NDArray[np.float64]:
    count = pool.length - pool.first
    if mode == "weightedmean":  # a position's weight is its number, counted from 1
        return (positions + 1) / (count * (pool.first + 1 + pool.length) / 2)
    divisor = {"mean": count, "mean_sqrt_len_tokens": math.sqrt(count)}.get(mode, 1)
    return np.full(len(positions), 1 / divisor)
