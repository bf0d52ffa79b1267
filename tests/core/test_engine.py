"""Caches and the life cycle of requests and adapters, on a tiny model."""

import asyncio
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from polyrank import ContextLengthError, EngineError, NotFoundError, Request, RequestError, SamplingParams
from polyrank.lora.peft.reader import AdapterReader
from tests.support.engines import Gate, eventually, greedy, is_idle, random_prompt, together
from tests.support.failures import ENGINE_DIED, STEP_FAILED
from tests.support.internals import (
    host_tier_of,
    runner_of,
    scheduler_of,
    unread_messages,
)

PAGE_BYTES = 2 * 2 * 2 * 16 * 16 * 4


def check_together(engine, oracle, cases):
    results = together(engine, [greedy(*case) for case in cases])
    for result, case in zip(results, cases, strict=True):
        oracle.check(result, case[1])
    eventually(lambda: is_idle(engine))
    return results


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as pool:
        yield lambda engine, *request: pool.submit(lambda: engine.batch([greedy(*request)])[0])


def test_one_prompt_under_different_adapters_shares_nothing(start, lm):
    """llama.cpp#26207"""
    engine = start(lm)
    for name in "A", "B", None:
        assert check_together(engine, lm, [(random_prompt(50), name)])[0].cached_tokens == 0


@pytest.mark.parametrize("eager", [False, True])
def test_unequal_lengths_some_cached(start, lm, eager):
    """lorax#62"""
    engine = start(lm, enforce_eager=eager)
    check_together(engine, lm, [(random_prompt(37), "A")])
    cases = [(random_prompt(60), "A"), (random_prompt(5, 1), "A"), ([9], None), (random_prompt(33), "B")]
    results = check_together(engine, lm, [*cases, (random_prompt(20), "A")])
    assert [result.cached_tokens for result in results] == [37, 0, 0, 0, 19]
    assert (engine.stats().graph_replays == 0) == eager


def test_an_answer_is_cached_for_the_next_turn(start, lm):
    engine = start(lm)
    (first,) = check_together(engine, lm, [(random_prompt(10), "A", 30)])
    (second,) = check_together(engine, lm, [(first.prompt_token_ids + first.choices[0].token_ids + [1, 2], "A")])
    assert second.cached_tokens >= 39


def test_salt_and_the_off_switch_prevent_hits(start, lm):
    def hits(engine, salts):
        return [engine.generate("x" * 40, max_tokens=1, cache_salt=salt).cached_tokens for salt in salts]

    assert hits(start(lm), [None, "a", "b", "a", None]) == [0, 0, 0, 39, 39]
    assert hits(start(lm, enable_prefix_caching=False), [None, None]) == [0, 0]


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("caching", [True, False])
def test_preemption_changes_no_answer(start, lm, depth, caching):
    engine = start(lm, depth=depth, kv_cache_memory_bytes=9 * PAGE_BYTES, enable_prefix_caching=caching)
    check_together(engine, lm, [(random_prompt(14, seed), name, 60) for seed, name in enumerate([*"ABC", None])])
    assert engine.stats().preemptions > 0


@pytest.mark.parametrize("depth", [1, 2])
def test_seeded_sampling_with_penalties_survives_neighbours_and_preemption(start, lm, depth):
    options = {"max_tokens": 60, "ignore_eos": True, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "top_p": 0.9}
    requests = [Request(prompt="seed", adapter="A", params=SamplingParams(seed=seed, **options)) for seed in range(4)]
    quiet, crowded = start(lm), start(lm, depth=depth, kv_cache_memory_bytes=8 * PAGE_BYTES)
    alone = [quiet.batch([request])[0].choices[0].token_ids for request in requests]
    assert [result.choices[0].token_ids for result in together(crowded, requests)] == alone
    assert crowded.stats().preemptions > 0
    assert len(set(map(tuple, alone))) == 4


def test_two_slots_with_small_chunks_and_long_prompts(start, lm):
    """sglang#23141"""
    engine = start(lm, max_loras=2, max_num_batched_tokens=7)
    check_together(engine, lm, [(random_prompt(90, seed), name) for seed, name in enumerate([*"ABC", None, "A"])])
    assert engine.stats().adapters_on_device == 2


def test_a_base_request_beside_full_slots_gets_no_adapter(start, lm):
    engine = start(lm, max_loras=2)
    check_together(engine, lm, [(random_prompt(9), name) for name in ("A", "B", None)])
    assert engine.widest_mix == 3


def test_a_pool_too_small_for_all_adapters_evicts_and_reloads(start, lm):
    engine = start(lm, lora_memory_bytes=200_000)
    for _ in range(2):
        check_together(engine, lm, [(random_prompt(9), name) for name in "ABCD"])
    assert engine.stats().adapter_loads > 4


def test_a_folder_overwritten_and_reloaded_while_it_runs(start, lm, tmp_path, background):
    """vllm#42125"""
    engine, prompt = start(lm, []), random_prompt(100)
    engine.add_adapter("x", shutil.copytree(lm.adapters["A"], tmp_path / "x"))
    with Gate(engine) as gate:
        old = background(engine, prompt, "x")
        gate.allow(2)
        engine.add_adapter("x", shutil.copytree(lm.adapters["B"], tmp_path / "x", dirs_exist_ok=True))
        new = background(engine, prompt, "x")
    lm.check(old.result(), "A")
    lm.check(new.result(), "B")
    assert [each.result().adapters[0].version for each in (old, new)] == [1, 2]
    assert new.result().cached_tokens == 0


def test_loading_disturbs_no_stream(start, lm, background):
    """vllm#47724"""
    engine = start(lm, "AB", max_loras=2)
    with Gate(engine) as gate:
        streams = {name: background(engine, random_prompt(9), name, 40) for name in "AB"}
        eventually(lambda: gate.steps and engine.stats().running + unread_messages(engine) == 2)
        gate.allow(3)
        assert engine.widest_mix == 2
        for name in "CD":
            engine.add_adapter(name, lm.adapters[name])
            streams[name] = background(engine, random_prompt(9), name)
    for name, stream in streams.items():
        lm.check(stream.result(), name)


def test_a_slow_load_holds_up_no_request(start, lm, monkeypatch):
    """sglang#8162"""
    engine, reading, release, read = start(lm, ["A"]), threading.Event(), threading.Event(), AdapterReader.read
    monkeypatch.setattr(AdapterReader, "read", lambda *given: (reading.set(), release.wait(), read(*given))[2])
    loading = threading.Thread(target=engine.add_adapter, args=("A", lm.adapters["B"]), daemon=True)
    loading.start()
    reading.wait()
    check_together(engine, lm, [([1, 2, 3], "A")])
    release.set()
    loading.join()
    lm.check(engine.batch([greedy([1, 2, 3], "A")])[0], "B")


def test_aborts_and_an_unload_in_mid_stream(start, lm):
    """sglang#34205"""
    engine = start(lm, max_num_seqs=5)

    async def scenario():
        request = greedy(random_prompt(20), "A", 30)
        four = replace(request, params=request.params.model_copy(update={"n": 4}))
        with Gate(engine) as gate:
            kept, *dropped = [asyncio.create_task(each.complete()) for each in await engine.prepare_all([four] * 3)]
            await asyncio.sleep(0)  # they submit themselves
            await asyncio.to_thread(gate.allow, 3)
            assert (engine.stats().running, engine.stats().waiting) == (5, 7)
            for task in dropped:
                task.cancel()
            await asyncio.wait(dropped)
            engine.remove_adapter("A")
        return await kept

    result = asyncio.run(scenario())
    assert [len(choice.tokens) for choice in result.choices] == [30] * 4
    lm.check(result, "A")
    assert engine.stats().generated_tokens < 5 * 30
    with pytest.raises(NotFoundError):
        engine.generate("x", "A")
    eventually(lambda: is_idle(engine) and engine.stats().adapters_on_device == 0)


def test_memory_returns_after_200_cycles(start, lm):
    """vllm#54839"""
    engine, weights = start(lm, []), []
    for cycle in range(200):
        engine.add_adapter("x", lm.adapters["ABCD"[cycle % 4]])
        weights.append(weakref.ref(host_tier_of(engine)._weights[engine.adapter("x").digest].result().pages))
        engine.generate([cycle], "x", max_tokens=2)
        engine.remove_adapter("x")
    eventually(lambda: not any(each() is not None for each in weights))
    eventually(lambda: is_idle(engine) and engine.stats().adapter_pool_usage == 0)


@pytest.mark.expects_failure(STEP_FAILED)
@pytest.mark.parametrize("depth", [1, 2])
def test_a_request_that_breaks_a_step_fails_alone(start, lm, depth):
    engine = start(lm, depth=depth, max_num_batched_tokens=16)
    launch = runner_of(engine).launch
    raised = []

    def fragile(step):
        if any(len(chunk.tokens) > 1 and 13 in chunk.tokens for chunk in step.chunks):
            raised.append(step)
            raise MemoryError("no room")
        return launch(step)

    runner_of(engine).launch = fragile

    async def scenario():
        requests = [greedy(random_prompt(5), "A", 30), greedy([*random_prompt(30), 13, 1], "B"), greedy([4], None)]
        generations = await engine.prepare_all(requests)
        return await asyncio.gather(*(each.complete() for each in generations), return_exceptions=True)

    first, broken, last = asyncio.run(scenario())
    assert isinstance(broken, EngineError)
    assert "no room" in str(broken)
    lm.check(first, "A")
    lm.check(last, None)
    assert engine.healthy
    assert engine.stats().failed_steps == len(raised) > 0


def test_an_adapter_that_overflows_fails_alone(start, lm, tmp_path, background):
    folder = shutil.copytree(lm.adapters["A"], tmp_path / "huge")
    tensors = load_file(lm.adapters["A"] / "adapter_model.safetensors")
    save_file({name: tensor * 1e30 for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    engine = start(lm, kv_cache_memory_bytes=12 * PAGE_BYTES)
    engine.add_adapter("huge", folder)
    neighbour = background(engine, random_prompt(9), "A", 50)
    with pytest.raises(EngineError, match="not finite"):
        engine.generate(random_prompt(100), "huge", top_p=0.5, logprobs=1)
    lm.check(neighbour.result(), "A")
    check_together(engine, lm, [(random_prompt(3, seed), "B", 20) for seed in range(6)])  # on pages full of NaN


@pytest.mark.parametrize("how", ["closed", pytest.param("died", marks=pytest.mark.expects_failure(ENGINE_DIED))])
def test_a_stopped_engine_answers_what_was_waiting(start, lm, background, how):
    engine = start(lm)
    with Gate(engine) as gate:
        running = background(engine, [1], None, 400)
        gate.allow(1)
        if how == "died":
            scheduler_of(engine).commit = None
        else:
            threading.Thread(target=engine.close).start()
            eventually(lambda: not engine.healthy)
    with pytest.raises(EngineError, match=how):
        running.result()
    with pytest.raises(EngineError, match=how):
        engine.generate("x")
    assert not engine.healthy


def test_the_blocking_api_works_inside_an_event_loop(start, lm):
    async def notebook_cell(engine):
        return engine.chat([{"role": "user", "content": "Hi"}], max_tokens=2, chat_template_kwargs={"speaker": "x"})

    result = asyncio.run(notebook_cell(start(lm)))
    assert result.prompt_token_ids == [256, *b"user\nHi", 257, 256, *b"x:"]


def test_lengths(start, lm):
    engine = start(lm, max_model_len=32)
    choice = engine.generate([1] * 30, ignore_eos=True).choices[0]
    assert (len(choice.tokens), choice.finish_reason) == (2, "length")
    choice = engine.generate([1], logit_bias={257: 100}, min_tokens=3).choices[0]
    assert (choice.token_ids.index(257), choice.finish_reason) == (3, "stop")
    for prompt, options in [([1] * 32, {}), ([1] * 30, {"max_tokens": 3}), ("x" * 10**7, {})]:
        with pytest.raises(ContextLengthError, match=r"^This model's maximum context length is 32 tokens"):
            engine.generate(prompt, **options)


def test_a_batch_names_the_request_at_fault_or_returns_errors_in_place(start, lm):
    engine = start(lm, ["A"], max_model_len=32)
    stuck = Request(prompt=[1], params=SamplingParams(structured_outputs={"regex": "ab"}, allowed_token_ids=[97]))
    requests = [greedy([1, 2], "A"), greedy([1] * 40), greedy([1], "missing"), stuck, greedy([3])]
    with pytest.raises(ContextLengthError, match=r"^requests\[1\]: This model's maximum") as refusal:
        engine.batch(requests)
    assert (refusal.value.index, engine.stats().prompt_tokens) == (1, 0)
    with pytest.raises(RequestError, match=r"^requests\[1\]: .*leave no choice"):
        engine.batch([requests[0], stuck])

    first, *errors, last = engine.batch(requests, return_errors=True)
    lm.check(first, "A")
    lm.check(last, None)
    kinds = [(type(error), error.index) for error in errors]
    assert kinds == [(ContextLengthError, 1), (NotFoundError, 2), (RequestError, 3)]
