"""The cases of `polyrank bench host`, and the requests of each."""

import itertools
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from polyrank.core.kv_cache.manager import KVCacheManager, PrefixMatch
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.sequence import Sequence
from polyrank.lora.adapter import Packed
from polyrank.lora.plan import AdapterPlan
from polyrank.tenants.scope import Scope

VOCABULARY = 1024
LONGEST_ANSWER = 1024  # lengths are uniform up to this, so at batch 256 every other step ends a request


@dataclass(frozen=True)
class Case:
    batch: int
    adapters: int
    adapter_slots: int
    tenants: int
    queue: int  # requests that wait at all times
    steps: int  # that are timed
    prompt: int = 128
    temperature: float = 0
    run_length: int = 1  # consecutive requests with the same adapter and the same length of answer

    @property
    def scopes(self) -> list[Scope]:
        return [Scope(f"tenant-{number}") for number in range(self.tenants)]


def cases(fraction: float) -> dict[str, Case]:
    def scaled(count: int) -> int:
        return max(2, round(count * fraction))

    adapters = scaled(64)
    usual = Case(
        batch=4 * adapters,
        adapters=adapters,
        adapter_slots=adapters,
        tenants=adapters,
        queue=scaled(256),
        steps=scaled(500),
        prompt=scaled(128),
    )
    mean_answer_so_far = scaled(LONGEST_ANSWER // 3)
    short_of_slots = replace(usual, adapters=10 * adapters, queue=scaled(2048))
    return {
        "greedy": usual,
        "sampled": replace(usual, temperature=1),
        # Four requests share each slot, so the batch stays full although the whole queue waits for slots.
        "queue for adapter slots": replace(short_of_slots, tenants=1, run_length=4),
        "ten times the adapters": replace(usual, adapters=10 * adapters, adapter_slots=10 * adapters),
        "ten times the tenants": replace(usual, tenants=10 * usual.tenants, queue=10 * usual.queue),
        "ten times the prompt": replace(usual, prompt=10 * usual.prompt),
        "ten times the context": replace(usual, prompt=10 * usual.prompt + 9 * mean_answer_so_far),
    }


def requests(case: Case, plans: list[AdapterPlan], weights: Mapping[str, Packed]) -> Iterator[Sequence]:
    """Endless requests with prompts that all differ.

    Those of the first batch have what is left of an answer at a random moment, so requests end at the usual rate from
    the first step on.
    """
    generator = random.Random(0)
    params = SamplingParams(temperature=case.temperature)
    scopes = case.scopes
    text = generator.choices(range(VOCABULARY), k=case.prompt)
    for run in itertools.count():
        answer = generator.randint(1, LONGEST_ANSWER)
        if run * case.run_length < case.batch:
            answer = min(answer, generator.randint(1, LONGEST_ANSWER))
        for _ in range(case.run_length):
            tokens = generator.choices(range(VOCABULARY), k=2) + text[2:]
            plan = plans[run % len(plans)]
            yield Sequence(
                tokens, params, answer, seed=run, plan=plan, weights=weights, scope=scopes[run % len(scopes)]
            )


def fill_cache(kv: KVCacheManager, case: Case, page_tokens: int) -> None:
    """Fills the pool with the tenants' earlier prompts. So every new page evicts one, as on a server that has run."""
    scopes = itertools.cycle(case.scopes)
    pages_of_each = max(1, kv.pool.size // (4 * case.tenants))
    while kv.pool.free_count:
        length = min(pages_of_each, kv.pool.free_count) * page_tokens
        keys = [-kv.pool.free_count] * length
        table, _ = kv.admit(PrefixMatch(0, []), length, next(scopes).owner)
        kv.release(table, keys, length)
