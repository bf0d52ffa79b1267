"""Released import paths. The definitions are in `polyrank.lora.weights`."""

from polyrank.lora.weights import LoraWeights as Changes
from polyrank.lora.weights import ModuleWeights as Update

__all__ = ["Changes", "Update"]
