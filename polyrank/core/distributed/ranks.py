"""Runners for a model that is cut into pipeline stages and tensor parts. Every rank carries out every step."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from polyrank.core.distributed.process_groups import ProcessGroups
from polyrank.core.distributed.workers import Worker, Workers
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.scheduler.output import EncoderOp, RunnerOutput, Sample, SchedulerOutput
from polyrank.core.worker.encoder_runner import EncoderRunner
from polyrank.core.worker.input_batch import PlacedChunks
from polyrank.core.worker.model_runner import ModelRunner, Prepared
from polyrank.errors import UnavailableError
from polyrank.lora.adapter import Packed
from polyrank.lora.memory.pool import AdapterPool
from polyrank.lora.memory.slots import Load
from polyrank.models.checkpoint import LoadedModel
from polyrank.models.decoder import Workspace

logger = logging.getLogger(__name__)

_Wait = Callable[[], RunnerOutput]

RESET = "reset"
_SOME_DRAW = Sample(SamplingParams(), 0, 0, (), None)  # only the first rank needs to know more


class WeightTransfer(NamedTuple):
    """In place of the weights of a load in the background, which follow. Once they have landed, `answer` is due."""

    answer: int


class _RankEncoderRunner(EncoderRunner):
    """A rank that left a step would leave the others waiting. So after a tower has failed, steps go on without media,
    and their results are thrown away."""

    error: Exception | None = None

    def clear(self) -> None:
        super().clear()
        self.error = None

    def execute(self, order: EncoderOp) -> None:
        try:
            if self._model.encoders and not self.error:
                super().execute(order)
        except Exception as error:
            logger.exception("A tower or a projector failed")
            self.error = RuntimeError(repr(error))  # which pickles, and holds no tensors

    def place(self, chunks: PlacedChunks, work: Workspace) -> list[list[tuple[Tensor, Tensor]]]:
        return super().place(chunks, work) if self._model.encoders and not self.error else []


class RankRunner(ModelRunner):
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
        self._groups, self._placement, self.encoder_runner = (
            groups,
            model.decoder.placement,
            _RankEncoderRunner(model, pool),
        )
        if self._placement.tp_size > 1:
            model.decoder.all_reduce = groups.all_reduce
        self._gathered: Sequence[Tensor] = ()

    def close(self) -> None:
        super().close()
        del self._gathered

    def _take_in(self, prepared: Prepared) -> None:
        tokens, placement = self._table[: prepared.shape.rows], self._placement
        if not placement.first:
            return self._groups.receive(self._work.residual[: len(tokens)])
        if prepared.rows.fed_back:
            if placement.stages > 1:
                self._sampler.remember(prepared.step.repeats, prepared.step.known)
            self._sampler.feed(tokens)
            if placement.stages == 1:  # the host may not have them yet
                self._groups.broadcast(tokens)
        return self._decoder.localise(tokens)

    def _hand_on(self, prepared: Prepared) -> None:
        if not self._placement.last:
            self._groups.send(self._work.residual[: prepared.shape.rows])
        elif rows := int(prepared.rows.drawing.sum()):
            self._collect(rows)

    def _collect(self, rows: int) -> None:
        if self._placement.tp_size > 1:
            self._groups.gather(self._work.logits[:rows], (each[:rows] for each in self._gathered))

    def _load(self, load: Load) -> None:
        super()._load(load.of(load.packed))


class WorkerRunner(RankRunner):
    """`receive` waits for the next weights that were shipped."""

    draws = False
    receive: Callable[[], Packed]

    def _load(self, load: Load) -> None:
        if not isinstance(shipment := load.packed, WeightTransfer):
            return super()._load(load)
        landing = self._pool.load_in_background(load, self.receive)
        return landing.add_done_callback(partial(self.on_copied, shipment.answer))

    def _finish(self, prepared: Prepared) -> _Wait:
        for row, chunk in prepared.rows.chunks if self._placement.last else ():
            for _ in self._compute_logits(row, chunk):
                pass
        return dict


class DriverRunner(RankRunner):
    """The first rank's. It samples, and passes each step on to the others."""

    def lead(self, workers: Workers) -> None:
        self._workers, self._landings = workers, ThreadPoolExecutor(1, "polyrank-landings")
        self._shipped: dict[int, list[Future[Any]]] = {}  # by load
        workers.on_lost = self._lose
        if (parts := self._placement.tp_size) > 1:
            kernels, (rows, width) = self._kernels, self._work.logits.shape
            self._gathered = kernels.empty((parts, rows, width), kernels.activation_dtype).unbind()
            self._logits = kernels.empty((rows, self._decoder.vocabulary), kernels.activation_dtype)

    def launch(self, step: SchedulerOutput) -> _Wait:
        chunks = [chunk._replace(draw=_SOME_DRAW) if chunk.draw else chunk for chunk in step.chunks]
        encoded = []
        for worker in self._workers.all:
            loads = [self._load_for(worker, load) for load in step.loads]
            media = step.media if worker.placement.first else []
            order = SchedulerOutput(loads, media, step.copies, chunks, step.repeats, step.grown, known=step.known)
            if media:
                encoded.append(worker.ask(order))
            else:
                worker.tell(order)
        wait = self._in_step(partial(super().launch, step))

        def result() -> RunnerOutput:
            for answer in encoded:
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

    def close(self) -> None:
        self._workers.end("The engine was closed")
        super().close()
        self._landings.shutdown()

    def _load_for(self, worker: Worker, load: Load) -> Load:
        packed: Any = load.packed.others[worker.placement.rank - 1]
        if load.background:
            number, answer = worker.expect()
            self._shipped.setdefault(load.number, []).append(answer)
            worker.ship(packed)
            packed = WeightTransfer(number)
        return dataclasses.replace(load, packed=packed)

    def _landed(self, number: int, copy: Future[None]) -> None:
        copies = [copy, *self._shipped.pop(number)]

        def wait_for_all() -> None:
            for each in copies:
                each.result()

        self._landings.submit(wait_for_all).add_done_callback(partial(self.on_copied, number))

    def _in_step(self, work: Callable[[], _Wait]) -> _Wait:
        """A rank that fails here has left the others behind, and cannot be brought back into step with them."""
        try:
            return work()
        except Exception as error:
            self._workers.fail(error)
            raise

    def _execute(self, prepared: Prepared) -> _Wait:
        wait, error = self._in_step(partial(super()._execute, prepared)), self.encoder_runner.error

        def result() -> RunnerOutput:
            if error:
                raise error
            return wait()

        return result

    def _collect(self, rows: int) -> None:
        super()._collect(rows)
        if self._gathered:
            columns = self._logits[:rows].split(len(self._decoder.tokens), dim=1)
            for own, part in zip(columns, self._gathered, strict=False):
                own.copy_(part[:rows, : own.shape[1]])

    def _lose(self, reason: str) -> None:
        self.on_lost(reason)
        self._groups.abort()
