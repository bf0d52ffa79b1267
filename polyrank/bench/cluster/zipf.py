"""Traffic for several replicas, real or simulated, and the figures that both give for it."""

import itertools
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

_TOKENS = range(32, 256)  # in every vocabulary


@dataclass(frozen=True)
class Fleet:
    """The size of a cluster, and the Zipf-distributed traffic that it is sent."""

    replicas: int
    adapters: int
    held: int  # adapters that fit on a replica's device
    held_on_host: int
    kv_tokens: int  # in a replica's pool
    users: int  # each sends a request as soon as its last one has ended
    warm_up: int  # requests before those that count
    requests: int
    exponent: float = 1.0  # the k-th most popular adapter gets a share in proportion to k ** -exponent
    prefix_tokens: int = 64  # with which all of an adapter's prompts start, as with a system prompt
    own_tokens: int = 16
    output_tokens: int = 8
    seed: int = 0

    def traffic(self) -> Iterator[tuple[int, list[int]]]:
        """Yields each request's adapter and prompt."""
        generator = random.Random(self.seed)
        numbers = range(self.adapters)
        weights = list(itertools.accumulate((1 + number) ** -self.exponent for number in numbers))
        for adapter in generator.choices(numbers, cum_weights=weights, k=self.warm_up + self.requests):
            prefix = random.Random(adapter).choices(_TOKENS, k=self.prefix_tokens)
            yield adapter, prefix + generator.choices(_TOKENS, k=self.own_tokens)


@dataclass
class Tally:
    """One replica's counters."""

    requests: float = 0
    open_seconds: float = 0  # summed over its requests
    adapter_loads: float = 0
    prompt_tokens: float = 0
    cached_tokens: float = 0

    def __sub__(self, other: "Tally") -> "Tally":
        return Tally(**{name: value - getattr(other, name) for name, value in vars(self).items()})


def figures(fleet: Fleet, tallies: Sequence[Tally], seconds: float, first_tokens: Sequence[float]) -> dict[str, Any]:
    def total(name: str) -> float:
        return float(sum(getattr(tally, name) for tally in tallies))

    def busiest(name: str) -> float:
        return float(max(getattr(tally, name) for tally in tallies) * len(tallies) / total(name))

    return {
        "adapter_loads_per_request": total("adapter_loads") / total("requests"),
        "prefix_hit_rate": total("cached_tokens") / total("prompt_tokens"),
        "busiest_by_requests": busiest("requests"),
        "busiest_by_open_requests": busiest("open_seconds"),
        "requests_per_second": total("requests") / seconds,
        "output_tokens_per_second": total("requests") * fleet.output_tokens / seconds,
        "first_token_median_seconds": statistics.median(first_tokens),
        "first_token_p99_seconds": statistics.quantiles(first_tokens, n=100)[-1],
    }
