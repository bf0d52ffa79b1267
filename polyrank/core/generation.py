"""A checked request, and its answer as it arrives. This runs on the caller's event loop."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from contextlib import aclosing
from typing import TypeVar

from polyrank import tracing
from polyrank.core.frontend.detokenizer import IncrementalDetokenizer
from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.core.request import SamplingParams
from polyrank.core.results import Choice, Delta, Result
from polyrank.core.scheduler.loop import EngineLoop, OutputQueue
from polyrank.core.scheduler.output import EngineOutput
from polyrank.core.scheduler.sequence import Sequence
from polyrank.errors import EngineError, RequestError, UnavailableError
from polyrank.lora.memory.host import HostLease, HostTier
from polyrank.lora.registration import Registration
from polyrank.structure.form import AnswerFormat
from polyrank.structure.reader import AnswerParser

_Value = TypeVar("_Value")


async def _outcome(shared: Future[_Value]) -> _Value:
    return shared.result() if shared.done() else await asyncio.shield(asyncio.wrap_future(shared))


class Generation:
    """Nothing runs until `stream` or `complete` is used, once. `result` fills up as the answer arrives."""

    def __init__(
        self,
        loop: EngineLoop,
        host: HostTier,
        codec: Tokenizer,
        sequences: list[Sequence],
        adapters: tuple[Registration, ...],
        form: AnswerFormat,
        prompt_only: bool,
    ) -> None:
        prompt, params = list(sequences[0].tokens), sequences[0].params
        self.result = Result(prompt, adapters, [Choice(index) for index in range(len(sequences))])
        self.params: SamplingParams = params
        self.media = Counter(item.modality for item in sequences[0].media)
        self.codec, self._loop, self._host = codec, loop, host
        self._unsent = sequences
        self._open = {sequence.id: index for index, sequence in enumerate(sequences)}
        self._texts = [
            IncrementalDetokenizer(codec, prompt, params.stop, params.skip_special_tokens, form.markers)
            for _ in sequences
        ]
        self._readers = [AnswerParser(form) for _ in sequences if form.markers]
        self._constraints = [sequence.constraint for sequence in sequences]
        self._report, self._form, self._prompt_only = sequences[0].report, form, prompt_only

    async def stream(self) -> AsyncGenerator[Delta, None]:
        """Closing or cancelling it frees the request."""
        if not self._unsent:
            raise RuntimeError("A generation runs only once")
        output_queue = OutputQueue(asyncio.get_running_loop(), asyncio.Queue())
        lease = self._lease(self._unsent[0])
        try:
            await self._submit(lease, output_queue)
            early: list[EngineOutput] = []  # of other choices, before the first has the prompt's scores
            while self._open:
                early.append(progress := await output_queue.queue.get())
                if not progress.error and self._report.unscored(len(self.result.prompt_token_ids)) is not None:
                    continue
                while early:
                    if (progress := early.pop(0)).sequence in self._open:
                        with tracing.span("detokenise", "text"):
                            delta = self._read(progress)
                        yield delta
        finally:
            for number in self._open:
                self._loop.abort(number)
            if lease:
                self._host.release(lease)
            del lease  # a cancellation's traceback keeps this frame, which must not keep the adapters

    def _lease(self, sequence: Sequence) -> HostLease | None:
        return self._host.lease(sequence.plan.adapters, sequence.scope.share) if sequence.plan.stack else None

    async def _submit(self, lease: HostLease | None, output_queue: OutputQueue) -> None:
        sequences, self._unsent = self._unsent, []  # they hold the adapters and the media
        loading = await _outcome(lease.granted) if lease else {}
        weights = {digest: await _outcome(each) for digest, each in loading.items()}
        for sequence in sequences:
            sequence.weights = weights
        self._loop.submit(sequences, output_queue)

    async def complete(self) -> Result:
        async with aclosing(self.stream()) as deltas:
            async for _ in deltas:
                pass
        return self.result

    def _read(self, progress: EngineOutput) -> Delta:
        if progress.error is not None:
            if (
                (constraint := self._constraints[self._open[progress.sequence]])
                and progress.finish
                and constraint.error
            ):
                raise RequestError(f"The grammar could not be followed: {constraint.error[:500]}", self._form.field)
            raise (EngineError if progress.finish else UnavailableError)(progress.error)
        delta = Delta(self._open[progress.sequence])
        text, before = self._texts[delta.index], len(self.result.choices[delta.index].tokens)
        for count, token in enumerate(() if self._prompt_only else progress.tokens, 1):
            delta.tokens.append(token)
            delta.offsets.append(text.length)
            if progress.finish != "stop" or count < len(progress.tokens):
                delta.text += text.push(token.id, may_stop=before + count >= self.params.min_tokens)
            if text.stopped:
                self._loop.abort(progress.sequence)
                break
        if progress.finish or text.stopped:
            delta.text += text.flush()
            cut_off = self._prompt_only or (progress.finish == "length" and not text.stopped)
            delta.finish_reason = "length" if cut_off else "stop"
            del self._open[progress.sequence]
        if self._readers:
            self._part(delta)
        if delta.index == 0:
            self.result.cached_tokens = progress.cached_tokens
        if not self.result.started:
            self.result.started, self.result.prompt_logprobs = (
                self._report.started or time.time(),
                self._report.scores or [],
            )
        self.result.add(delta)
        return delta

    def _part(self, delta: Delta) -> None:
        reader = self._readers[delta.index]
        parts = reader.read(delta.text, last=bool(delta.finish_reason))
        delta.text, delta.reasoning, delta.tool_calls = parts.text, parts.reasoning, parts.tool_calls
        if delta.finish_reason == "stop" and reader.calls and not self._texts[delta.index].stopped:
            delta.finish_reason = "tool_calls"
