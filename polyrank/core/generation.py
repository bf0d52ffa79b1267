"""A checked request, and its answer as it arrives. This runs on the caller's event loop."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from contextlib import aclosing
from typing import TypeVar

from polyrank import tracing
from polyrank.core.loop import EngineLoop, Mailbox
from polyrank.core.request import SamplingParams
from polyrank.core.results import Choice, Delta, Result
from polyrank.core.sequence import Progress, Sequence
from polyrank.core.text import Codec, TextStream
from polyrank.errors import EngineError, UnavailableError
from polyrank.lora.host import HostLease, HostTier
from polyrank.lora.registration import Registration

_Value = TypeVar("_Value")


async def _outcome(shared: Future[_Value]) -> _Value:
    return shared.result() if shared.done() else await asyncio.shield(asyncio.wrap_future(shared))


class Generation:
    """Nothing runs until `stream` or `complete` is used, once. `result` fills up as the answer arrives."""

    def __init__(
        self,
        loop: EngineLoop,
        host: HostTier,
        codec: Codec,
        sequences: list[Sequence],
        adapters: tuple[Registration, ...],
    ) -> None:
        prompt, params = list(sequences[0].tokens), sequences[0].params
        self.result = Result(prompt, adapters, [Choice(index) for index in range(len(sequences))])
        self.params: SamplingParams = params
        self.media = Counter(item.modality for item in sequences[0].media)
        self.codec, self._loop, self._host = codec, loop, host
        self._unsent = sequences
        self._open = {sequence.id: index for index, sequence in enumerate(sequences)}
        self._texts = [TextStream(codec, prompt, params.stop, params.skip_special_tokens) for _ in sequences]

    async def stream(self) -> AsyncGenerator[Delta, None]:
        """Closing or cancelling it frees the request."""
        if not self._unsent:
            raise RuntimeError("A generation runs only once")
        mailbox = Mailbox(asyncio.get_running_loop(), asyncio.Queue())
        lease = self._lease(self._unsent[0])
        try:
            await self._submit(lease, mailbox)
            while self._open:
                progress = await mailbox.queue.get()
                if progress.sequence in self._open:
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

    async def _submit(self, lease: HostLease | None, mailbox: Mailbox) -> None:
        sequences, self._unsent = self._unsent, []  # they hold the adapters and the media
        loading = await _outcome(lease.granted) if lease else {}
        weights = {digest: await _outcome(each) for digest, each in loading.items()}
        for sequence in sequences:
            sequence.weights = weights
        self._loop.submit(sequences, mailbox)

    async def complete(self) -> Result:
        async with aclosing(self.stream()) as deltas:
            async for _ in deltas:
                pass
        return self.result

    def _read(self, progress: Progress) -> Delta:
        if progress.error is not None:
            raise (EngineError if progress.finish else UnavailableError)(progress.error)
        delta = Delta(self._open[progress.sequence])
        text, before = self._texts[delta.index], len(self.result.choices[delta.index].tokens)
        for count, token in enumerate(progress.tokens, 1):
            delta.tokens.append(token)
            delta.offsets.append(text.length)
            if progress.finish != "stop" or count < len(progress.tokens):
                delta.text += text.push(token.id, may_stop=before + count >= self.params.min_tokens)
            if text.stopped:
                self._loop.abort(progress.sequence)
                break
        if progress.finish or text.stopped:
            delta.text += text.flush()
            delta.finish_reason = "length" if progress.finish == "length" and not text.stopped else "stop"
            del self._open[progress.sequence]
        if delta.index == 0:
            self.result.cached_tokens = progress.cached_tokens
        self.result.add(delta)
        return delta
