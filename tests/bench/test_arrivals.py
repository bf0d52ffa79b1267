"""Open-loop traffic, its verdicts, and the search for the highest rate."""

import asyncio
import itertools
import json
import statistics
from collections import Counter

import pytest
from aiohttp import test_utils, web

from polyrank.bench.compare.rate_search import highest_rate
from polyrank.bench.serving import client
from polyrank.bench.serving.arrivals import backlog_growth, offer
from polyrank.bench.serving.client import BenchError
from polyrank.bench.serving.workloads import Targets, Traffic

NAMES = [f"r{number}" for number in range(64)]
SHORT = Traffic(requests=20, seconds=0, prompt_tokens=(1, 2), output_tokens=(3, 6))
NEVER = 1e6


def test_traffic_is_poisson_and_zipf_with_the_stated_lengths():
    arrivals = Traffic(seconds=1000).arrivals(2, NAMES, seed=0, prompt_seed=0)
    gaps = [later.due - earlier.due for earlier, later in itertools.pairwise(arrivals)]
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.5, 0.5), rel=0.1)
    prompts = sorted(len(arrival.prompt) for arrival in arrivals)
    answers = sorted(arrival.tokens for arrival in arrivals)
    assert (prompts[0], prompts[1000], prompts[-1], answers[0], answers[-1]) == (32, 181, 1022, 16, 256)
    assert arrivals[999].due < 500 < arrivals[1000].due
    assert sorted(arrival.tokens for arrival in arrivals[:1000]) == answers[::2]
    uses = Counter(arrival.adapter for arrival in arrivals)
    assert [uses[name] / 2000 for name in ("r0", "r1", "r3")] == pytest.approx([0.21, 0.105, 0.053], rel=0.2)


def test_a_seed_fixes_all_but_the_prompts_tokens():
    one, other = (Traffic().arrivals(1, NAMES, seed=1, prompt_seed=seed) for seed in (0, 1))
    for first, second in zip(one, other, strict=True):
        assert (first.due, first.tokens, first.adapter) == (second.due, second.tokens, second.adapter)
        assert len(first.prompt) == len(second.prompt)
        assert first.prompt != second.prompt


@pytest.mark.parametrize(("load", "growth"), [(0.5, 0), (0.95, 0), (1.25, 0.2), (2, 0.5)])
def test_the_backlog_grows_by_the_share_that_is_not_served(load, growth):
    spans = []
    free_at = 0
    for due in range(1, 1001):
        free_at = max(free_at, due) + load
        spans.append((due, free_at))
    assert backlog_growth(spans) == pytest.approx(growth, abs=0.005)


def trial(rate, targets, stalled=0, gap=0, short_by=0):
    """Offers traffic to a server that never answers its first `stalled` requests."""
    received = []

    async def complete(request):
        received.append(body := await request.json())
        if len(received) <= stalled:
            await asyncio.Event().wait()
        response = web.StreamResponse()
        await response.prepare(request)
        for count in range(1, body["max_tokens"] + 1):
            event = {"choices": [{"text": "a"}], "usage": {"completion_tokens": count - short_by}}
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
            await asyncio.sleep(gap)
        return response

    async def run():
        app = web.Application()
        app.router.add_post("/v1/completions", complete)
        async with test_utils.TestServer(app) as server, client.connected(str(server.make_url("")), None) as http:
            selectors = {name: {"model": name} for name in NAMES}
            return await offer(http, SHORT.arrivals(rate, NAMES, 0, 0), selectors, targets)

    return asyncio.run(run())


def test_idle_time_is_skipped():
    """These requests arrive over five hours."""
    report = trial(1e-3, Targets(NEVER, NEVER))
    assert (report["missed"], report["sent"]) == (None, 20)
    assert 0 < report["between_tokens_p95_ms"] < NEVER


def test_a_trial_stops_once_a_target_is_sure_to_be_missed():
    late = trial(1e-3, Targets(1e-9, NEVER))
    assert (late["missed"], late["sent"]) == ("first token", 2)  # a p95 of twenty allows one
    slow = trial(1e-3, Targets(NEVER, 1e-9), gap=0.02)
    assert (slow["missed"], slow["sent"] < 20) == ("between tokens", True)


def test_a_growing_backlog_fails_though_no_target_is_missed():
    report = trial(1000, Targets(NEVER, NEVER), stalled=20)
    assert (report["missed"], report["backlog_growth"] > 0.5) == ("backlog", True)


def test_an_answer_that_is_cut_short_is_an_error():
    with pytest.raises(BenchError, match="ignore_eos"):
        trial(1e-3, Targets(NEVER, NEVER), short_by=1)


@pytest.mark.parametrize("start", [0.001, 0.3, 0.84, 5, 1e9])
@pytest.mark.parametrize(("capacity", "found"), [(0.01, 0), (0.035, 1 / 32), (0.9, 2**-0.25), (9, 8), (1e9, 1024)])
def test_the_search_ends_beside_a_failure_from_any_start(start, capacity, found):
    tried = []
    assert highest_rate(lambda rate: tried.append(rate) or rate <= capacity, start) == found
    assert len(set(tried)) == len(tried) <= (2 if (start, capacity) == (0.84, 0.9) else 12)
