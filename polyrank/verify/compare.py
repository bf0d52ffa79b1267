"""Runs the engine, then the reference, so that the model is in memory only once."""

import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from rich.table import Table
from rich.text import Text

from polyrank.core.config import EngineConfig
from polyrank.core.engine import Engine
from polyrank.core.request import Request, SamplingParams
from polyrank.core.results import Result
from polyrank.core.worker import memory_plan
from polyrank.errors import AdapterError, ConfigError, RequestError
from polyrank.models.checkpoint import Checkpoint
from polyrank.models.families.phi4mm import NativePhi4
from polyrank.multimodal import audio_decoding, image_decoding
from polyrank.multimodal.audio import AudioModality
from polyrank.verify.phi4mm import Phi4Reference
from polyrank.verify.reference import Reference

logger = logging.getLogger(__name__)

_ALTERNATIVES = 5


@dataclass(frozen=True)
class Finding:
    media: tuple[str, ...]
    adapters: tuple[str, ...]
    answer: str
    error: float | None  # the largest, in a log-probability; None if even the prompts' tokens differ
    effect: float | None  # of the last adapter on the same values, in the reference

    def passes(self, tolerance: float) -> bool:
        return self.error is not None and self.error <= tolerance


def _media(checkpoint: Checkpoint, files: Mapping[str, Path]) -> dict[str, Any]:
    """The user's files, or else a made-up item of each kind that the model takes."""
    if unknown := sorted(files.keys() - checkpoint.modalities.keys()):
        raise ConfigError(f"--{unknown[0]} is given, but this model takes no {unknown[0]}")
    media: dict[str, Any] = {}
    try:
        if (name := "image") in checkpoint.modalities:
            fractal = Image.effect_mandelbrot((256, 256), (-2, -1.3, 0.6, 1.3), 30)
            drawn = Image.merge("RGB", [fractal, Image.linear_gradient("L"), Image.radial_gradient("L")])
            media[name] = (
                image_decoding.as_seen(files[name].read_bytes()) if name in files else drawn.resize((400, 300))
            )
        if isinstance(audio := checkpoint.modalities.get(name := "audio"), AudioModality):
            seconds = np.arange(2 * audio.rate) / audio.rate
            chirp = np.sin(2000 * seconds**2) / 2 + np.random.default_rng(0).normal(0, 0.01, len(seconds))
            samples = (
                audio_decoding.decode(files[name].read_bytes(), audio.rate)
                if name in files
                else chirp.astype(np.float32)
            )
            media[name] = samples, audio.rate
    except RequestError as error:
        raise ConfigError(f"{files[name]} cannot be used: {error}") from error
    return media


def _answers(config: EngineConfig, adapters: Mapping[str, str], requests: Sequence[Request]) -> list[Result]:
    with Engine(**config.model_dump()) as engine:
        for name, source in adapters.items():
            try:
                engine.add_adapter(name, source, replace=False)
            except AdapterError as error:
                raise ConfigError(f"Adapter {source!r}: {error}") from error
        return engine.batch(requests)


def _compare(reference: Reference, inputs: Mapping[str, torch.Tensor], kinds: Sequence[str], result: Result) -> Finding:
    choice, error, effect = result.choices[0], None, None
    if result.prompt_token_ids == inputs["input_ids"][0].tolist():
        pairs = [[(token.id, token.logprob), *token.top] for token in choice.tokens]
        ids, values = (torch.tensor([[pair[side] for pair in step] for step in pairs]) for side in (0, 1))
        expected = reference.logprobs(inputs, choice.token_ids, result.adapters).gather(1, ids)
        error = float((values - expected).abs().max())
        if result.adapters:
            without = reference.logprobs(inputs, choice.token_ids, result.adapters[:-1]).gather(1, ids)
            effect = float((without - expected).abs().max())
    return Finding(tuple(kinds), tuple(each.name for each in result.adapters), choice.text, error, effect)


def verify(
    config: EngineConfig, adapters: Sequence[str], prompt: str, files: Mapping[str, Path], max_tokens: int
) -> list[Finding]:
    """The prompt alone, with each kind of media and with all, under the base and each adapter, in one batch."""
    checkpoint = config.open_checkpoint()
    media, names = _media(checkpoint, files), {f"adapter-{index}": each for index, each in enumerate(adapters, 1)}
    if media and not checkpoint.chat_template:
        raise ConfigError("The model has no chat template, so no message can be built for its media")
    params = SamplingParams(
        max_tokens=max_tokens, temperature=0, repetition_penalty=1, ignore_eos=True, logprobs=_ALTERNATIVES
    )
    mixes = list(dict.fromkeys([(), *((name,) for name in media), tuple(media)]))
    requests = []
    for kinds in mixes:
        content = [*({"type": kind, kind: media[kind]} for kind in kinds), {"type": "text", "text": prompt}]
        given: Any = (
            {"messages": [{"role": "user", "content": content}]} if checkpoint.chat_template else {"prompt": prompt}
        )
        requests += [Request(**given, adapter=name, params=params) for name in (None, *names)]
    results = iter(_answers(config, names, requests))
    gc.collect()
    torch.cuda.empty_cache()

    logger.info("Running transformers + PEFT")
    kind = Phi4Reference if isinstance(checkpoint.family, NativePhi4) else Reference
    reference, findings = kind(checkpoint, memory_plan.choose_device(config.device)), []
    settings = checkpoint.modalities["image"].defaults if config.mm_processor_kwargs and "image" in media else {}
    for kinds in mixes:
        inputs = reference.inputs(prompt, {kind: media[kind] for kind in kinds}, settings)
        findings += [_compare(reference, inputs, kinds, next(results)) for _ in (None, *names)]
    return findings


def table(findings: Sequence[Finding], tolerance: float) -> Table:
    result = Table("Input", "Adapters", "Answer", "Error", "Adapter's effect", "")
    for each in findings:
        result.add_row(
            " + ".join(each.media) or "text",
            " + ".join(each.adapters) or "none",
            Text(repr(each.answer)),
            "the prompts differ" if each.error is None else f"{each.error:.1e}",
            "" if each.effect is None else f"{each.effect:.1e}",
            "ok" if each.passes(tolerance) else "DIFFERS",
        )
    return result
