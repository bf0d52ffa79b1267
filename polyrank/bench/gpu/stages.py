"""Lists the parts of each stage. The most important come first, in case time runs out."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from polyrank.bench.gpu import engine_checks, figures, kernel_checks, sampler_check, tower, tuning
from polyrank.bench.gpu.parts import Figures, Part
from polyrank.bench.gpu.plan import EXPERT_FORMATS, FAMILY_SHAPES, FORMATS, HYBRID, LLAMA, SHAPES, Plan
from polyrank.kernels.cuda import release_cached_memory


def _on_a_clean_device(function: Callable[..., Figures], plan: Plan, *arguments: Any) -> Figures:
    if plan.device.type == "cuda":
        torch.cuda.set_device(plan.device)
        release_cached_memory()
    torch.manual_seed(0)
    yield from function(plan, *arguments)


def _part(name: str, function: Callable[..., Figures], plan: Plan, *arguments: Any) -> Part:
    return Part(name, partial(_on_a_clean_device, function, plan, *arguments))


def _check(plan: Plan) -> Iterator[Part]:
    yield _part(f"{LLAMA} checks", kernel_checks.check_shape, plan, LLAMA)
    yield _part("sampler checks", sampler_check.check_sampler, plan)
    yield _part("engine against PEFT", engine_checks.check_engine, plan)
    yield _part("server over HTTP", engine_checks.check_server, plan)
    yield _part(f"{LLAMA} FP8 KV checks", kernel_checks.check_fp8_kv, plan)
    for form in plan.linear_formats:
        yield _part(f"{LLAMA} {form} checks", kernel_checks.check_format, plan, form)
    for shape in SHAPES.keys() - {LLAMA}:
        yield _part(f"{shape} checks", kernel_checks.check_shape, plan, shape)
    for shape in FAMILY_SHAPES:
        yield _part(f"{shape} checks", kernel_checks.check_family, plan, shape)
    for form in EXPERT_FORMATS:
        yield _part(f"{form} experts checks", kernel_checks.check_expert_format, plan, form)


def _tune(plan: Plan) -> Iterator[Part]:
    yield _part("SGMV for decode", tuning.tune_sgmv, plan, True)
    yield _part("attention for decode", tuning.tune_attention, plan, True)
    yield _part("experts for decode", tuning.tune_experts, plan, True)
    yield _part("SGMV for prefill", tuning.tune_sgmv, plan, False)
    yield _part("attention for prefill", tuning.tune_attention, plan, False)
    for form in FORMATS:
        yield _part(f"{form} products", tuning.tune_quantised, plan, form)
    yield _part("FP8 KV for decode", tuning.tune_attention, plan, True, True)
    yield _part("FP8 KV for prefill", tuning.tune_attention, plan, False, True)
    yield _part("experts for prefill", tuning.tune_experts, plan, False)
    for form in EXPERT_FORMATS:
        yield _part(f"{form} experts", tuning.tune_quantised_experts, plan, form)


def _shape_figures(plan: Plan, shape: str) -> Iterator[Part]:
    yield _part(f"{shape} checks", kernel_checks.check_shape, plan, shape)
    if shape not in plan.untimed:
        yield _part(f"{shape} decode", figures.decode, plan, shape)
        yield _part(f"{shape} prefill", figures.prefill, plan, shape)


def _figures(plan: Plan) -> Iterator[Part]:
    yield _part(plan.device_name, figures.device_rates, plan)
    yield from _shape_figures(plan, LLAMA)
    yield _part(f"{LLAMA} mixed steps", figures.mixed_steps, plan)
    yield _part(f"{HYBRID} checks", kernel_checks.check_family, plan, HYBRID)
    yield _part(f"{HYBRID} expert adapters", figures.expert_adapters, plan)
    yield _part(f"{LLAMA} large batch", figures.large_batch, plan)
    yield _part(f"{LLAMA} uneven contexts", figures.uneven_contexts, plan)
    yield _part(f"{LLAMA} adapter uploads", figures.adapter_uploads, plan)
    yield _part(f"{tower.NAME} tower", tower.tower_figures, plan)
    yield _part(f"{LLAMA} FP8 KV checks", kernel_checks.check_fp8_kv, plan)
    if "FP8 KV" not in plan.untimed:
        yield _part(f"{LLAMA} FP8 KV", figures.fp8_kv, plan)
    for form in plan.linear_formats:
        yield _part(f"{LLAMA} {form} checks", kernel_checks.check_format, plan, form)
        if form not in plan.untimed:
            yield _part(f"{LLAMA} {form}", figures.quantised, plan, form)
    for shape in SHAPES.keys() - {LLAMA}:
        yield from _shape_figures(plan, shape)


STAGES = {"check": _check, "tune": _tune, "figures": _figures}
