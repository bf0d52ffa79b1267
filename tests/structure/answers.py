"""Grammars and parsers without a model: what a grammar allows, and how an answer's tokens are read."""

import functools
import json

import numpy as np

from polyrank.core.frontend.detokenizer import IncrementalDetokenizer
from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.structure.constraint import Grammars
from tests.support.scripted import marked_tokenizer

END = 257
SPECIALS = [
    *"<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>".split(),
    *'<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_response> <turn|>'.split(),
    *"[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|tool_call_start|> <|tool_call_end|> <|tool_call|>".split(),
    *"<arg_key> </arg_key> <arg_value> </arg_value> <|observation|>".split(),
]


@functools.cache
def codec():
    return Tokenizer(marked_tokenizer(SPECIALS).backend_tokenizer.to_str(), [])


@functools.cache
def _grammars():
    return Grammars(codec().describe, [END])


def tokens_of(text):
    return codec().encode(text, add_special_tokens=False)


class Walk:
    """An answer that is being written under its grammar."""

    def __init__(self, constraint):
        self.tokens = []
        self.constraint = constraint.fresh()

    def allowed(self):
        mask = np.zeros(self.constraint.words, np.int32)
        self.constraint.fill(mask, len(self.tokens))
        return np.unpackbits(mask.view(np.uint8), bitorder="little")

    def write(self, token):
        self.tokens.append(token)
        self.constraint.expect(lambda: token)


def compiled(form):
    return _grammars().constraint(form, b"")


def refusal(form, answer):
    """Returns an answer (text or tokens) up to the first token that the grammar forbids, or None if it is whole."""
    walk = Walk(compiled(form))
    for token in [*(tokens_of(answer) if isinstance(answer, str) else answer), END]:
        if not walk.allowed()[token]:
            assert not walk.constraint.error
            return codec().decode([*walk.tokens, token])
        walk.write(token)
    return None


def detokenized(form, tokens, skip_special_tokens=True):
    detokenizer = IncrementalDetokenizer(codec(), [], [], skip_special_tokens, form.markers)
    return "".join(detokenizer.push(token, may_stop=True) for token in tokens) + detokenizer.flush()


def parsed(form, text, cuts=()):
    """Returns the reasoning, the content and the calls of a text that arrives in pieces."""
    parser = form.parser()
    reasoning = content = ""
    calls = []
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        piece = parser.read(text[start:stop], last=stop is None)
        reasoning += piece.reasoning
        content += piece.text
        for call in piece.tool_calls:
            if call.id:
                calls.append([call.name, ""])
            calls[call.index][1] += call.arguments
    return reasoning, content, calls


def read(form, tokens, rng):
    """Returns an answer's parts, with the calls' arguments loaded, after checking that no split changes them."""
    text = detokenized(form, tokens)
    whole = parsed(form, text)
    assert parsed(form, text, range(len(text) + 1)) == whole
    assert parsed(form, text, sorted(rng.choices(range(len(text) + 1), k=len(text) // 6))) == whole
    reasoning, content, calls = whole
    if form.constrains:
        assert parsed(form, detokenized(form, tokens, skip_special_tokens=False)) == whole
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]
