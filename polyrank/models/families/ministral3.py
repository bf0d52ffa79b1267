"""Ministral 3's decoder: Mistral whose queries grow with the logarithm of their position."""

from typing import Any

import torch
from torch import Tensor

from polyrank.models.decoder import OuterLayers
from polyrank.models.dialect import DIALECTS, Dialect
from polyrank.models.family import Family


class Ministral3(Family):
    """It serves a plain `mistral` decoder too, since Mistral 3's multimodal checkpoints may have either."""

    def dialect(self, text_config: Any) -> Dialect | None:
        return DIALECTS["mistral"] if text_config.model_type in ("mistral", "ministral3") else None

    def outer_layers(self, config: Any) -> OuterLayers:
        if config.model_type == "mistral":
            return OuterLayers()
        beta = config.rope_parameters["llama_4_scaling_beta"]
        original_length = config.rope_parameters["original_max_position_embeddings"]

        def query_scales(positions: Tensor) -> Tensor:
            scales: Tensor = 1 + beta * torch.log1p(positions // original_length)
            return scales

        return OuterLayers(query_scales=query_scales)
