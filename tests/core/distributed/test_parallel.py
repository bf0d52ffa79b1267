"""Pipeline stages and tensor parts, as real processes."""

import asyncio
import signal

import pytest
import torch

from polyrank import Engine, Request, SamplingParams
from polyrank.errors import ConfigError, EngineError, UnavailableError
from polyrank.lora.layout import Layout
from tests.support import tiny
from tests.support.engines import checked_engine, eventually, greedy, random_prompt, together
from tests.support.failures import ENGINE_DIED, RANK_DIED, STEP_FAILED
from tests.support.internals import (
    layout_of,
    loop_of,
    registry_of,
    runner_of,
    scheduler_of,
    steps_in_flight,
)
from tests.support.kinds import KINDS, MORE_KINDS, TRIGGER, KindsOracle
from tests.support.media import stack_for
from tests.support.oracle import TOLERANCE, Oracle
from tests.support.pictures import picture, says

SIZES = {"2 stages": (2, 1), "2 parts": (1, 2), "both": (2, 2)}


def sized(stages, parts):
    device = "cuda" if torch.cuda.device_count() >= stages * parts else "cpu"
    return {"pipeline_parallel_size": stages, "tensor_parallel_size": parts, "device": device}


def workers_of(engine):
    return [worker.process for worker in runner_of(engine)._workers.all]


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """Its layers have biases, and its vocabulary does not divide evenly."""
    folder = tmp_path_factory.mktemp("kinds")
    oracle = KindsOracle(tiny.text_model(folder / "model", "llama", attention_bias=True, mlp_bias=True), folder)
    for name, settings in (KINDS | MORE_KINDS).items():
        if "tied" not in name:
            oracle.make_adapter(name, **settings)
    return oracle


@pytest.fixture(scope="module", params=SIZES)
def engine(request, kinds):
    options = {"max_added_tokens": 257, "lora_memory_bytes": 32 << 20, "max_num_batched_tokens": 200}
    with checked_engine(kinds, async_scheduling=True, **sized(*SIZES[request.param]), **options) as engine:
        yield engine


def test_every_kind_of_adapter_in_one_batch_cold_and_cached(engine, kinds):
    names, prompt = [*kinds.adapters, None], random_prompt(30)
    lasts = [kinds.vocabulary + kinds.added.get(name, 0) - 1 for name in names]
    requests = [
        greedy([*prompt[:4], *TRIGGER, 50, last, *prompt[4:], *TRIGGER, 60], name, 12)
        for name, last in zip(names, lasts, strict=True)
    ]
    for cached in False, True:
        for result, name in zip(together(engine, requests), names, strict=True):
            kinds.check(result, name)
            assert not cached or result.cached_tokens == len(result.prompt_token_ids) - 1
    assert engine.widest_mix >= len(names) // 2
    assert engine.stats().graph_replays > 0


def test_stacks_scores_grammars_and_seeds_are_one_device_s(engine, kinds, start):
    stack = [{"name": "lora_bias", "scale": 0.5}, {"name": "dora"}]
    drawn = SamplingParams(max_tokens=20, temperature=1, seed=3, n=2, repetition_penalty=1.3, logprobs=1)
    digits = SamplingParams(max_tokens=9, temperature=0, structured_outputs={"regex": "[0-9]{5}"})
    requests = [
        Request(prompt=random_prompt(21, 1), adapters=stack, params=drawn),
        Request(prompt=random_prompt(22, 2), adapter="pissa", params=digits),
        greedy(random_prompt(90, 3), "tables", prompt_logprobs=True),
    ]
    ours, theirs = (each.batch(requests) for each in (engine, start(kinds, ["lora_bias", "dora", "pissa", "tables"])))
    for result, expected in zip(ours, theirs, strict=True):
        assert [each.token_ids for each in result.choices] == [each.token_ids for each in expected.choices]
    scores, expected = ([token.logprob for token in each[2].prompt_logprobs] for each in (ours, theirs))
    assert len(scores) == 89
    assert scores == pytest.approx(expected, abs=TOLERANCE)


def test_all_ranks_sleep_and_wake_up(engine, kinds):
    engine.batch([greedy(random_prompt(20, 4), "dora", 1)])
    engine.sleep()
    engine.wake_up()
    (result,) = engine.batch([greedy(random_prompt(20, 4), "dora", 3)])
    assert result.cached_tokens == 0
    kinds.check(result, "dora")


def test_a_rank_holds_only_its_piece(engine):
    stages, parts = engine.config.pipeline_parallel_size, engine.config.tensor_parallel_size
    runner = runner_of(engine)
    decoder = runner.model.decoder
    assert (len(decoder.layers), len(runner.forward.kv), decoder.cache_specs[0].heads.keys) == (
        2 // stages,
        2 // stages,
        2 // parts,
    )
    assert decoder.linears()[0].weight.outputs == 128 // parts
    assert (decoder.vocabulary.embedding is not None) == (stages == 1)


def test_an_adapter_takes_the_room_of_its_largest_shard(engine, kinds):
    registry, layout = registry_of(engine), layout_of(engine)
    for name in kinds.adapters:
        (level,) = registry.resolve([(name, 1.0)], "", False).named
        packed = registry.read(level.adapter)
        largest = max(len(each.pages) for each in (packed, *packed.others))
        assert largest <= level.adapter.page_count <= largest + 3 * bool(level.adapter.manifest.replaces)
        if name == "dora":
            assert level.adapter.page_count < Layout.adapter(layout, level.adapter.manifest).page_count


def test_adapters_add_no_collective(engine):
    runner, counts = runner_of(engine), []
    if not (all_reduce := runner.model.decoder.all_reduce):
        pytest.skip("Stages have no collectives")
    runner.model.decoder.all_reduce = lambda tensor: (counts.append(tensor.shape), all_reduce(tensor))
    try:
        for seed, name in enumerate([None, "dora", "tables"], 10):
            counts.clear()
            engine.batch([greedy(random_prompt(9, seed), name, 1)])
            assert counts == [(9, 64)] * (2 if engine.config.pipeline_parallel_size > 1 else 5)
    finally:
        runner.model.decoder.all_reduce = all_reduce


def test_each_stage_has_a_micro_batch_in_flight(engine):
    if engine.config.pipeline_parallel_size == 1:
        pytest.skip("There is one stage")
    loop, launch, seen = loop_of(engine), runner_of(engine).launch, []
    loop.runner.launch = lambda step: (seen.append([step, *steps_in_flight(engine)]), launch(step))[1]
    try:
        together(engine, [greedy(random_prompt(5, seed), max_tokens=12) for seed in range(20, 26)])
    finally:
        loop.runner.launch = launch
    halves = [steps for steps in seen if [len(step.sequences) for step in steps] == [3, 3]]
    assert len(halves) >= 18
    assert all(first.sequences.isdisjoint(second.sequences) for first, second in halves)


@pytest.mark.expects_failure(f"{RANK_DIED}|{STEP_FAILED}|{ENGINE_DIED}")
def test_the_death_of_a_rank_ends_every_request_with_its_cause(engine):
    """It comes last, as the engine does not outlive it."""

    async def run():
        generations = await engine.prepare_all([greedy(random_prompt(5, seed), max_tokens=400) for seed in range(4)])
        await anext(stream := generations[0].stream())
        workers_of(engine)[-1].kill()

        async def drain():
            async for _ in stream:
                pass

        ends = asyncio.gather(drain(), *(each.complete() for each in generations[1:]), return_exceptions=True)
        return await asyncio.wait_for(ends, 60)

    for error in asyncio.run(run()):
        assert isinstance(error, UnavailableError)
        assert "has died" in str(error) and "Rank" in str(error)
    assert not engine.healthy
    eventually(lambda: all(process.poll() is not None for process in workers_of(engine)))
    assert workers_of(engine)[-1].returncode == -signal.SIGKILL
    engine.close()  # so that all that it has to log comes within this test


@pytest.mark.parametrize("sizes", SIZES)
def test_pictures_under_mixed_adapters_with_prefix_hits(start, vlm, sizes):
    engine = start(vlm, max_num_batched_tokens=48, max_loras=3, **sized(*SIZES[sizes]))
    messages, names = says("Look: ", picture(0), " What is it?"), [*vlm.adapters, None]
    tokens, pixels = vlm.inputs(messages)
    for cached in False, True:
        for result, name in zip(together(engine, [greedy(messages, name) for name in names]), names, strict=True):
            vlm.check(result, name, pixels)
            assert not cached or result.cached_tokens == len(tokens) - 1
    assert engine.stats().adapter_evictions > 0


@pytest.mark.parametrize(
    ("name", "stages", "parts"),
    [("phi4mm", 2, 1), ("phi4mm", 1, 2), ("gemma3", 3, 1), ("qwen2_vl", 2, 1), ("qwen3_vl", 1, 2)],
)
def test_families(start, families, name, stages, parts):
    """Fused layers and built-in adapters; a middle stage and sandwich norms; M-RoPE; features for later layers."""
    oracle = families(name)
    engine = start(oracle, ["whole", "decoder"], **sized(stages, parts))
    messages, names = says("Look: ", picture(0), " What is it?"), ["whole", "decoder", None]
    inputs = oracle.inputs(messages)[1]
    for result, adapter in zip(together(engine, [greedy(messages, each) for each in names]), names, strict=True):
        oracle.check(result, stack_for(oracle, messages, adapter), inputs)


@pytest.mark.expects_failure(STEP_FAILED)
def test_a_tower_that_fails_on_another_rank_costs_only_its_request(start, vlm):
    engine = start(vlm, ["A"], **sized(2, 1))
    good, bad = (says(picture(seed), "?") for seed in (1, 2))

    async def run():
        generations = await engine.prepare_all([greedy(each, "A") for each in (good, bad)])
        for piece in generations[1]._unsent[0].media[0].data.pieces:
            piece.clear()
        return await asyncio.gather(*(each.complete() for each in generations), return_exceptions=True)

    result, error = asyncio.run(run())
    vlm.check(result, "A", vlm.inputs(good)[1])
    assert type(error) is EngineError and "KeyError" in str(error)
    assert engine.healthy


def test_copied_kv_heads_speculation_and_loads_in_the_background(start, tmp_path):
    oracle = Oracle(tiny.text_model(tmp_path / "model", "qwen3", num_key_value_heads=1), tmp_path)
    for name in "ABC":
        oracle.make_adapter(name, r=8)
    engine = start(oracle, speculative_config={"method": "ngram", "num_speculative_tokens": 3}, **sized(2, 2))
    scheduler = scheduler_of(engine)
    acquire, backgrounds = scheduler.adapters.acquire, []
    scheduler.adapters.acquire = lambda *given: (backgrounds.append(1), acquire(*given[:-1], True))[1]
    results = together(engine, [greedy(random_prompt(6, 1) * 4, name, 30) for name in "ABC"])
    for result, name in zip(results, "ABC", strict=True):
        oracle.check(result, name)
    assert len(backgrounds) == 3
    assert engine.stats().guessed_tokens > 0
    engine.close()
    assert all(process.poll() is not None for process in workers_of(engine))


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="It needs two GPUs, or none for Triton's interpreter")
def test_on_the_triton_kernels(start, kinds):
    names = ["dora", "added-tokens", "tables-added"]
    engine = start(
        kinds, names, kernels="triton", max_num_seqs=4, enforce_eager=not torch.cuda.is_available(), **sized(1, 2)
    )
    for result, name in zip(together(engine, [greedy([40, 300, 50], name, 2) for name in names]), names, strict=True):
        kinds.check(result, name)


def test_sizes_that_do_not_fit_are_refused_with_those_that_do(lm):
    with pytest.raises(
        ConfigError, match=r"3 does not divide .* 4 query heads and 2 KV heads. These sizes do: 1, 2, 4$"
    ):
        Engine(lm.source, tensor_parallel_size=3)
    with pytest.raises(ConfigError, match="is 3, but this model has only 2 layers"):
        Engine(lm.source, pipeline_parallel_size=3)
