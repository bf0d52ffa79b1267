"""What test_cuda_path.py does on the stand-in. Each function returns what it saw, and the tests judge that."""

import contextlib
import gc
import logging.handlers
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import torch
import triton

from polyrank import ConfigError, Engine, Request, SamplingParams
from polyrank.core.worker.model_runner import ModelRunner
from polyrank.errors import UnavailableError
from polyrank.kernels.cuda import GraphRecorder
from polyrank.kernels.triton import TritonKernels
from tests.support.cuda_stand_in import counts
from tests.support.engines import Gate, eventually, greedy, random_prompt, together
from tests.support.internals import (
    runner_of,
    unread_messages,
)
from tests.support.pictures import picture, says

DEVICE = "cuda:1"  # so that whatever assumes the first GPU shows


@contextlib.contextmanager
def _without_the_collector():
    """A server freezes its objects, so `close` cannot count on a garbage collection."""
    with mock.patch("gc.collect"):
        gc.disable()
        try:
            yield
        finally:
            gc.enable()


def _plain(prompt, adapter, max_tokens):
    return Request(prompt=prompt, adapter=adapter, params=SamplingParams(max_tokens=max_tokens, temperature=0))


def _varied_requests(seed):
    """Every kind of step: short and long prompts, images, a tower's adapter, and all the sampler's settings."""
    sampled = {"temperature": 1, "top_p": 0.9, "top_k": 9, "frequency_penalty": 1, "logit_bias": {5: 1}, "logprobs": 2}
    prompts = [random_prompt(length, seed) for length in (1, 20, 90, 700)]
    requests = [_plain(prompt, name, 3) for prompt in prompts for name in (None, "decoder")]
    requests.append(Request(prompt=prompts[1], params=SamplingParams(max_tokens=3, **sampled), prompt_logprobs=True))
    for index, size in enumerate([(56, 56), (200, 120)]):
        requests.append(greedy(says(picture(2 * seed + index, size), "What is it?"), "whole", 3))
    return requests


def _load_in_the_background(engine, adapter):
    """An adapter is copied on another thread only while some request is running."""
    with ThreadPoolExecutor() as users:
        with Gate(engine) as gate:
            running = users.submit(engine.batch, [_plain([1], None, 9)])
            eventually(lambda: gate.steps)
            loading = users.submit(engine.batch, [_plain([1], adapter, 1)])
            eventually(lambda: unread_messages(engine))
        running.result()
        loading.result()


def _serve(engine, seen):
    with counts.during() as seen["background load"]:
        _load_in_the_background(engine, "decoder")
    with counts.during() as seen["varied"]:
        for request in _varied_requests(seed=1):
            engine.batch([request])
        together(engine, _varied_requests(seed=2))
    for steps in 1, 11:
        requests = [_plain(random_prompt(9, 10 * steps + row), "decoder", steps) for row in range(5)]
        with counts.during() as seen[f"{steps} steps"]:
            together(engine, requests)
    with counts.during() as seen["eager step"]:  # it has too many tokens for a graph
        together(engine, [_plain(random_prompt(400, seed), "decoder", 1) for seed in (5, 6, 7)])
    with counts.during() as seen["growing batch"]:
        for rows in range(32, 256 + 1, 32):
            params = SamplingParams(max_tokens=1, temperature=1, top_p=0.9, logprobs=1, n=32)
            together(engine, [Request(prompt=[1], params=params)] * (rows // 32))
    widest = SamplingParams(max_tokens=3, temperature=1, top_p=0.9, frequency_penalty=1, logprobs=5, n=128)
    together(engine, [Request(prompt=random_prompt(2000, seed), params=widest) for seed in (3, 4)])


def two_engines(model, adapters):
    """Starts a bfloat16 engine at its default sizes, serves, and closes it. Then the same with int8 and no graphs."""
    seen = {}
    options = {"device": DEVICE, "dtype": "bfloat16", "self_check": False}  # nothing is computed here
    with _without_the_collector():
        with counts.during() as seen["start"]:
            engine = Engine(model, **options)
        for name, folder in adapters.items():
            engine.add_adapter(name, folder)
        _serve(engine, seen)
        seen["stats"] = engine.stats()
        seen["before close"] = counts.now()
        engine.close()
        seen["after close"] = counts.now()

    with Engine(model, quantization="int8", enforce_eager=True, **options) as second:
        with counts.during() as seen["quantised"]:
            for length in 1, 40, 300:
                second.batch([_plain(random_prompt(length, length), None, 2)])
        seen["second stats"] = second.stats()
    seen["contexts"] = counts.devices_with_a_context()
    seen["end"] = counts.now()
    return seen


def hybrid_engine(model, adapters, options):
    """Serves prompts that take short tiles and tall ones, and a second turn that restores a snapshot."""
    seen = {}
    with Engine(model, device=DEVICE, dtype="bfloat16", self_check=False, **options) as engine:
        for name, folder in adapters.items():
            engine.add_adapter(name, folder)
        with counts.during() as seen["varied"]:
            for seed, name in enumerate([None, *adapters]):
                for length in 1, 7, 200:
                    (first,) = engine.batch([_plain(random_prompt(length, seed), name, 2)])
                (seen["second turn"],) = engine.batch([_plain(first.prompt_token_ids + [1] * 9, name, 2)])
        for steps in 1, 11:
            requests = [_plain(random_prompt(9, steps), name, steps) for name in adapters]
            with counts.during() as seen[f"{steps} steps"]:
                together(engine, requests)
        seen["stats"] = engine.stats()
    return seen


def arrivals(model, adapters):
    """Short answers with top-p, from a queue for 16 batch slots. The prompts share a start that ends within a page."""
    generator = random.Random(0)
    requests = []
    for seed in range(200):
        prompt = random_prompt(21) + random_prompt(generator.randint(1, 40), seed + 1)
        params = SamplingParams(max_tokens=generator.randint(1, 20), temperature=0.7, top_p=0.9, ignore_eos=True)
        requests.append(Request(prompt=prompt, adapter=generator.choice([None, *adapters]), params=params))

    with Engine(model, device=DEVICE, dtype="bfloat16", self_check=False, max_num_seqs=16) as engine:
        for name, folder in adapters.items():
            engine.add_adapter(name, folder)
            engine.batch([_plain([1], name, 1)])
        runner = runner_of(engine)
        with mock.patch.object(runner, "launch", wraps=runner.launch) as launch, counts.during() as change:
            together(engine, requests)
    steps = [call.args[0] for call in launch.call_args_list]
    with_prompts = sum(any(len(chunk.tokens) > 1 for chunk in step.chunks) for step in steps)
    return change, len(steps), with_prompts


def attention_operations(model):
    """The names of the attention operations that a tower runs, where torch is told to prefer cuDNN's."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils._python_dispatch import TorchDispatchMode

    from polyrank import EngineConfig
    from polyrank.models.encoder import ActiveAdapters

    names = set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if "attention" in operation.name():
                names.add(operation.name())
                assert "cudnn" not in operation.name(), "The stand-in has no cuDNN"
            return operation(*args, **kwargs or {})

    checkpoint = EngineConfig(model=model).open_checkpoint()
    with torch.cuda.device(DEVICE), checkpoint.weights(TritonKernels(torch.device(DEVICE), torch.bfloat16)) as weights:
        encoder = checkpoint.load(weights, 64)[0].encoders["image"]
        pieces = checkpoint.modalities["image"].dummy(64).data.pieces
        preferred = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(preferred, set_priority=True), Noting():
            encoder.run_tower(pieces, ActiveAdapters())
    return names


def tiles_in_use(folder):
    with mock.patch.dict("os.environ", POLYRANK_TILES_DIR=str(folder)), torch.cuda.device(DEVICE):
        return TritonKernels(torch.device(DEVICE), torch.bfloat16).tiling.shrink(4000, 16)._asdict()


def collection_during_a_capture():
    """An old graph becomes garbage just before a capture, which then allocates enough to start a collection."""
    with torch.cuda.device(DEVICE), counts.during() as change:
        values = torch.zeros(4, device=DEVICE)
        cycle = [GraphRecorder(values.device).record(values.neg_)]
        cycle.append(cycle)
        kept = [cycle]
        del cycle

        def calls():
            values.neg_()
            if torch.cuda.is_current_stream_capturing():
                kept.clear()
                kept.extend([] for _ in range(300_000))

        GraphRecorder(values.device).record(calls)
    return change, gc.isenabled()


def start_where_nothing_is_computed(model, options):
    """Returns the error, and the modules of the kernels that the self-check has compiled. torch has some of its own."""
    message = None
    compiled = []
    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", lambda fn, **_: compiled.append(fn.module)):
        try:
            Engine(model, device=DEVICE, dtype="bfloat16", **options).close()
        except ConfigError as error:
            message = str(error)
    return message, compiled


# The rest need values.

_SMALL = {"device": DEVICE, "max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 32, "max_added_tokens": 2}


def _off_by_a_tenth(kernel):
    def wrong(kernels, out, *arguments):
        kernel(kernels, out, *arguments)
        out.mul_(1.1)

    return wrong


def start_with_wrong_kernels(model, names, options):
    """Returns the error, or None if the engine starts."""
    message = None
    with contextlib.ExitStack() as patches:
        for name in names:
            patches.enter_context(mock.patch.object(TritonKernels, name, _off_by_a_tenth(getattr(TritonKernels, name))))
        try:
            Engine(model, **_SMALL, **options).close()
        except ConfigError as error:
            message = str(error)
    return message


def serve_with_graphs(model, adapter, fault):
    """A `fault` is a way in which a graph goes wrong: it is empty, has frozen an input, or CUDA refuses a call.

    Only the graphs of mixed steps are "frozen if mixed". They alone have more rows than there are batch slots.
    """
    record = GraphRecorder.record

    def record_nothing(recorder, calls):
        return lambda: None

    def faulty_in_a_capture(kernels, out, x, weight, bias, rows, *rest):
        is_mixed = len(x) > _SMALL["max_num_seqs"]
        if torch.cuda.is_current_stream_capturing() and fault == ("frozen if mixed" if is_mixed else "frozen"):
            rows = replace(rows, tiles=torch.zeros_like(rows.tiles))
        if torch.cuda.is_current_stream_capturing() and fault == "refused":
            torch.cuda.current_stream().synchronize()
        adapted_linear(kernels, out, x, weight, bias, rows, *rest)

    adapted_linear = TritonKernels.adapted_linear
    warnings = logging.handlers.BufferingHandler(capacity=99)
    logging.getLogger("polyrank").addHandler(warnings)
    with (
        mock.patch.object(GraphRecorder, "record", record_nothing if fault == "empty" else record),
        mock.patch.object(TritonKernels, "adapted_linear", faulty_in_a_capture),
        Engine(model, **_SMALL) as engine,
    ):
        engine.add_adapter("A", adapter)
        before = engine.stats().graph_replays
        results = together(engine, [greedy([7, 8, 9], name, 3) for name in ("A", None)])
        stats = engine.stats()
    logging.getLogger("polyrank").removeHandler(warnings)
    return {
        "results": results,
        "stats": stats,
        "replays": stats.graph_replays - before,
        "warnings": [warning.getMessage() for warning in warnings.buffer],
        "bytes after close": counts.now()["used_bytes"],
    }


def serve_with_the_general_model(model, adapter):
    with _without_the_collector():
        with Engine(model, model_impl="transformers", **_SMALL) as engine:
            engine.add_adapter("A", adapter)
            (result,) = engine.batch([greedy([7, 8, 9], "A", 2)])
            failed_steps = engine.stats().failed_steps
        return result, failed_steps, counts.now()["used_bytes"]


def sleep_and_wake_up(model, adapter):
    """A trainer takes all the memory in between, and has not let go of it at the first call to wake up."""
    seen = {}
    pools = {"kv_cache_memory_bytes": 64 << 20, "lora_memory_bytes": 8 << 20}  # here, zeroing them takes real memory
    options = _SMALL | pools | {"max_num_seqs": 1, "self_check": False}
    with (
        _without_the_collector(),
        mock.patch.object(TritonKernels, "token_buckets", ()),  # each pass takes the interpreter long
        mock.patch.object(ModelRunner, "_compile_kernels"),
        Engine(model, **options) as engine,
    ):
        engine.add_adapter("A", adapter)
        engine.batch([greedy([7, 8, 9], "A", 1)])
        seen["awake"] = counts.now()
        engine.sleep()
        seen["asleep"] = counts.now()

        room = 32 << 20  # enough for the weights, but not for the KV pool
        trainer = torch.empty(torch.cuda.mem_get_info(DEVICE)[0] - room, dtype=torch.uint8, device=DEVICE)
        with counts.during() as seen["refused"]:
            try:
                engine.wake_up()
            except UnavailableError as error:
                seen["refusal"] = str(error), engine.is_sleeping()
        del trainer
        torch.cuda.empty_cache()

        engine.wake_up()
        replays = engine.stats().graph_replays
        seen["results"] = together(engine, [greedy([7, 8, 9], name, 2) for name in ("A", None)])
        seen["stats"] = engine.stats()
        seen["replays"] = seen["stats"].graph_replays - replays
        seen["woken"] = counts.now()
    seen["closed"] = counts.now()
    return seen
