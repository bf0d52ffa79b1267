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
from polyrank.lora.peft.sources import ExpertLayout
from polyrank.models.checkpoint import Checkpoint
from polyrank.models.families.gemma4_towers import Gemma4Unified
from polyrank.models.families.phi4mm import NativePhi4
from polyrank.multimodal import audio_decoding, image_decoding, video_decoding
from polyrank.multimodal.audio import AudioModality
from polyrank.verify.gemma4 import Gemma4UnifiedReference
from polyrank.verify.phi4mm import Phi4Reference
from polyrank.verify.reference import Reference

logger = logging.getLogger(__name__)

_ALTERNATIVES = 5
_REFERENCES = (NativePhi4, Phi4Reference), (Gemma4Unified, Gemma4UnifiedReference)


@dataclass(frozen=True)
class Finding:
    """The comparison of one answer with the reference."""

    media: tuple[str, ...]
    adapters: tuple[str, ...]
    answer: str
    error: float | None  # the largest error in a log-probability; None if even the prompts' tokens differ
    effect: float | None  # how far the last adapter moves the same log-probabilities, in the reference

    def passes(self, tolerance: float) -> bool:
        return self.error is not None and self.error <= tolerance


def _synthetic_image() -> Image.Image:
    fractal = Image.effect_mandelbrot((256, 256), (-2, -1.3, 0.6, 1.3), 30)
    return Image.merge("RGB", [fractal, Image.linear_gradient("L"), Image.radial_gradient("L")]).resize((400, 300))


def _media(checkpoint: Checkpoint, files: Mapping[str, Path]) -> dict[str, Any]:
    """Returns an item of each kind that the model takes: the user's file, or else a synthetic one."""
    if unknown := sorted(files.keys() - checkpoint.usable_modalities.keys()):
        raise ConfigError(f"--{unknown[0]} is given, but this model takes no {unknown[0]}")
    media: dict[str, Any] = {}
    try:
        name = "image"
        if name in checkpoint.usable_modalities:
            media[name] = image_decoding.as_seen(files[name].read_bytes()) if name in files else _synthetic_image()
        name = "audio"
        audio = checkpoint.usable_modalities.get(name)
        if isinstance(audio, AudioModality):
            if name in files:
                samples = audio_decoding.decode(files[name].read_bytes(), audio.rate)
            else:
                seconds = np.arange(2 * audio.rate) / audio.rate
                chirp = np.sin(2000 * seconds**2) / 2 + np.random.default_rng(0).normal(0, 0.01, len(seconds))
                samples = chirp.astype(np.float32)
            media[name] = samples, audio.rate
        name = "video"
        if name in files:
            media[name] = files[name].read_bytes()
            video_decoding.open_video(media[name])
        elif name in checkpoint.usable_modalities:
            turning = [_synthetic_image().rotate(30 * second).resize((160, 120)) for second in range(4)]
            media[name] = np.stack([np.asarray(frame) for frame in turning]), 1.0
    except RequestError as error:
        raise ConfigError(f"{files[name]} cannot be used: {error}") from error
    return media


def _answers(
    config: EngineConfig, adapters: Mapping[str, str], expert_layout: ExpertLayout | None, requests: Sequence[Request]
) -> list[Result]:
    with Engine(**config.model_dump()) as engine:
        for name, source in adapters.items():
            try:
                engine.add_adapter(name, source, replace=False, expert_layout=expert_layout)
            except AdapterError as error:
                raise ConfigError(f"Adapter {source!r}: {error}") from error
        return engine.batch(requests)


def _compare(reference: Reference, inputs: Mapping[str, torch.Tensor], kinds: Sequence[str], result: Result) -> Finding:
    choice = result.choices[0]
    error = None
    effect = None
    if result.prompt_token_ids == inputs["input_ids"][0].tolist():
        pairs = [[(token.id, token.logprob), *token.top] for token in choice.tokens]
        ids = torch.tensor([[token_id for token_id, _ in step] for step in pairs])
        values = torch.tensor([[logprob for _, logprob in step] for step in pairs])
        expected = reference.logprobs(inputs, choice.token_ids, result.adapters).gather(1, ids)
        error = float((values - expected).abs().max())
        if result.adapters:
            without = reference.logprobs(inputs, choice.token_ids, result.adapters[:-1]).gather(1, ids)
            effect = float((without - expected).abs().max())
    names = tuple(adapter.name for adapter in result.adapters)
    return Finding(media=tuple(kinds), adapters=names, answer=choice.text, error=error, effect=effect)


def verify(
    config: EngineConfig,
    adapters: Sequence[str],
    prompt: str,
    files: Mapping[str, Path],
    max_tokens: int,
    expert_layout: ExpertLayout | None = None,
) -> list[Finding]:
    """Compares the engine's answers with the reference's.

    The prompt runs alone, with each kind of media and with all kinds, under the base model and under each adapter, in
    one batch.
    """
    checkpoint = config.open_checkpoint()
    media = _media(checkpoint, files)
    media = {name: item for name, item in media.items() if name in files or config.media_limit(name)}
    names = {f"adapter-{index}": source for index, source in enumerate(adapters, 1)}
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
    results = iter(_answers(config, names, expert_layout, requests))
    gc.collect()
    torch.cuda.empty_cache()

    logger.info("Running transformers + PEFT")
    reference_class = next((own for family, own in _REFERENCES if isinstance(checkpoint.family, family)), Reference)
    reference = reference_class(checkpoint, memory_plan.choose_device(config.device))
    findings = []
    settings = checkpoint.modalities["image"].defaults if config.mm_processor_kwargs and "image" in media else {}
    for kinds in mixes:
        inputs = reference.inputs(prompt, {kind: media[kind] for kind in kinds}, settings)
        findings += [_compare(reference, inputs, kinds, next(results)) for _ in (None, *names)]
    return findings


def table(findings: Sequence[Finding], tolerance: float) -> Table:
    result = Table("Input", "Adapters", "Answer", "Error", "Adapter's effect", "")
    for finding in findings:
        result.add_row(
            " + ".join(finding.media) or "text",
            " + ".join(finding.adapters) or "none",
            Text(repr(finding.answer)),
            "the prompts differ" if finding.error is None else f"{finding.error:.1e}",
            "" if finding.effect is None else f"{finding.effect:.1e}",
            "ok" if finding.passes(tolerance) else "DIFFERS",
        )
    return result
