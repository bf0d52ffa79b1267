"""Rewrites an adapter that PEFT cannot read, or would misread, in PEFT's own layout.

Polyrank's reader does the reading. So the reference then checks what is computed, but not how the file was understood.
"""

import re
from collections.abc import Mapping
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file
from torch import Tensor

from polyrank.errors import ConfigError
from polyrank.kernels.reference import ReferenceKernels
from polyrank.lora.layout import Layout
from polyrank.lora.peft.expert_layouts import RANK_MAJOR, unpack_parameters
from polyrank.lora.peft.reader import AdapterReader
from polyrank.lora.peft.saved import WRAPPED, Saved
from polyrank.lora.peft.settings import read_settings
from polyrank.lora.peft.sources import CONFIG, WEIGHTS
from polyrank.lora.targets import Target
from polyrank.lora.weights import ModuleWeights
from polyrank.models.checkpoint import Checkpoint
from polyrank.models.placement import WHOLE
from polyrank.sandbox import Sandbox

PREFIX = "base_model.model."
_ANY_RANK = 1 << 30  # the engine has applied its limit


def module_of(key: str) -> str:
    """The path of the module that a LoRA's tensor is for."""
    return key.removeprefix(PREFIX).rpartition(".lora_")[0].replace(WRAPPED, "")


def layout_of(checkpoint: Checkpoint) -> Layout:
    """Where adapters act on the model. No weights are loaded."""
    with checkpoint.weights(ReferenceKernels(torch.device("meta"), torch.float32)) as weights:
        return checkpoint.load_shard(weights, 2, 0, WHOLE).layout


class Rewriter:
    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        """`model` is transformers', before PEFT has wrapped any of its modules."""
        self._checkpoint = checkpoint
        modules = dict(model.named_modules())
        self._paths = set(modules)
        self._experts = {path for path in modules if path.endswith(".experts")}
        # Routers, whose weights PEFT can adapt only as parameters.
        self._routers = {path for path, module in modules.items() if _is_router(path, module, self._paths)}

    @cached_property
    def _layout(self) -> Layout:
        return layout_of(self._checkpoint)

    def is_needed(self, folder: Path, expert_layout: Any) -> bool:
        settings = read_settings(folder / CONFIG, expert_layout)
        tensors = {key: tensor for key, tensor in load_file(folder / WEIGHTS).items() if ".lora_" in key}
        paths = set(map(module_of, tensors))
        if not settings.target_parameters:
            return not set(map(self._checkpoint.family.rename, paths)) <= self._paths - self._routers - self._experts
        if not paths <= self._paths or any(tensor.ndim == 3 for tensor in tensors.values()):
            return True
        return bool(unpack_parameters(Saved(tensors, self._layout), settings, self._layout) - {RANK_MAJOR})

    def rewritten(self, folder: Path, expert_layout: Any) -> tuple[Any, dict[str, Tensor]]:
        """Returns PEFT's config and tensors. Every scale is folded into B, so each alpha equals its rank."""
        with closing(Sandbox()) as sandbox:
            reader = AdapterReader(self._layout, self._checkpoint.base(), _ANY_RANK, sandbox)
            weights, _ = reader.read(folder, expert_layout)
        plain = all(lora.tensors.keys() == {"a", "b"} for lora in weights.updates.values())
        if not plain or weights.parameters or weights.trigger:
            raise ConfigError(f"PEFT cannot read {folder}, and only a plain LoRA can be rewritten for it")
        factors = self._with_fused_gates(weights.updates)
        modules: list[str] = []
        parameters: list[str] = []
        ranks = {}
        tensors: dict[str, Tensor] = {}
        for name, (a, b) in factors.items():
            target = self._layout.targets[self._layout.numbers[name]]
            path = f"{name}.weight" if name in self._routers else name
            (parameters if target.experts or name in self._routers else modules).append(path)
            ranks[f"^{re.escape(path)}"] = a.shape[-2]
            is_inner = name.endswith(".gate_up_proj") and name.replace(".gate_up_proj", ".down_proj") in factors
            tensors |= _tensors(target, a, b, is_inner)
        config = peft.LoraConfig(
            target_modules=modules, target_parameters=parameters or None, rank_pattern=ranks, alpha_pattern=dict(ranks)
        )
        return config, tensors

    def _with_fused_gates(self, loras: Mapping[str, ModuleWeights]) -> dict[str, tuple[Tensor, Tensor]]:
        """Returns each module's A and scaled B. The experts' gate and up become one LoRA, of the sum of their ranks."""
        factors: dict[str, tuple[Tensor, Tensor]] = {}
        for name, lora in loras.items():
            assert lora.a is not None
            assert lora.b is not None
            a = lora.a.float()
            b = lora.b.float() * lora.scale
            parent, _, projection = name.rpartition(".")
            if experts := self._layout.targets[self._layout.numbers[name]].experts:
                a = a.expand(experts, -1, -1)
                b = b.expand(experts, -1, -1)
            if experts and projection in ("gate_proj", "up_proj"):
                name = f"{parent}.gate_up_proj"
                b = torch.cat([b, 0 * b] if projection == "gate_proj" else [0 * b, b], dim=1)
            if name in factors:
                other_a, other_b = factors[name]
                a = torch.cat([other_a, a], dim=1)
                b = torch.cat([other_b, b], dim=2)
            factors[name] = a, b
        return factors


def _is_router(path: str, module: Any, paths: set[str]) -> bool:
    is_matrix = getattr(getattr(module, "weight", None), "ndim", 0) == 2
    return is_matrix and type(module) is not torch.nn.Linear and f"{path.rpartition('.')[0]}.experts" in paths


def _tensors(target: Target, a: Tensor, b: Tensor, is_inner: bool) -> dict[str, Tensor]:
    """With `is_inner`, this is the experts' first parameter, and the second one's wrapper is around it."""
    path = PREFIX + target.module
    if target.kind == "embedding":
        return {f"{path}.lora_embedding_A": a.contiguous(), f"{path}.lora_embedding_B": b.contiguous()}
    if target.experts:
        path = path.rpartition(".")[0] + (WRAPPED if is_inner else "")
        if target.interleaved:
            b = torch.stack(b.chunk(2, dim=1), dim=2).flatten(1, 2)
        a = a.flatten(0, 1)
        b = b.permute(1, 2, 0).flatten(1)
    elif target.patch:
        a = a.view(len(a), -1, *target.patch)
        b = b.view(*b.shape, *(1 for _ in target.patch))
    return {f"{path}.lora_A.weight": a.contiguous(), f"{path}.lora_B.weight": b.contiguous()}
