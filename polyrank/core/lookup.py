"""Released import paths. The definitions are in `polyrank.core.scheduler.ngram_proposer`."""

from polyrank.core.scheduler.ngram_proposer import SpeculativeConfig as Speculation

__all__ = ["Speculation"]
