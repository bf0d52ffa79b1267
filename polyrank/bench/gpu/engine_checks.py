"""Checks a whole engine, and a whole server, on a small random vision model with adapters that PEFT has saved.

The right answers come from transformers + PEFT in float32 on the CPU. An answer passes if it is about as close to them
as transformers + PEFT is in the engine's own type.
"""

import base64
import io
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import torch
from PIL import Image

from polyrank.bench import random_checkpoints
from polyrank.bench.gpu.parts import Figures
from polyrank.bench.gpu.plan import Plan
from polyrank.errors import PolyrankError
from polyrank.models.checkpoint import Checkpoint

_ADAPTERS = {"decoder": (8, r".*text_model.*_proj"), "whole": (20, r".*(_proj|fc1|modality_projection\.proj)")}
_ERROR_OVER_TRANSFORMERS = 2  # the most allowed, in the mean
_LEAST_EFFECT_OVER_ERROR = 5  # or the check could not tell whether an adapter acts
_ALTERNATIVES = 5
_START_SECONDS = 300


@dataclass(frozen=True)
class _Question:
    text: str
    with_image: bool
    adapter: str | None


@dataclass(frozen=True)
class _Answer:
    question: _Question
    prompt: Sequence[int]
    tokens: Sequence[int]
    logprobs: Sequence[Sequence[tuple[int, float]]]  # for each token: some ids, with their log-probabilities


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise PolyrankError(problem)


class _Fixture:
    """The model, its adapters and an image, in a folder."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        import peft
        import transformers

        self.folder = folder
        self._plan = plan
        self.model = random_checkpoints.idefics3(folder / "model", plan.engine_sizes)
        for name, (rank, targets) in _ADAPTERS.items():
            model = transformers.AutoModelForImageTextToText.from_pretrained(self.model)
            adapted = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets))
            for key, parameter in adapted.named_parameters():
                if ".lora_B." in key:
                    parameter.data.normal_(std=0.3 * rank**-0.5)
            adapted.save_pretrained(folder / name)
        self.image_token: int = model.config.image_token_id
        fractal = Image.effect_mandelbrot((256, 256), (-2, -1.3, 0.6, 1.3), 30)
        self.image = Image.merge("RGB", [fractal, Image.linear_gradient("L"), Image.radial_gradient("L")])

    def messages(self, question: _Question) -> list[dict[str, Any]]:
        content: list[dict[str, Any]] = [{"type": "text", "text": question.text}]
        if question.with_image:
            file = io.BytesIO()
            self.image.save(file, "PNG")
            url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
            content.insert(0, {"type": "image_url", "image_url": {"url": url}})
        return [{"role": "user", "content": content}]

    def sampling(self) -> dict[str, Any]:
        """Returns greedy settings that ban the image token, which transformers would take for part of the image."""
        tokens = self._plan.answer_tokens
        return {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "logit_bias": {self.image_token: -100}}

    def _logprobs(self, dtype: torch.dtype, answers: Sequence[_Answer], adapted: bool = True) -> torch.Tensor:
        """Returns the log-probabilities of transformers + PEFT for every id that the answers report."""
        import peft

        from polyrank.verify.reference import Reference

        reference = Reference(Checkpoint(str(self.model)), torch.device("cpu"))
        first, *others = _ADAPTERS
        model = peft.PeftModel.from_pretrained(
            reference.load().to(dtype), self.folder / first, first, torch_device="cpu"
        )
        for name in others:
            model.load_adapter(self.folder / name, name, torch_device="cpu")
        values = []
        for answer in answers:
            question = answer.question
            inputs = reference.inputs(question.text, {"image": self.image} if question.with_image else {}, {})
            _expect(inputs["input_ids"][0].tolist() == answer.prompt, "A prompt differs from the processor's")
            inputs["input_ids"] = torch.tensor([[*answer.prompt, *answer.tokens[:-1]]])
            model.base_model.set_adapter([question.adapter] if adapted and question.adapter else [])
            with torch.no_grad():
                logits = model(**inputs, logits_to_keep=len(answer.tokens)).logits[0]
            for row, reported in zip(logits.float().log_softmax(1), answer.logprobs, strict=True):
                values += [row[token] for token, _ in reported]
        return torch.stack(values)

    def compare(self, answers: Sequence[_Answer]) -> Figures:
        ours = torch.tensor([value for answer in answers for reported in answer.logprobs for _, value in reported])
        right = self._logprobs(torch.float32, answers)
        error = float((ours - right).abs().mean())
        theirs = float((self._logprobs(self._plan.dtype, answers) - right).abs().mean())
        effect = float((self._logprobs(torch.float32, answers, adapted=False) - right).abs().mean())
        yield "logprobs", len(ours)
        yield "mean_error", error
        yield "mean_error_of_transformers", theirs
        yield "mean_effect_of_the_adapters", effect
        _expect(error <= _ERROR_OVER_TRANSFORMERS * theirs, f"The error is {error:.3g}; transformers' is {theirs:.3g}")
        _expect(effect >= _LEAST_EFFECT_OVER_ERROR * error, f"The adapters' effect, {effect:.3g}, is too small to see")


def _engine_options(plan: Plan) -> dict[str, Any]:
    dtype = str(plan.dtype).removeprefix("torch.")
    return {"device": str(plan.device), "dtype": dtype, "kernels": "triton", **plan.engine_options}


def check_engine(plan: Plan) -> Figures:
    """Runs a mixed batch, cold and then from the caches. One prompt is long enough for FlashAttention."""
    from polyrank.core.engine import Engine
    from polyrank.core.request import Request, SamplingParams

    questions = [_Question("What is this?", True, adapter) for adapter in (*_ADAPTERS, None)]
    questions.append(_Question("".join(chr(33 + number**2 % 89) for number in range(plan.context)), False, "decoder"))
    with tempfile.TemporaryDirectory() as folder:
        fixture = _Fixture(plan, Path(folder))
        params = SamplingParams(**fixture.sampling(), logprobs=_ALTERNATIVES)
        requests = [
            Request(messages=fixture.messages(question), adapter=question.adapter, params=params)
            for question in questions
        ]
        start = time.perf_counter()
        with Engine(fixture.model, **_engine_options(plan)) as engine:
            yield "start_seconds", time.perf_counter() - start
            for name in _ADAPTERS:
                engine.add_adapter(name, fixture.folder / name)
            results = engine.batch(requests) + engine.batch(requests)
            stats = engine.stats()
        _expect(not stats.failed_steps, f"{stats.failed_steps} steps failed")
        _expect(not stats.graph_fallback, "The self-check found a bad graph")
        _expect(stats.graph_replays > 2, "No step was replayed")
        _expect(all(result.cached_tokens for result in results[len(requests) :]), "The prefix cache was not used")
        answers = []
        for question, result in zip(2 * questions, results, strict=True):
            choice = result.choices[0]
            logprobs = [token.top for token in choice.tokens]
            answers.append(_Answer(question, result.prompt_token_ids, choice.token_ids, logprobs))
        yield from fixture.compare(answers)
    if plan.device.type == "cuda":
        yield "bytes_held_after_close", torch.cuda.memory_reserved(plan.device)


@contextmanager
def _server(plan: Plan, model: Path) -> Iterator[httpx.Client]:
    """Starts `polyrank serve` and yields a client of it. The server must end cleanly at SIGTERM."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in _engine_options(plan).items()]
    command = [sys.executable, "-m", "polyrank", "serve", str(model), f"--port={port}", "--served-model-name=base"]
    with (
        subprocess.Popen([*command, *flags]) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=_START_SECONDS, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while True:
                _expect(process.poll() is None and time.monotonic() < deadline, "The server did not start")
                with suppress(httpx.ConnectError):
                    client.get("/health").raise_for_status()
                    break
                time.sleep(0.2)
            yield client
        finally:
            process.terminate()
    _expect(process.returncode == 0, f"The server ended with the status {process.returncode}")


def check_server(plan: Plan) -> Figures:
    """Uploads the adapters, and sends whole, streamed and constrained requests at once."""
    questions = [_Question("Hello", adapter == "whole", adapter) for adapter in (*_ADAPTERS, None)]
    with tempfile.TemporaryDirectory() as folder:
        fixture = _Fixture(plan, Path(folder))

        def chat(question: _Question, **fields: Any) -> httpx.Response:
            body = {"model": question.adapter or "base", "messages": fixture.messages(question), **fields}
            return client.post("/v1/chat/completions", json=body).raise_for_status()

        def ask(question: _Question) -> _Answer:
            reply = chat(question, **fixture.sampling(), logprobs=True, return_token_ids=True).json()
            (choice,) = reply["choices"]
            reported = zip(choice["token_ids"], choice["logprobs"]["content"], strict=True)
            logprobs = [[(token, entry["logprob"])] for token, entry in reported]
            return _Answer(question, reply["prompt_token_ids"], choice["token_ids"], logprobs)

        with _server(plan, fixture.model) as client, ThreadPoolExecutor() as users:
            for name in _ADAPTERS:
                files = {path.name: path.read_bytes() for path in (fixture.folder / name).glob("adapter_*")}
                client.put(f"/admin/adapters/{name}", files=files).raise_for_status()
            digits = {"structured_outputs": {"regex": "[0-9]{2}"}, "top_p": 0.9, "stream": True}
            streaming = users.submit(chat, questions[0], **digits)
            answers = list(users.map(ask, questions))
            *events, last = streaming.result().text.strip().split("\n\n")
            metrics = client.get("/metrics").raise_for_status().text.splitlines()

        deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
        text = "".join(delta.get("content") or "" for delta in deltas)
        _expect(last == "data: [DONE]" and text.isdecimal(), f"The stream should hold two digits, not {text!r}")
        _expect("polyrank_failed_steps_total 0.0" in metrics, "A step failed")
        _expect("polyrank_graph_fallback 0.0" in metrics, "The self-check found a bad graph")
        yield from fixture.compare(answers)
