"""Takes one inference request through the quotas, and records its usage in the ledger and the metrics."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

from starlette.requests import Request

from polyrank.core.generation import Generation
from polyrank.core.results import Delta, PendingDeltas, Result
from polyrank.errors import ForbiddenError, LimitError, PolyrankError
from polyrank.server.http import caller_of, count_refusal, engine_of, quotas_of, request_metrics_of
from polyrank.server.vllm_metrics import VllmMetrics
from polyrank.tenants.budgets import Budgets

logger = logging.getLogger("polyrank.requests")

ON_START = "polyrank.on_start"  # in the ASGI scope: a function to call at the first token
_CUT_SHORT = None, "abort"  # the finish reasons of an answer that has not reached its end
# A stream's generation is held back while more tokens than this, and so many more for each choice, are unsent.
MOST_UNSENT = 4096
_MOST_UNSENT_FOR_A_CHOICE = 16


class UsageRecorder:
    """Tracks one request's quota reservation and usage.

    Constructing it admits the request, or raises. The caller must confirm its `reservation`, and must close it.
    """

    def __init__(self, request: Request) -> None:
        self._caller = caller_of(request)
        self._ledger = engine_of(request).ledger
        self._budgets: Budgets = request.app.state.budgets
        self._budgeted_tokens = 0
        self.reservation = quotas_of(request).admit(self._caller.tenant)
        self.reservation.progress = self._tokens
        self.error: Exception | None = None
        self._generations: Sequence[Generation] = ()
        self._named_adapters = 0
        self._held = False
        self._recorded = False
        self._closed = False
        self._request = request
        self._metrics = request_metrics_of(request)
        self._vllm_metrics: VllmMetrics = request.app.state.vllm_metrics
        self._last_token_times: dict[tuple[int, int], float] = {}  # by prompt and choice
        self._first_token_times: dict[tuple[int, int], float] = {}

    async def reserve(self, generations: Sequence[Generation], named_adapters: int) -> None:
        """Reserves the most tokens that the request can use. From here on, the request is recorded however it ends."""
        tokens = sum(
            len(generation.result.prompt_token_ids) + generation.params.n * (generation.params.max_tokens or 0)
            for generation in generations
        )
        self.reservation.reserve(
            tokens, ((adapter.tenant, adapter.selector) for adapter in generations[0].result.adapters)
        )
        await self.reservation.confirm()
        self._budgeted_tokens = await self._budgets.reserve(self._caller.tenant, tokens)
        self._generations = generations
        self._named_adapters = named_adapters

    async def deltas(self) -> AsyncGenerator[dict[tuple[int, int], Delta], None]:
        """Runs the reserved generations, and yields the deltas that have arrived, by prompt and choice.

        Tokens are counted when they arrive, whether or not they are taken. Those that wait come in one delta. If too
        many wait, the generations are held back until the caller has dealt with half of them.
        """
        pending = PendingDeltas()
        unfinished = len(self.choices)
        most_unsent = MOST_UNSENT + _MOST_UNSENT_FOR_A_CHOICE * unfinished
        unsent = 0

        def forward(prompt: int, delta: Delta) -> None:
            nonlocal unsent
            self.note(prompt, delta)
            unsent += len(delta.tokens)
            pending.put(prompt, delta)
            if unsent > most_unsent:
                self._set_held(True)

        for generation in self._generations:
            generation.keeps_alternatives = False
        with self._running(forward, pending.fail):
            while unfinished:
                deltas = await pending.take()
                yield deltas
                for delta in deltas.values():
                    unfinished -= bool(delta.finish_reason)
                    unsent -= len(delta.tokens)
                if unsent <= most_unsent // 2:
                    self._set_held(False)

    def _set_held(self, held: bool) -> None:
        if held != self._held:
            self._held = held
            for generation in self._generations:
                generation.set_held(held)

    async def complete(self) -> None:
        """Runs the reserved generations to their end."""
        last_deltas = PendingDeltas()

        def forward(prompt: int, delta: Delta) -> None:
            self.note(prompt, delta)
            if delta.finish_reason:
                last_deltas.put(prompt, delta)

        unfinished = len(self.choices)
        with self._running(forward, last_deltas.fail):
            while unfinished:
                unfinished -= len(await last_deltas.take())

    @property
    def choices(self) -> list[tuple[int, int]]:
        """The index of each choice's prompt, and its own."""
        return [
            (prompt, choice.index)
            for prompt, generation in enumerate(self._generations)
            for choice in generation.result.choices
        ]

    @property
    def completion_tokens(self) -> int:
        return sum(generation.result.completion_tokens for generation in self._generations)

    @contextmanager
    def _running(self, on_delta: Callable[[int, Delta], None], on_error: Callable[[Exception], None]) -> Iterator[None]:
        """Runs the generations until the block ends, one of them fails, or the reservation is cancelled."""

        async def run(prompt: int) -> None:
            try:
                await self._generations[prompt].run(partial(on_delta, prompt))
            except Exception as error:
                stop(error)

        def stop(error: Exception) -> None:
            """Stops generating at once, even if the client has stopped reading."""
            self.error = error
            for task in tasks:
                task.cancel()
            on_error(error)

        tasks = [asyncio.create_task(run(prompt)) for prompt in range(len(self._generations))]
        self.reservation.on_cancel = stop
        if self.reservation.error:
            stop(self.reservation.error)
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    def note(self, prompt: int, delta: Delta) -> None:
        """Records that new tokens have arrived for one of the request's prompts."""
        if delta.finish_reason == "abort":
            return
        now = time.time()
        key = prompt, delta.index
        if not self._last_token_times:
            self._note_start(self._generations[prompt].result, now)
        last = self._last_token_times.get(key, now)
        later_tokens = len(delta.tokens) - (key not in self._last_token_times)  # an answer's first follows none
        if later_tokens > 0:
            seconds = now - last if now > last else 0.0
            self._metrics.continued(self.reservation.tenant, seconds, later_tokens)
            self._vllm_metrics.between_tokens.observe_many(seconds / later_tokens, later_tokens)
        if key not in self._last_token_times:
            self._first_token_times[key] = now
            self._vllm_metrics.first_token.observe_many(max(0.0, now - self.reservation.arrived), 1)
        self._last_token_times[key] = now
        if delta.finish_reason:
            result = self._generations[prompt].result
            self._vllm_metrics.finished(
                result, delta.index, self.reservation.arrived, self._first_token_times[key], now
            )

    def _note_start(self, result: Result, now: float) -> None:
        reservation = self.reservation
        reservation.start()
        if on_start := self._request.scope.get(ON_START):
            on_start()
        queue_seconds = max(0.0, (result.started or now) - reservation.arrived)
        first_token_seconds = max(0.0, now - reservation.arrived)
        self._metrics.started(reservation.tenant, result.adapters, queue_seconds, first_token_seconds)

    def refuse(self, error: Exception) -> None:
        """Counts an error that occurs within a stream, where no exception handler sees it."""
        count_refusal(self._request, error)

    async def settle(self) -> None:
        """Writes the usage to the shared state before the response ends, if other processes share that state.

        The client's next request may go to another process, and this one may die.
        """
        if engine_of(self._request).members.together:
            self.close()
            await asyncio.gather(asyncio.to_thread(self._ledger.flush), self.reservation.confirm())

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with closing(self.reservation):
                self.record()

    def record(self) -> None:
        """Bills the request, once nothing more will be generated. Closing does this too."""
        if self._recorded:
            return
        self._recorded = True
        self._budgets.release(self.reservation.tenant, self._budgeted_tokens)
        tokens = self._tokens()
        results = [generation.result for generation in self._generations]
        # A prompt counts against the rate even if it is dropped half computed.
        prompt_tokens = sum(len(result.prompt_token_ids) for result in results)
        self.reservation.finish(prompt_tokens + tokens["completion_tokens"])
        if results:
            adapters = results[0].adapters
            named = adapters[len(adapters) - self._named_adapters :]
            now = time.time()
            record = {
                "id": self.reservation.id,
                "time": now,
                "seconds": now - self.reservation.arrived,
                "tenant": self.reservation.tenant,
                "key": self._caller.key,
                "adapter": ",".join(adapter.name for adapter in named) or None,
                "version": ",".join(str(adapter.version) for adapter in named) or None,
                "adapters": [
                    {"name": adapter.name, "version": adapter.version, "digest": adapter.digest} for adapter in adapters
                ],
                "media": dict(sum((generation.media for generation in self._generations), Counter())),
                "outcome": self._outcome(),
            }
            record |= tokens
            self._ledger.add_request(record)
            self._metrics.ended(record, adapters)
            unfinished = sum(choice.finish_reason in _CUT_SHORT for result in results for choice in result.choices)
            self._vllm_metrics.cut_short(unfinished, failed=record["outcome"] == "failed")
            if logger.isEnabledFor(logging.DEBUG):
                shown = {"request_id": self._request.state.request_id, **record}
                line = (
                    "%(id)s of %(tenant)s on %(adapter)r %(outcome)s: %(prompt_tokens)d + %(completion_tokens)d tokens"
                )
                logger.debug(line + " in %(seconds).3f s", record, extra={"request": shown})

    def _tokens(self) -> dict[str, int]:
        """Returns the billed token counts. A prompt is billed once its first token has been generated."""
        results = [generation.result for generation in self._generations if generation.result.started]
        return {
            "prompt_tokens": sum(len(result.prompt_token_ids) for result in results),
            "cached_tokens": sum(result.cached_tokens for result in results),
            "completion_tokens": sum(result.completion_tokens for result in results),
        }

    def _outcome(self) -> str:
        choices = (choice for generation in self._generations for choice in generation.result.choices)
        if all(choice.finish_reason not in _CUT_SHORT for choice in choices):
            return "completed"
        kinds = {LimitError: "shed", ForbiddenError: "suspended", PolyrankError: "failed"}
        return next((outcome for kind, outcome in kinds.items() if isinstance(self.error, kind)), "aborted")
