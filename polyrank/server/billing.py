"""One inference request's way through the quotas and into the ledger and the metrics."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence

from starlette.requests import Request

from polyrank.core.generation import Generation
from polyrank.core.results import Delta
from polyrank.errors import ForbiddenError, LimitError, PolyrankError
from polyrank.server.http import caller_of, count_refusal, engine_of, quotas_of, traffic_of

logger = logging.getLogger("polyrank.requests")

ON_START = "polyrank.on_start"  # in the ASGI scope: a function to call at the first token


class UsageRecorder:
    """Making one admits the request, or raises. It must be closed. Its ticket must be confirmed."""

    def __init__(self, request: Request) -> None:
        self._caller, self._ledger = caller_of(request), engine_of(request).ledger
        self.ticket = quotas_of(request).admit(self._caller.tenant)
        self.ticket.progress = self._tokens
        self.error: Exception | None = None
        self._generations: Sequence[Generation] = ()
        self._named, self._closed = 0, False
        self._request, self._traffic = request, traffic_of(request)
        self._last_tokens: dict[tuple[int, int], float] = {}  # when they came, by prompt and choice

    async def reserve(self, generations: Sequence[Generation], named_adapters: int) -> None:
        """From here on, it is recorded whatever becomes of it."""
        tokens = sum(
            len(each.result.prompt_token_ids) + each.params.n * (each.params.max_tokens or 0) for each in generations
        )
        self.ticket.reserve(tokens, ((each.tenant, each.name) for each in generations[0].result.adapters))
        await self.ticket.confirm()
        self._generations, self._named = generations, named_adapters

    def note(self, prompt: int, delta: Delta) -> None:
        now, ticket, result = time.time(), self.ticket, self._generations[prompt].result
        if not self._last_tokens:
            ticket.start()
            self._request.scope.get(ON_START, int)()
            queued, waited = (max(0.0, each - ticket.arrived) for each in (result.started or now, now))
            self._traffic.started(ticket.tenant, result.adapters, queued, waited)
        elif last := self._last_tokens.get((prompt, delta.index)):
            self._traffic.continued(ticket.tenant, max(0.0, now - last), len(delta.tokens))
        self._last_tokens[prompt, delta.index] = now

    def refuse(self, error: Exception) -> None:
        """Within a stream, where no handler sees it."""
        count_refusal(self._request, error)

    async def settle(self) -> None:
        """Before an answer ends. The client's next request may go to another process, and this one may die."""
        if engine_of(self._request).members.together:
            self.close()
            await asyncio.gather(asyncio.to_thread(self._ledger.flush), self.ticket.confirm())

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        tokens, results = self._tokens(), [each.result for each in self._generations]
        # A prompt counts against the rate even if it is dropped half computed.
        self.ticket.close(sum(len(each.prompt_token_ids) for each in results) + tokens["completion_tokens"])
        if results:
            adapters, now = results[0].adapters, time.time()
            record = {
                "id": self.ticket.id,
                "time": now,
                "seconds": now - self.ticket.arrived,
                "tenant": self.ticket.tenant,
                "key": self._caller.key,
                "adapter": ",".join(each.name for each in adapters[len(adapters) - self._named :]) or None,
                "adapters": [{"name": each.name, "version": each.version, "digest": each.digest} for each in adapters],
                "media": dict(sum((each.media for each in self._generations), Counter())),
                "outcome": self._outcome(),
            }
            self._ledger.add_request(record := record | tokens)
            self._traffic.ended(record, adapters)
            if logger.isEnabledFor(logging.DEBUG):
                shown = {"request_id": self._request.state.request_id, **record}
                line = (
                    "%(id)s of %(tenant)s on %(adapter)r %(outcome)s: %(prompt_tokens)d + %(completion_tokens)d tokens"
                )
                logger.debug(line + " in %(seconds).3f s", record, extra={"request": shown})

    def _tokens(self) -> dict[str, int]:
        """A prompt is billed once its first token has been generated."""
        results = [each.result for each in self._generations if each.result.started]
        return {
            "prompt_tokens": sum(len(each.prompt_token_ids) for each in results),
            "cached_tokens": sum(each.cached_tokens for each in results),
            "completion_tokens": sum(each.completion_tokens for each in results),
        }

    def _outcome(self) -> str:
        if all(choice.finish_reason for each in self._generations for choice in each.result.choices):
            return "completed"
        kinds = {LimitError: "shed", ForbiddenError: "suspended", PolyrankError: "failed"}
        return next((outcome for kind, outcome in kinds.items() if isinstance(self.error, kind)), "aborted")
