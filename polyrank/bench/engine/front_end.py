"""The front end's rows of `polyrank bench host`: streamed tokens for each second of its processor time.

All of the front end is real: sockets, keys, quotas, the detokenizer, metrics and usage records. The engine core, whose
model is a stub, and the client are other processes, and their time is not counted.
"""

import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import transformers

from polyrank.bench import random_checkpoints
from polyrank.bench.engine import stream_reader
from polyrank.bench.serving.client import BenchError, Report
from polyrank.core.engine import Engine
from polyrank.core.engine_core.client import CoreClient
from polyrank.core.engine_core.process_client import ProcessClient
from polyrank.server.app import bind, http_server, port_of, tune_process
from polyrank.server.auth import Keys

STREAMS = 256
TOKENS = 256
STEP_MS = 20, 5, 1  # at the first, a front end keeps up, so that each token is an event
_KEY = "the-benchmark-s-key"
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


class _StubEngine(Engine):
    def _new_core(self) -> CoreClient:
        return ProcessClient("polyrank.bench.engine.stub_core")

    def set_pace(self, step_seconds: float) -> None:
        self._core.control("set_pace", step_seconds).result()


def _save_model(folder: Path) -> Path:
    tokenizer = random_checkpoints.tokenizer()
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)
    return random_checkpoints.save(transformers.LlamaForCausalLM(config), folder)


def _run(port: int, streams: int, tokens: int) -> dict[str, float]:
    command = [sys.executable, "-I", stream_reader.__file__, *map(str, (port, _KEY, streams, tokens))]
    started = time.process_time()
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    seconds = time.process_time() - started
    events, streamed = map(int, output.split())
    if streamed != streams * tokens:
        raise BenchError(f"{streams * tokens:,} tokens were asked for, but {streamed:,} came")
    return {"tokens_per_core_second": streamed / seconds, "tokens_per_event": streamed / events}


def measure(repeats: int, fraction: float = 1.0) -> Report:
    streams = max(2, round(STREAMS * fraction))
    tokens = max(2, round(TOKENS * fraction))
    report: Report = {}
    with (
        tempfile.TemporaryDirectory(prefix="polyrank-") as folder,
        _StubEngine(_save_model(Path(folder)), device="cpu", max_num_seqs=streams, enforce_eager=True) as engine,
        bind("127.0.0.1", 0, loopback_only=True) as listener,
    ):
        tune_process(engine)
        listener.listen(streams)
        port = port_of(listener)
        server = http_server(engine, Keys(api=_KEY))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            _run(port, 2, 2)
            for step_ms in STEP_MS:
                engine.set_pace(step_ms / 1000)
                runs = [_run(port, streams, tokens) for _ in range(repeats)]
                medians = {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
                report[f"front end, steps of {step_ms} ms"] = medians
        finally:
            server.should_exit = True
            thread.join()
    return report
