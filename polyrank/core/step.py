"""Released import paths. The definitions are in `polyrank.core.scheduler.output`."""

from polyrank.core.scheduler.output import Token

__all__ = ["Token"]
