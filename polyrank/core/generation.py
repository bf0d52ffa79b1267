"""A checked request, and its answer as it arrives. This runs on the caller's event loop."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from polyrank.core.loop import EngineLoop, Mailbox
from polyrank.core.request import SamplingParams
from polyrank.core.results import Choice, Delta, Result
from polyrank.core.sequence import Progress, Sequence
from polyrank.core.text import Codec, TextStream
from polyrank.errors import EngineError
from polyrank.lora.registry import Registration


class Generation:
    """Nothing runs until `stream` or `complete` is used, once. `result` fills up as the answer arrives."""

    def __init__(
        self, loop: EngineLoop, codec: Codec, sequences: list[Sequence], adapters: tuple[Registration, ...]
    ) -> None:
        prompt, params = list(sequences[0].tokens), sequences[0].params
        self.result = Result(prompt, adapters, [Choice(index) for index in range(len(sequences))])
        self.params: SamplingParams = params
        self._loop = loop
        self._unsent = sequences
        self._open = {sequence.id: index for index, sequence in enumerate(sequences)}
        self._texts = [TextStream(codec, prompt, params.stop, params.skip_special_tokens) for _ in sequences]

    async def stream(self) -> AsyncGenerator[Delta, None]:
        """Closing or cancelling it frees the request."""
        if not self._unsent:
            raise RuntimeError("A generation runs only once")
        mailbox = Mailbox(asyncio.get_running_loop(), asyncio.Queue())
        self._loop.submit(self._unsent, mailbox)
        self._unsent = []  # they hold the adapters and the media
        try:
            while self._open:
                progress = await mailbox.queue.get()
                if progress.sequence in self._open:
                    yield self._read(progress)
        finally:
            for number in self._open:
                self._loop.abort(number)

    async def complete(self) -> Result:
        async with aclosing(self.stream()) as deltas:
            async for _ in deltas:
                pass
        return self.result

    def _read(self, progress: Progress) -> Delta:
        if progress.error is not None:
            raise EngineError(progress.error)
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
