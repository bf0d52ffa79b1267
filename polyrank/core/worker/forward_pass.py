"""A model together with the device memory that every step reuses."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from polyrank.core.kv_cache.groups import CacheGroup
from polyrank.core.worker.batch_descriptor import BatchDescriptor
from polyrank.core.worker.block_tables import BlockTables
from polyrank.core.worker.cache_memory import CacheMemory
from polyrank.core.worker.input_batch import InputBatch
from polyrank.core.worker.staging import StagingBuffer
from polyrank.kernels.interface import LoraRows, LoraTable
from polyrank.layers.batch import Batch
from polyrank.layers.cache_spec import RecurrentSpec, attention_specs
from polyrank.layers.workspace import Workspace
from polyrank.models.model import Model

MOST_LONG_RUNS = 16  # `attention_metadata.long_runs` that a padded mixed step has room for


class ForwardPass:
    """Owns the caches, the block tables, the workspace, the logits and the step's table. Their addresses never change.

    A step has at most `max_outputs` sequences, which is also the number of batch slots. An embedding of media has up to
    `media_levels` times the hidden size.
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
        kv_dtype: torch.dtype | None = None,
        max_length: int,
        media_levels: int = 0,
    ) -> None:
        kernels = model.kernels
        self.model = model
        self.adapters = adapters
        self.max_rows = max_rows
        self.max_outputs = max_outputs
        self.kv_columns = sum(group.columns for group in groups)
        self.block_tables = BlockTables(kernels.device, max_outputs, self.kv_columns, max_length)

        self.cache = CacheMemory(model, groups, kv_pages, batch_slots=max_outputs, dtype=kv_dtype)
        self.kv = self.cache.kv
        self.caches = self.cache.layers
        self.recurrent = any(isinstance(spec, RecurrentSpec) for spec in model.cache_specs)
        heights = [kernels.attention_tile_rows(spec.heads) for spec in attention_specs(model.cache_specs)]
        self.prefill_tile_rows = min(heights, default=max(2, max_rows))

        self.work = Workspace.allocate(kernels, model.buffers(), max_rows)
        logit_columns = model.vocabulary.rows if model.vocabulary.head else 0
        self.logits = kernels.empty((max_outputs, logit_columns), kernels.activation_dtype)
        self._output_states = kernels.empty((max_outputs, model.hidden_states.width), model.hidden_states.dtype)
        self.media_embeddings = None
        if media_levels:
            shape = max_rows, media_levels * model.residual.width
            self.media_embeddings = kernels.empty(shape, kernels.activation_dtype)
        largest = self.padded(max_rows, lora_tile_rows=1, adapted=True, embedding_head_lora=True)
        largest = replace(largest, attention_tiles=2 * max_rows, media=True)
        self.table = kernels.empty((largest.table_size,), torch.int32)

    def describe(self, rows: InputBatch) -> BatchDescriptor:
        """The descriptor that fits these rows exactly, for a step that is not captured."""
        attention_tile_rows = 1 if rows.decoding else self.prefill_tile_rows
        lora_tile_rows = self.model.kernels.lora_tile_rows(int(rows.runs.counts.max(initial=1)))
        return BatchDescriptor.fitting(rows, attention_tile_rows, lora_tile_rows, self.kv_columns, self.recurrent)

    def padded(self, rows: int, lora_tile_rows: int, adapted: bool, embedding_head_lora: bool) -> BatchDescriptor:
        """A descriptor that holds any decode step of up to `rows` sequences, even if each has another adapter."""
        return BatchDescriptor(
            rows=rows,
            outputs=rows,
            attention_tiles=rows,
            attention_tile_rows=1,
            lora_tiles=rows if adapted else 0,
            lora_tile_rows=lora_tile_rows,
            head_tiles=rows if embedding_head_lora else 0,
            kv_columns=self.kv_columns,
            recurrent_spans=rows if self.recurrent else 0,
        )

    def padded_mixed(self, rows: int, adapted: bool, embedding_head_lora: bool) -> BatchDescriptor:
        """A descriptor that holds any step of up to `rows` tokens that has at most `MOST_LONG_RUNS`."""
        sequences = min(rows, self.max_outputs)
        lora_tile_rows = self.model.kernels.lora_tile_rows(1)
        tall_tiles = min(rows, rows // self.prefill_tile_rows + MOST_LONG_RUNS)
        return BatchDescriptor(
            rows=rows,
            outputs=sequences,
            attention_tiles=sequences + tall_tiles,
            attention_tile_rows=self.prefill_tile_rows,
            single_row_tiles=sequences,
            lora_tiles=min(rows, sequences + rows // lora_tile_rows) if adapted else 0,
            lora_tile_rows=lora_tile_rows,
            head_tiles=sequences if embedding_head_lora else 0,
            kv_columns=self.kv_columns,
            recurrent_spans=sequences if self.recurrent else 0,
            media=True,
        )

    def stage(self, staging: StagingBuffer, descriptor: BatchDescriptor, rows: InputBatch) -> None:
        """Does the host's part of a step. Staged steps must all be received, in order."""
        self.block_tables.stage(staging, rows.block_tables)
        staging["table"] = descriptor.fill(rows, self.block_tables)

    def receive(self, staging: StagingBuffer) -> None:
        """Uploads a staged step, and puts its table and its changes to the block tables in place."""
        staging.send(self.table.device)
        table = staging["table"]
        self.table[: len(table)].copy_(table)
        self.block_tables.update(staging)

    def upload(self, descriptor: BatchDescriptor, rows: InputBatch) -> None:
        """Stages a step and receives it."""
        staging = StagingBuffer()
        self.stage(staging, descriptor, rows)
        self.receive(staging)

    def batch(self, descriptor: BatchDescriptor, rows: InputBatch | None = None) -> Batch:
        """A view of the table. Without `rows` it stands for any step of this descriptor, and so may be captured."""
        return descriptor.view(self.table, self.block_tables, self.adapters, self.media_embeddings, rows)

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
