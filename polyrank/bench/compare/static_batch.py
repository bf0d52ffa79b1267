"""A program that runs transformers + PEFT with no server, one `generate` call a batch.

It takes pickled calls on its standard input.
"""

import base64
import contextlib
import io
import os
import pickle
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from PIL import Image

from polyrank.bench.compare.servers import Job
from polyrank.bench.serving.client import BenchError, Run, Timing
from polyrank.bench.serving.workloads import QUESTION, UNTILED, ImageSpec


class _Clock(list[float]):
    """A transformers streamer that records when it is called: once for the prompt, and then once a step."""

    def put(self, _: object) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


class StaticBatches:
    def __init__(self, folder: str, dtype: str, images: bool) -> None:
        loader = transformers.AutoModelForImageTextToText if images else transformers.AutoModelForCausalLM
        self._model = loader.from_pretrained(folder, dtype=dtype, trust_remote_code=False).eval()
        self._model.generation_config.eos_token_id = None
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if images:
            self._processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)

    def load(self, adapters: Mapping[str, Path]) -> None:
        for name, folder in adapters.items():
            if isinstance(self._model, peft.PeftModel):
                self._model.load_adapter(folder, name, autocast_adapter_dtype=False)
            else:
                self._model = peft.PeftModel.from_pretrained(self._model, folder, name, autocast_adapter_dtype=False)

    def _inputs(self, jobs: Sequence[Job]) -> Mapping[str, Any]:
        """Returns the model's inputs for a batch of jobs, which must all be of one kind and length."""
        if urls := [prompt.url for prompt, _ in jobs if isinstance(prompt, ImageSpec)]:
            content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
            text = self._processor.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True
            )
            decoded = [[Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))] for url in urls]
            return dict(self._processor(text=[text] * len(urls), images=decoded, return_tensors="pt", **UNTILED))
        ids = torch.tensor(
            [self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt, _ in jobs]
        )
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def _batch(self, jobs: Sequence[Job], tokens: int) -> list[Timing]:
        sent = time.perf_counter()
        clock = _Clock()
        inputs = dict(self._inputs(jobs))
        if isinstance(self._model, peft.PeftModel) and self._can_mix():
            inputs["adapter_names"] = [name or "__base__" for _, name in jobs]
        with torch.inference_mode():
            output = self._model.generate(**inputs, max_new_tokens=tokens, do_sample=False, streamer=clock)
        length = inputs["input_ids"].shape[1]
        generated = output.shape[1] - length
        if generated != tokens:
            raise BenchError(f"A batch that asked for {tokens} tokens got {generated}")
        return [Timing(sent, clock[1:], self._tokenizer.decode(row[length:]), generated, length) for row in output]

    def _can_mix(self) -> bool:
        """PEFT refuses a batch with different adapters on the experts."""
        configs = self._model.peft_config.values() if isinstance(self._model, peft.PeftModel) else ()
        return not any(config.target_parameters for config in configs)

    @contextlib.contextmanager
    def _merged(self, name: str | None) -> Iterator[None]:
        """Unmerged, an adapter's product for every expert would be formed again in each step."""
        if name is None:
            with self._model.disable_adapter():
                yield
            return
        self._model.set_adapter(name, inference_mode=True)
        self._model.merge_adapter()
        yield
        self._model.unmerge_adapter()

    def _one_adapter_at_a_time(self, jobs: Sequence[Job], tokens: int) -> list[Timing]:
        timings: dict[int, Timing] = {}
        for name in dict.fromkeys(name for _, name in jobs):
            own = {index: job for index, job in enumerate(jobs) if job[1] == name}
            with self._merged(name):
                timings.update(zip(own, self._batch(list(own.values()), tokens), strict=True))
        return [timings[index] for index in range(len(jobs))]

    def run(self, jobs: Sequence[Job], tokens: int, size: int) -> Run:
        start = time.perf_counter()
        generate = self._batch if self._can_mix() else self._one_adapter_at_a_time
        timings = [timing for at in range(0, len(jobs), size) for timing in generate(jobs[at : at + size], tokens)]
        return Run(time.perf_counter() - start, timings)


def main(folder: str, dtype: str, kind: str) -> None:
    with os.fdopen(os.dup(1), "wb") as replies, contextlib.suppress(EOFError):
        os.dup2(2, 1)  # whatever a library prints must not reach the pipe
        batches = StaticBatches(folder, dtype, kind == "images")
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(getattr(batches, method)(*arguments), replies)
            replies.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
