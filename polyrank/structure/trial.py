"""Compiles a grammar only to see that it can be done in time. It runs in the sandbox, which can be stopped."""

import re

TRIAL_SECONDS = 3
SMALL_GRAMMAR = 1 << 14  # characters; llguidance's own limits keep one of this size quick


def try_compiling(grammar: str) -> None:
    """The vocabulary hardly matters to the time, so single bytes stand in for it. Errors are left to the real run."""
    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), re.sub(r"<\[\d+\]>", "<[256]>", grammar), log_level=0)
    if matcher.is_error():  # it may name a token that only the model has
        LLMatcher.validate_grammar(grammar)
