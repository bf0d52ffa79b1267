"""Monthly token budgets. For use on one event loop."""

import math
from collections import Counter
from datetime import UTC, datetime

from cachetools import TTLCache

from polyrank.errors import LimitError
from polyrank.fairness import Share
from polyrank.store.ledger import Ledger, Tally
from polyrank.store.periods import Period, month_around
from polyrank.tenants.settings import Tenant

_MOST_TALLIES = 100_000
_TALLY_SECONDS = 3600  # well under the shortest retention, so the records that follow a tally are never pruned


class Budgets:
    """Holds each tenant to its `tokens_per_month`.

    What counts is the tokens that are billed for the month, by any process, and those that this process's running
    requests have reserved.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._reserved: Counter[str] = Counter()
        self._tallies: TTLCache[Period, Tally] = TTLCache(_MOST_TALLIES, _TALLY_SECONDS)

    async def reserve(self, tenant: Tenant, tokens: int) -> int:
        """Reserves tokens, or raises if they do not fit. Returns the number to `release` once the request is billed."""
        budget = tenant.limits.tokens_per_month
        if budget is None:
            return 0
        now = datetime.now(UTC)
        start, end = month_around(now)
        used = await self._billed(tenant, Period(tenant.id, start.timestamp(), end.timestamp(), tenant.created))
        reserved = self._reserved[tenant.id]
        if used + reserved + tokens > budget:
            message = (
                f"The budget of {budget:,} tokens a month leaves no room for {tokens:,}: {used:,} are used, and "
                f"running requests have reserved {reserved:,}. It starts again on {end.date()}"
            )
            if used + tokens <= budget:  # the running requests may use less than they have reserved
                headers = {"retry-after": "1"}
            else:
                headers = {"retry-after": str(math.ceil((end - now).total_seconds())), "x-should-retry": "false"}
            raise LimitError(message, headers, "tokens_per_month")
        self._reserved[tenant.id] += tokens
        return tokens

    def release(self, tenant: str, tokens: int) -> None:
        if tokens:
            self._reserved[tenant] -= tokens

    async def _billed(self, tenant: Tenant, month: Period) -> int:
        """Returns the tokens billed in the month, including those of records that are not yet written."""
        share = Share(tenant.id, tenant.weight)
        tally = await self._ledger.tally_threads.run(share, self._ledger.tally, month, self._tallies.get(month))
        self._tallies[month] = tally
        return tally.tokens + self._ledger.added_tokens[tenant.id] - tally.own
