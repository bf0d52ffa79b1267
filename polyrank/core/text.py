"""Released import paths. The definitions are in `polyrank.core.frontend.tokenizer`."""

from polyrank.core.frontend.tokenizer import Tokenizer as Codec

__all__ = ["Codec"]
