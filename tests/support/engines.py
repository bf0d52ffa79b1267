"""Engines for tests, and ways to look inside them."""

import random
import threading
import time
from dataclasses import replace

from polyrank import Engine, Request, SamplingParams
from polyrank.core.scheduler.output import LAST_SAMPLED
from tests.support.internals import (
    loop_of,
    on_the_engine_s_thread,
    runner_of,
    unread_messages,
)
from tests.support.oracle import GREEDY


def checked_engine(oracle, adapters=None, depth=None, **options):
    """It checks its books at every step, and keeps the most distinct adapters that it had in one."""
    defaults = {"dtype": "float32", "served_model_name": "base", "lora_memory_bytes": 8 << 20}
    if "kv_cache_memory_bytes" not in options:
        defaults |= {"kv_cache_memory_bytes": 2 << 20}
    if depth:
        defaults |= {"async_scheduling": depth > 1}
    engine = Engine(oracle.source, **defaults | options)
    loop, launch = loop_of(engine), runner_of(engine).launch
    loop.depth = depth or loop.depth
    engine.widest_mix, repeater = 0, Repeater()

    def checked_launch(step):
        loop.scheduler.check()
        engine.widest_mix = max(engine.widest_mix, len({chunk.stack for chunk in repeater.chunks(step)}))
        return launch(step)

    loop.runner.launch = checked_launch
    for name in oracle.adapters if adapters is None else adapters:
        engine.add_adapter(name, oracle.adapters[name])
    return engine


def random_prompt(length, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(32, 256) for _ in range(length)]


def greedy(prompt, adapter=None, max_tokens=8, **fields):
    content = {"messages": prompt} if isinstance(prompt[0], dict) else {"prompt": prompt}
    return Request(**content, adapter=adapter, params=SamplingParams(max_tokens=max_tokens, **GREEDY), **fields)


def eventually(condition, seconds=60, pause=0.002):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never held"
        time.sleep(pause)


def together(engine, requests):
    """`engine.batch`, with all the requests in the queue before the first step."""
    queued = threading.Event()

    def hold():
        queued.set()
        eventually(lambda: unread_messages(engine) >= len(requests))

    on_the_engine_s_thread(engine, hold)
    queued.wait()
    return engine.batch(requests)


def is_idle(engine):
    stats = engine.stats()
    return (stats.running, stats.waiting, stats.kv_usage) == (0, 0, 0)


class Gate:
    """Lets an engine take only the steps that a test allows, until the block ends."""

    def __init__(self, engine):
        self._runner, self._launch = runner_of(engine), runner_of(engine).launch
        self._permits, self._open = threading.Semaphore(0), False
        self.steps = []  # launched or waiting at the gate
        self.passed = 0

    def __enter__(self):
        self._runner.launch = self._gated
        return self

    def __exit__(self, *_):
        self._open, self._runner.launch = True, self._launch
        self._permits.release()

    def allow(self, steps):
        """Returns once they have been launched."""
        target = self.passed + steps
        for _ in range(steps):
            self._permits.release()
        eventually(lambda: self.passed >= target)

    def _gated(self, step):
        self.steps.append(len(step.chunks) + len(step.decode_slots))
        if not self._open:
            self._permits.acquire()
        try:
            return self._launch(step)
        finally:
            self.passed += 1


class Repeater:
    """Spells a step's repeats out as the chunks that they stand for. It must see every step."""

    def __init__(self):
        self._last = {}

    def chunks(self, step):
        chunks = list(step.chunks)
        for last in map(self._last.get, step.decode_slots):
            draw = replace(last.output, index=last.output.index + 1, history=None)
            pages = step.block_tables.get(last.batch_slot, last.pages)
            chunks.append(last._replace(start=last.end, tokens=(LAST_SAMPLED,), pages=pages, output=draw))
        self._last |= {chunk.batch_slot: chunk for chunk in chunks}
        return chunks
