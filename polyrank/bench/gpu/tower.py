"""Times a vision tower in the shape of Qwen2.5-VL-7B's, with its projector."""

import itertools
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig

from polyrank.bench.gpu.parts import Figures
from polyrank.bench.gpu.plan import Plan
from polyrank.bench.gpu.timing import medians, seconds_until_done
from polyrank.bench.synthetic_model import RandomWeights, random_lora_weights
from polyrank.lora.layout import Layout
from polyrank.lora.memory.pool import AdapterPool
from polyrank.lora.memory.slots import Load
from polyrank.models.encoder import ActiveAdapters
from polyrank.models.families.qwen_vl import Qwen25Encoder

NAME = "Qwen2.5-VL-7B"
_VISION: dict[str, Any] = {
    "depth": 32,
    "hidden_size": 1280,
    "intermediate_size": 3420,
    "num_heads": 16,
    "out_hidden_size": 3584,
    "fullatt_block_indexes": [7, 15, 23, 31],
}


def tower_figures(plan: Plan) -> Figures:
    kernels = plan.kernels()
    config = AutoConfig.for_model("qwen2_5_vl", vision_config={**_VISION, **plan.tower_sizes})
    config._attn_implementation = "sdpa"
    with RandomWeights(kernels) as weights:
        encoder = Qwen25Encoder(config, weights)
    layout = Layout(weights.targets, plan.dtype)
    packed = layout.pack(random_lora_weights(layout.targets, plan.rank, seed=0))
    pool = AdapterPool(kernels, layout, slots=1, pages=len(packed.pages), max_rank=plan.rank)
    pool.load(Load(packed, 0, tuple(range(len(packed.pages)))))
    adapted = ActiveAdapters(partial(pool.on_all_rows, ((0, 1.0),)))
    vision = config.vision_config

    def seconds_per_patch(columns: int, adapters: ActiveAdapters) -> float:
        geometry = 1, plan.image_patches, columns
        patches = plan.image_patches * columns
        pixels = torch.randn(patches, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2)

        def encode() -> None:
            features = encoder.run_tower(({"pixels": pixels, "grid": torch.tensor([geometry])},), adapters)
            encoder.run_projector(features, geometry, "", adapters)

        return seconds_until_done(plan, encode) / patches

    seconds_per_patch(plan.image_patches, adapted)  # compiles
    new_widths = itertools.count(plan.image_patches + vision.spatial_merge_size, vision.spatial_merge_size)
    repeated, with_adapter, new_shape = medians(
        plan,
        lambda: seconds_per_patch(plan.image_patches, ActiveAdapters()),
        lambda: seconds_per_patch(plan.image_patches, adapted),
        lambda: seconds_per_patch(next(new_widths), ActiveAdapters()),
    )
    yield "milliseconds_per_image", 1e3 * repeated * plan.image_patches**2
    yield "with_an_adapter_share_of_base", repeated / with_adapter
    yield "new_shape_share_of_repeated", repeated / new_shape
