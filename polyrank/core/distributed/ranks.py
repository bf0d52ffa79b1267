"""Model runners for tensor and pipeline parallelism. Every rank executes every step, on its shard of the model."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from polyrank.core.distributed.process_groups import ProcessGroups
from polyrank.core.distributed.workers import Worker, Workers
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.scheduler.output import Chunk, EncoderOp, RunnerOutput, Sample, SchedulerOutput, Score
from polyrank.core.worker.encoder_runner import EncoderRunner
from polyrank.core.worker.input_batch import PlacedChunks
from polyrank.core.worker.model_runner import ModelRunner, PreparedStep, Wait
from polyrank.core.worker.pooler import rows_for_label_tokens
from polyrank.errors import UnavailableError
from polyrank.lora.adapter import Packed
from polyrank.lora.memory.pool import AdapterPool
from polyrank.lora.memory.slots import Load
from polyrank.models.checkpoint import LoadedModel

logger = logging.getLogger(__name__)

RESET = "reset"
RECAPTURE = "recapture"
_ANY_SAMPLE = Sample(SamplingParams(), seed=0, index=0, banned=(), history=None)


class MemoryCall(NamedTuple):
    """Has a worker call a method of its runner that involves no other rank, and answer with its error if it fails."""

    method: str
    arguments: tuple[Any, ...]


class WeightTransfer(NamedTuple):
    """Stands for the weights of a background load, which follow on another pipe."""

    answer: int  # the number with which the worker answers once they are on its device


class _RankEncoderRunner(EncoderRunner):
    """Keeps a tower's failure for later, since a rank that left a step would leave the others waiting.

    Steps then go on without media, and their results are thrown away.
    """

    error: Exception | None = None

    def clear(self) -> None:
        super().clear()
        self.error = None

    def execute(self, op: EncoderOp) -> None:
        try:
            if self._encoders and not self.error:
                super().execute(op)
        except Exception as error:
            logger.exception("A tower or a projector failed")
            self.error = RuntimeError(repr(error))  # which pickles, and holds no tensors

    def place_embeddings(self, out: Tensor, chunks: PlacedChunks) -> None:
        if not self.error:
            super().place_embeddings(out, chunks)


class RankRunner(ModelRunner):
    """What the driver and the workers have in common: the collectives before and after the forward pass."""

    encoder_runner: _RankEncoderRunner

    def __init__(
        self,
        model: LoadedModel,
        pool: AdapterPool,
        limits: SchedulerLimits,
        length: int,
        groups: ProcessGroups,
        **options: bool,
    ) -> None:
        super().__init__(model, pool, limits, length, **options)
        self._groups = groups
        self._placement = model.decoder.placement
        self.encoder_runner = _RankEncoderRunner(model.encoders, pool, self.device)
        if self._placement.tp_size > 1:
            model.decoder.all_reduce = groups.all_reduce
        self._logit_shards: Sequence[Tensor] = ()  # only the driver has them

    def close(self) -> None:
        super().close()
        del self._logit_shards

    def _residual(self, prepared: PreparedStep) -> Tensor:
        return self.forward.work[self.model.decoder.residual][: prepared.descriptor.rows]

    def _receive_inputs(self, prepared: PreparedStep) -> None:
        if not self._placement.first:
            self._groups.receive(self._residual(prepared))
        elif len(prepared.rows.pending) and self._placement.stages > 1:
            self.sampler.remember(prepared.step.decode_slots.tolist(), prepared.step.decode_tokens)
            super()._receive_inputs(prepared)
        elif len(prepared.rows.pending):  # only the driver's device has them yet
            super()._receive_inputs(prepared)
            self._groups.broadcast(self.forward.table[: prepared.descriptor.rows])

    def _send_outputs(self, prepared: PreparedStep) -> None:
        if not self._placement.last:
            self._groups.send(self._residual(prepared))
        elif rows := int(prepared.rows.sampling.sum()):
            self._gather_logits(rows)

    def _gather_logits(self, rows: int) -> None:
        if self._placement.tp_size > 1:
            self._groups.gather(self.forward.logits[:rows], (shard[:rows] for shard in self._logit_shards))

    def _load(self, load: Load) -> None:
        super()._load(load.of(load.packed))


class WorkerRunner(RankRunner):
    """The runner of a rank in another process than the engine's."""

    samples = False
    receive_weights: Callable[[], Packed]  # waits for the next weight transfer

    def _load(self, load: Load) -> None:
        transfer = load.packed
        if isinstance(transfer, WeightTransfer):
            copy = self._pool.load_in_background(load, self.receive_weights)
            copy.add_done_callback(partial(self.on_copied, transfer.answer))
        else:
            super()._load(load)

    def _sample_and_score(self, prepared: PreparedStep) -> Wait:
        """A worker of the last stage only adds its shard of the logits to the driver's scores."""
        for row, chunk in prepared.rows.chunks:
            if self._placement.last and isinstance(chunk.output, Score):
                list(self._compute_prompt_logits(row, chunk, chunk.output))
        for row, chunk in rows_for_label_tokens(prepared.rows.chunks) if self._placement.last else ():
            self._logits_of_row(row, chunk)
        return partial(RunnerOutput, (), (), {})


class DriverRunner(RankRunner):
    """The runner of rank 0, in the engine's process. It samples, and sends each step to the workers."""

    def drive(self, workers: Workers) -> None:
        self._workers = workers
        self._transfer_waiter = ThreadPoolExecutor(1, "polyrank-transfers")
        self._transfers: dict[int, list[Future[Any]]] = {}  # by load: each worker's answer
        workers.on_lost = self._lose_workers
        if self._placement.tp_size > 1:
            rows, width = self.forward.logits.shape
            dtype = self.forward.logits.dtype
            self._logit_shards = self._kernels.empty((self._placement.tp_size, rows, width), dtype).unbind()
            self._logits = self._kernels.empty((rows, self.model.decoder.vocabulary.size), dtype)

    def launch(self, step: SchedulerOutput) -> Wait:
        chunks = [_without_sampling_settings(chunk) for chunk in step.chunks]
        encoder_answers = []
        for worker in self._workers.all:
            message = SchedulerOutput(
                loads=[self._load_for(worker, load) for load in step.loads],
                encoder_ops=step.encoder_ops if worker.placement.first else [],
                saves=step.saves,
                restores=step.restores,
                copies=step.copies,
                chunks=chunks,
                decode_slots=step.decode_slots,
                block_tables=step.block_tables,
                decode_tokens=step.decode_tokens,
            )
            if message.encoder_ops:
                encoder_answers.append(worker.ask(message))
            else:
                worker.tell(message)
        wait = self._or_end_all(partial(super().launch, step))

        def result() -> RunnerOutput:
            for answer in encoder_answers:
                answer.result()
            return wait()

        return result

    def reset(self) -> None:
        if self._workers.lost:
            raise UnavailableError(self._workers.lost)
        answers = self._workers.ask(RESET)
        super().reset()
        for answer in answers:
            answer.result()

    def release_memory(self) -> None:
        self._on_all_ranks("release_memory")

    def restore_memory(self, parts: Collection[str]) -> None:
        self._on_all_ranks("restore_memory", parts)

    def recapture(self) -> None:
        answers = self._workers.ask(RECAPTURE)
        try:
            super().recapture()
        except Exception as error:  # the others would be left in a collective
            self._workers.fail(error)
            raise
        for answer in answers:
            answer.result()

    def _on_all_ranks(self, method: str, *arguments: Any) -> None:
        """Raises the first failure. A worker takes its messages in order, so none need be waited for after that."""
        answers = self._workers.ask(MemoryCall(method, arguments))
        getattr(super(), method)(*arguments)
        for answer in answers:
            answer.result()

    def close(self) -> None:
        self._workers.end("The engine was closed")
        super().close()
        self._transfer_waiter.shutdown()

    def _load_for(self, worker: Worker, load: Load) -> Load:
        """The same load with a worker's shard of the weights."""
        packed: Any = load.packed.others[worker.placement.rank - 1]
        if load.background:
            number, answer = worker.expect()
            self._transfers.setdefault(load.number, []).append(answer)
            worker.transfer(packed)
            packed = WeightTransfer(number)
        return dataclasses.replace(load, packed=packed)

    def _report_copy(self, number: int, copy: Future[None]) -> None:
        copies = [copy, *self._transfers.pop(number)]

        def wait_for_all_ranks() -> None:
            for rank_copy in copies:
                rank_copy.result()

        self._transfer_waiter.submit(wait_for_all_ranks).add_done_callback(partial(self.on_copied, number))

    def _or_end_all(self, work: Callable[[], Wait]) -> Wait:
        """Ends all ranks if `work` fails: the others would be left in a collective, and cannot be brought back."""
        try:
            return work()
        except Exception as error:
            self._workers.fail(error)
            raise

    def _execute(self, prepared: PreparedStep) -> Wait:
        wait = self._or_end_all(partial(super()._execute, prepared))
        encoder_error = self.encoder_runner.error

        def result() -> RunnerOutput:
            if encoder_error:
                raise encoder_error
            return wait()

        return result

    def _gather_logits(self, rows: int) -> None:
        super()._gather_logits(rows)
        if self._logit_shards:
            columns = self._logits[:rows].split(len(self.model.decoder.vocabulary.tokens), dim=1)
            for destination, shard in zip(columns, self._logit_shards, strict=False):
                destination.copy_(shard[:rows, : destination.shape[1]])

    def _lose_workers(self, reason: str) -> None:
        self.on_lost(reason)
        self._groups.abort()


def _without_sampling_settings(chunk: Chunk) -> Chunk:
    """A worker need only know that a chunk samples, and a grammar's state cannot be pickled."""
    if chunk.sample is None:
        return chunk
    if isinstance(chunk.output, Score):
        return chunk._replace(output=dataclasses.replace(chunk.output, then=_ANY_SAMPLE))
    return chunk._replace(output=_ANY_SAMPLE)
