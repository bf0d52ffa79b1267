"""Joins the LoRAs that Tinker trains on q, k and v of a Gated DeltaNet, whose checkpoint has one `in_proj_qkv`."""

from collections.abc import Sequence

import torch

from polyrank.errors import AdapterError
from polyrank.lora.layout import Layout
from polyrank.lora.peft.experts import RanksAndScales
from polyrank.lora.peft.saved import Saved, SavedModule
from polyrank.lora.peft.settings import Settings
from polyrank.lora.targets import Target
from polyrank.lora.weights import ModuleWeights


def split_projections(saved: Saved, settings: Settings, layout: Layout) -> dict[str, list[SavedModule]]:
    """Returns the modules for q, k and v, by the fused module's path, wherever the adapter has them apart."""
    split = {}
    for name in layout.numbers:
        paths = [f"{name.removesuffix('qkv')}{letter}" for letter in "qkv"]
        if not name.endswith(".in_proj_qkv") or not any(path in saved.modules for path in paths):
            continue
        if name in saved.modules or not all(path in saved.modules for path in paths):
            raise AdapterError(f"The adapter must have either {name}, or all of in_proj_q, in_proj_k and in_proj_v")
        if settings.use_dora or settings.lora_bias or settings.init_lora_weights in ("pissa", "olora"):
            raise AdapterError(f"{paths[0]} is part of {name}, so it takes only a plain LoRA or rsLoRA")
        split[name] = [saved.modules[path] for path in paths]
    return split


def fused_lora(target: Target, parts: Sequence[SavedModule], ranks_and_scales: RanksAndScales) -> ModuleWeights:
    """The As are stacked and B is block-diagonal, so the rank is the sum of the three."""
    key_width = parts[0].shape("lora_B")[0]
    if not 0 < 2 * key_width < target.outputs:
        raise AdapterError(f"{parts[0].path} has {key_width} outputs, but {target.module} has {target.outputs} in all")
    a_parts = []
    b_parts = []
    for module, outputs in zip(parts, (key_width, key_width, target.outputs - 2 * key_width), strict=True):
        rank, scale = ranks_and_scales[module.path]
        a_parts.append(module.take("lora_A", rank, target.inputs).float())
        b_parts.append(scale * module.take("lora_B", outputs, rank).float())
    return ModuleWeights(a=torch.cat(a_parts), b=torch.block_diag(*b_parts))
