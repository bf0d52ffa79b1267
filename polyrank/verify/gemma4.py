"""The reference for the unified Gemma 4 models."""

from typing import Any

import torch

from polyrank.verify.reference import Reference


def with_published_masks(model: Any) -> Any:
    """Makes a unified model's forward pass use the masks that transformers builds for its compiled generation.

    Those agree with Google's code, in which an image's tokens see each other only in the local layers. The forward
    pass's own masks let them do so in every layer.
    """

    def add_masks(module: Any, arguments: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        tokens = inputs["input_ids"]
        shaped = torch.empty(*tokens.shape, 1, dtype=model.dtype, device=tokens.device)
        masks = model.create_masks_for_generate(model.config, shaped, None, None, None, inputs["mm_token_type_ids"])
        return arguments, inputs | {"attention_mask": masks}

    model.model.register_forward_pre_hook(add_masks, with_kwargs=True)
    return model


class Gemma4UnifiedReference(Reference):
    def load(self) -> Any:
        return with_published_masks(super().load())
