"""Requests' latencies and sizes under vLLM's names, and in its buckets, for dashboards that were made for vLLM."""

import bisect
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram

from polyrank.core.results import Result

_WHOLE = 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680
_FIRST = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560,
)  # fmt: skip
_BETWEEN = 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class BulkHistogram(Histogram):
    """A histogram that takes equal observations at once, for less than the library's `observe` takes for one."""

    def observe_many(self, amount: float, count: int) -> None:
        self._sum.inc(amount * count)
        self._buckets[bisect.bisect_left(self._upper_bounds, amount)].inc(count)


class VllmMetrics:
    """As in vLLM, each of a request's answers counts as a request."""

    def __init__(self, registry: CollectorRegistry, model: str) -> None:
        def histogram(name: str, text: str, buckets: Sequence[float]) -> BulkHistogram:
            return BulkHistogram(f"vllm:{name}", text, ["model_name"], buckets=buckets, registry=registry).labels(model)

        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token", _FIRST)
        self.between_tokens = histogram("inter_token_latency_seconds", "Between the tokens of an answer", _BETWEEN)
        self._per_token = histogram("request_time_per_output_token_seconds", "An answer's mean of that", _BETWEEN)
        self._whole = histogram("e2e_request_latency_seconds", "From arrival to the last token", _WHOLE)
        self._queue = histogram("request_queue_time_seconds", "From arrival to joining the batch", _WHOLE)
        self._inference = histogram("request_inference_time_seconds", "From joining the batch to the end", _WHOLE)
        self._prefill = histogram("request_prefill_time_seconds", "From joining the batch to the first token", _WHOLE)
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last", _WHOLE)
        self._prompt = histogram("request_prompt_tokens", "The tokens of a prompt", _TOKENS)
        self._generated = histogram("request_generation_tokens", "The tokens of an answer", _TOKENS)
        labels = "model_name", "finished_reason"
        ended = Counter("vllm:request_success", "Answers that have ended", labels, registry=registry)
        self._ended = {reason: ended.labels(model, reason) for reason in ("stop", "length", "abort", "error")}

    def finished(self, result: Result, choice: int, arrived: float, first_token: float, last_token: float) -> None:
        """Counts an answer that has reached its end. The times are Unix times."""
        answer = result.choices[choice]
        started = min(max(result.started or arrived, arrived), first_token)
        self._ended["length" if answer.finish_reason == "length" and answer.tokens else "stop"].inc()
        for series, amount in (
            (self._whole, last_token - arrived),
            (self._queue, started - arrived),
            (self._inference, last_token - started),
            (self._prefill, first_token - started),
            (self._decode, last_token - first_token),
            (self._prompt, len(result.prompt_token_ids)),
            (self._generated, len(answer.tokens)),
        ):
            series.observe_many(max(0, amount), 1)
        if len(answer.tokens) > 1:
            self._per_token.observe(max(0, last_token - first_token) / (len(answer.tokens) - 1))

    def cut_short(self, answers: int, failed: bool) -> None:
        self._ended["error" if failed else "abort"].inc(answers)
