"""Released import paths. The definitions are in `polyrank.lora.weights`."""

from polyrank.lora.weights import Changes, Update

__all__ = ["Changes", "Update"]
