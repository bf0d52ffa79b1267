"""A model together with the device memory that every step reuses."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from polyrank.core.kv_cache.groups import CacheGroup, place_layers
from polyrank.core.worker.batch_descriptor import BatchDescriptor
from polyrank.core.worker.input_batch import InputBatch
from polyrank.kernels.interface import LoraRows, LoraTable
from polyrank.layers.batch import Batch, LayerCache
from polyrank.layers.workspace import Workspace
from polyrank.models.model import Model


def pool_depth(model: Model, groups: Sequence[CacheGroup]) -> int:
    """How many layers' KV one page of this rank's pool holds."""
    places = place_layers(groups, [spec.window for spec in model.cache_specs])
    return 1 + max(place.depth for place in places)


class ForwardPass:
    """Owns the KV pool, the workspace, the logits and the step's table of integers. Their addresses never change.

    `block_table_pages` is the most that all the block tables of a step list together.
    """

    def __init__(
        self,
        model: Model,
        adapters: LoraTable,
        groups: Sequence[CacheGroup],
        *,
        kv_pages: int,
        max_rows: int,
        max_outputs: int,
        block_table_pages: int,
    ) -> None:
        kernels = model.kernels
        self.model = model
        self.adapters = adapters
        self.kv_columns = sum(group.columns for group in groups)

        first_spec = model.cache_specs[0]  # all have pages of one size
        self.kv = kernels.empty((pool_depth(model, groups), 1 + kv_pages, *first_spec.page_shape), first_spec.dtype)
        places = place_layers(groups, [spec.window for spec in model.cache_specs])
        self.caches = [LayerCache(self.kv[place.depth], place.column) for place in places]
        self.prefill_tile_rows = min(kernels.attention_tile_rows(spec.heads) for spec in model.cache_specs)

        self.work = Workspace.allocate(kernels, model.buffers(), max_rows)
        logit_columns = model.vocabulary.rows if model.vocabulary.head else 0
        self.logits = kernels.empty((max_outputs, logit_columns), kernels.activation_dtype)
        self._output_states = kernels.empty((max_outputs, model.hidden_states.width), model.hidden_states.dtype)
        largest = BatchDescriptor.padded(max_rows, 1, self.kv_columns, adapted=True, embedding_head_lora=True)
        self.table = kernels.empty((largest.table_size(block_table_pages),), torch.int32)

    def describe(self, rows: InputBatch) -> BatchDescriptor:
        """The descriptor that fits these rows exactly, for a step that is not captured."""
        attention_tile_rows = 1 if rows.decoding else self.prefill_tile_rows
        lora_tile_rows = self.model.kernels.lora_tile_rows(int(rows.runs.counts.max(initial=1)))
        return BatchDescriptor.fitting(rows, attention_tile_rows, lora_tile_rows, self.kv_columns)

    def set_table(self, table: Tensor) -> None:
        self.table[: len(table)].copy_(table)

    def batch(self, descriptor: BatchDescriptor, rows: InputBatch | None = None) -> Batch:
        """A view of the table. Without `rows` it stands for any step of this descriptor, and so may be captured."""
        return descriptor.view(self.table, self.adapters, rows)

    def calls(self, batch: Batch) -> Callable[[], None]:
        """The step's kernel calls, for `Kernels.run` or `Kernels.capture`. They leave the outputs' logits."""
        model = self.model
        caches = self.caches
        head = model.vocabulary.head
        work = self.work.first(len(batch.tokens))
        states = self._output_states[: len(batch.outputs)]
        logits = self.logits[: len(batch.outputs)]
        head_adapters = batch.embedding_head_lora.outputs if batch.embedding_head_lora else None

        def calls() -> None:
            model.forward(batch, work, caches)
            if head and len(states):
                model.kernels.gather(states, work[model.hidden_states], batch.outputs)
                head(logits, states, head_adapters)

        return calls

    def compute_logits(self, first_row: int, count: int, adapters: LoraRows | None) -> None:
        """Overwrites the logits with those of some consecutive rows of the last step."""
        head = self.model.vocabulary.head
        assert head
        states = self.work[self.model.hidden_states][first_row : first_row + count]
        self.model.kernels.run(lambda: head(self.logits[:count], states, adapters))
