"""Submits a validated request and assembles its answer as it arrives. This runs on the caller's event loop."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from polyrank.core.engine_core.client import CoreClient
from polyrank.core.engine_core.outputs import OutputSink
from polyrank.core.frontend.detokenizer import IncrementalDetokenizer
from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.core.request import SamplingParams
from polyrank.core.results import Choice, Delta, PendingDeltas, Result
from polyrank.core.scheduler.output import EngineOutput
from polyrank.core.scheduler.sequence import Sequence
from polyrank.errors import EngineError, RequestError, UnavailableError
from polyrank.lora.memory.host import HostLease, HostTier
from polyrank.lora.registration import Registration
from polyrank.structure.form import AnswerFormat

_Value = TypeVar("_Value")


async def _await_shared(shared: Future[_Value]) -> _Value:
    """Awaits a future that other requests may await too, so cancelling this one must not cancel it."""
    if shared.done():
        return shared.result()
    return await asyncio.shield(asyncio.wrap_future(shared))


def _merged(outputs: list[EngineOutput]) -> list[EngineOutput]:
    """Returns one output for each sequence, with all its tokens, and then the errors."""
    by_sequence: defaultdict[int, list[EngineOutput]] = defaultdict(list)
    errors = []
    for output in outputs:
        if output.error is None:
            by_sequence[output.sequence].append(output)
        else:
            errors.append(output)
    merged = []
    for steps in by_sequence.values():
        tokens = [token for step in steps for token in step.tokens]
        merged.append(steps[-1]._replace(tokens=tokens, cached_tokens=steps[0].cached_tokens))
    return merged + errors


class Generation:
    """A validated request that is ready to run.

    Nothing runs until `stream`, `run` or `complete` is used, once. `result` fills up as the answer arrives.
    """

    def __init__(
        self,
        core: CoreClient,
        host: HostTier,
        codec: Tokenizer,
        sequences: list[Sequence],
        adapters: tuple[Registration, ...],
        form: AnswerFormat,
        prompt_only: bool,
    ) -> None:
        prompt = list(sequences[0].tokens)
        params = sequences[0].params
        self.result = Result(prompt, adapters, [Choice(index) for index in range(len(sequences))])
        self.params: SamplingParams = params
        self.media = Counter(item.modality for item in sequences[0].media)
        self.codec = codec
        self._core = core
        self._host = host
        self._unsent = sequences
        self._unfinished = {sequence.id: index for index, sequence in enumerate(sequences)}  # to the choice's index
        self._detokenizers = [
            IncrementalDetokenizer(
                codec,
                prompt,
                params.stop,
                params.skip_special_tokens,
                form.markers,
                include_stop=params.include_stop_str_in_output,
                spaces_between_special_tokens=params.spaces_between_special_tokens,
            )
            for _ in sequences
        ]
        self._parsers = [form.parser() for _ in sequences if form.markers]
        self._held_back: list[EngineOutput] = []
        self._report = sequences[0].report
        self._min_tokens = params.min_tokens
        self._form = form
        self._prompt_only = prompt_only
        self._held = False
        self.partial_on_abort = False  # as in `Request`
        self.keeps_alternatives = True  # in `result`; a caller that has them from the deltas can save their memory

    async def stream(self) -> AsyncGenerator[Delta, None]:
        """Runs the request and yields its deltas. Closing or cancelling the stream frees the request.

        The tokens of a choice that arrive while the caller is busy come in one delta.
        """
        pending = PendingDeltas()
        unfinished = len(self.result.choices)
        async with self._running(partial(pending.put, 0), pending.fail):
            while unfinished:
                for delta in (await pending.take()).values():
                    unfinished -= bool(delta.finish_reason)
                    yield delta

    async def run(self, on_delta: Callable[[Delta], None]) -> None:
        """Runs the request to its end, and calls `on_delta` as each step's tokens arrive. Cancelling frees it."""
        ended: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()

        def end(error: Exception | None) -> None:
            if not ended.done():
                ended.set_result(error)

        def forward(delta: Delta) -> None:
            on_delta(delta)
            if not self._unfinished:
                end(None)

        async with self._running(forward, end):
            if error := await ended:
                raise error

    async def complete(self) -> Result:
        await self.run(lambda delta: None)
        return self.result

    def set_held(self, held: bool) -> None:
        """Stops generating, for a caller that cannot keep up with the deltas, or goes on."""
        self._held = held
        self._core.set_held(list(self._unfinished), held)

    @asynccontextmanager
    async def _running(
        self, on_delta: Callable[[Delta], None], on_error: Callable[[Exception], None]
    ) -> AsyncIterator[None]:
        """Submits the request, and frees it when the block ends."""
        if not self._unsent:
            raise RuntimeError("A generation runs only once")
        sink = OutputSink(asyncio.get_running_loop(), partial(self._receive, on_delta, on_error))
        lease = self._lease(self._unsent[0])
        try:
            await self._submit(lease, sink)
            yield
        finally:
            self._abort()
            if lease:
                self._host.release(lease)
            del lease  # a cancellation's traceback keeps this frame, which must not keep the adapters

    def _lease(self, sequence: Sequence) -> HostLease | None:
        if not sequence.plan.stack:
            return None
        return self._host.lease(sequence.plan.adapters, sequence.scope.share, sequence.priority)

    async def _submit(self, lease: HostLease | None, sink: OutputSink) -> None:
        sequences = self._unsent
        self._unsent = []  # sequences hold the adapters and the media, which this object must not keep alive
        loading = await _await_shared(lease.granted) if lease else {}
        weights = {digest: await _await_shared(future) for digest, future in loading.items()}
        for sequence in sequences:
            sequence.weights = weights
        await self._core.submit(sequences, sink)
        if self._held:
            self.set_held(True)

    def _abort(self) -> None:
        for sequence_id in self._unfinished:
            self._core.abort(sequence_id)
        self._unfinished.clear()

    def _receive(
        self, on_delta: Callable[[Delta], None], on_error: Callable[[Exception], None], outputs: list[EngineOutput]
    ) -> None:
        """Reads outputs as they arrive, so that `result` and stop strings never wait for the caller."""
        if not self.result.started:
            # The outputs of other choices are held back until the first has the prompt's log-probabilities.
            self._held_back += outputs
            unscored = self._report.unscored(len(self.result.prompt_token_ids)) is not None
            if unscored and not any(output.error for output in outputs):
                return
            outputs = self._held_back
            self._held_back = []
        if len(outputs) > 1 and not self._parsers:  # a parser counts the tokens of reasoning step by step
            outputs = _merged(outputs)
        try:
            for output in outputs:
                if output.sequence in self._unfinished:
                    on_delta(self._read(output))
        except Exception as error:
            self._abort()
            on_error(error)

    def _read(self, output: EngineOutput) -> Delta:
        if output.finish == "abort":
            return self._read_abort(output)
        if output.error is not None:
            if output.finish == "grammar_error" and not self._form.constrains:
                raise RequestError(output.error)
            if output.finish == "grammar_error":
                raise RequestError(f"The grammar could not be followed: {output.error[:500]}", self._form.field)
            if output.finish:
                raise EngineError(output.error)
            raise UnavailableError(output.error)
        index = self._unfinished[output.sequence]
        choice = self.result.choices[index]
        detokenizer = self._detokenizers[index]
        delta = Delta(index)
        length = len(choice.tokens)
        hides_stop_token = output.finish == "stop" and not self.params.include_stop_str_in_output
        stop_token_at = length + len(output.tokens) if hides_stop_token else None
        for token in () if self._prompt_only else output.tokens:
            length += 1
            delta.tokens.append(token)
            delta.offsets.append(detokenizer.length)
            if length != stop_token_at:
                delta.text += detokenizer.push(token.id, length >= self._min_tokens)
            if detokenizer.stopped:
                self._core.abort(output.sequence)
                break
        if output.finish or detokenizer.stopped:
            delta.text += detokenizer.flush()
            cut_off = self._prompt_only or (output.finish == "length" and not detokenizer.stopped)
            delta.finish_reason = "length" if cut_off else "stop"
            delta.stop_string = detokenizer.stop_string
            del self._unfinished[output.sequence]
        if self._parsers:
            self._parse(delta)
        if index == 0 and not choice.tokens:
            self.result.cached_tokens = output.cached_tokens
            self.result.pooled += output.pooled
        if not self.result.started:
            self.result.started = self._report.started or time.time()
            self.result.prompt_logprobs = self._report.scores or []
        choice.extend(delta)
        if not self.keeps_alternatives and delta.tokens and delta.tokens[0].top:
            choice.tokens[-len(delta.tokens) :] = [token._replace(top=()) for token in delta.tokens]
        return delta

    def _read_abort(self, output: EngineOutput) -> Delta:
        """Ends a choice that a pause has aborted with what it has, unless the caller would miss something."""
        unscored = self._report.unscored(len(self.result.prompt_token_ids)) is not None
        if not self.partial_on_abort or unscored:
            raise UnavailableError(output.error or "")
        index = self._unfinished.pop(output.sequence)
        delta = Delta(index, text=self._detokenizers[index].flush(), finish_reason="abort")
        if self._parsers:
            self._parse(delta)
        self.result.prompt_logprobs = self._report.scores or []
        self.result.choices[index].extend(delta)
        return delta

    def _parse(self, delta: Delta) -> None:
        """Splits the delta's text into content, reasoning and tool calls."""
        parser = self._parsers[delta.index]
        parts = parser.read(delta.text, last=bool(delta.finish_reason))
        delta.text = parts.text
        delta.reasoning = parts.reasoning
        if parts.reasoning:
            delta.reasoning_tokens = len(self.result.choices[delta.index].tokens) + len(delta.tokens)
        delta.tool_calls = parts.tool_calls
        if delta.finish_reason == "stop" and parser.calls and not self._detokenizers[delta.index].stopped:
            delta.finish_reason = "tool_calls"
