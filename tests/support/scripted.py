"""A tiny model that knows the markers of tools and thoughts, and a way to put words in its mouth."""

import contextlib

import torch
import transformers

from tests.support import tiny
from tests.support.internals import (
    runner_of,
)
from tests.support.oracle import Oracle

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # plain added tokens, as in Qwen's tokenizers
SPECIALS = ["<|python_tag|>", "<|tool_call|>", "<|/tool_call|>"]

_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}CALLS<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:THOUGHT{% endif %}"
)
_LISTED = "{% if tools %}<|im_start|>system:{{ tools | tojson }}<|im_end|>{% endif %}"
_CALLS = "{% for c in m.tool_calls %}OPEN{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
_THOUGHT = "{% if thought == 'open' %}<think>\n{% elif thought == 'closed' %}<think></think>\n{% endif %}"


def _template(head, calls, thought=""):
    return head + _TURNS.replace("CALLS", calls).replace("THOUGHT", thought)


TEMPLATES = {
    "hermes": _template(_LISTED, _CALLS.replace("OPEN", "<tool_call>"), _THOUGHT),
    "llama": _template(_LISTED + "{# results have the role ipython #}", _CALLS.replace("OPEN", "")),
    "phi": _template("", "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"),
    "plain": _template("", ""),
    "other": _template(_LISTED, _CALLS.replace("OPEN", "[CALL]")),
}


def marked_tokenizer(specials):
    """Token n is byte n, and each marker has a token."""
    tokenizer = tiny.tokenizer(*specials)
    tokenizer.add_tokens([transformers.AddedToken(marker, special=False, normalized=False) for marker in MARKERS])
    return tokenizer


def marked_model(folder, specials=SPECIALS):
    tiny.text_model(folder / "model", "llama", max_position_embeddings=2048)
    tokenizer = marked_tokenizer(specials)
    tokenizer.chat_template = TEMPLATES["hermes"]
    tokenizer.save_pretrained(folder / "model")
    oracle = Oracle(folder / "model", folder)
    oracle.make_adapter("A")
    return oracle


@contextlib.contextmanager
def saying(engine, script):
    """The model much prefers the script's next token, which is text or token ids, and then to end. A grammar may still
    forbid that."""
    tokens = engine.codec.encode(script, add_special_tokens=False) if isinstance(script, str) else script
    sampler, wanted = runner_of(engine).sampler, iter(tokens)
    sample = sampler.sample

    def nudged(logits, *rest):
        logits[:, next(wanted, 257)] += torch.tensor(50.0)
        return sample(logits, *rest)

    sampler.sample = nudged
    try:
        yield
    finally:
        sampler.sample = sample
