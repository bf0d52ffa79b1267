"""An adapter that differs only in special tokens and end tokens follows grammars with the base's index."""

import random
import shutil

import numpy as np
import pytest
import tokenizers
import transformers

from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.core.request import Request
from polyrank.structure.constraint import Grammars
from polyrank.structure.form import AnswerFormat
from polyrank.structure.options import StructuredOutputs
from polyrank.structure.shared_index import SharedIndexGrammars
from tests.structure.answers import Walk
from tests.support import tiny

ADDED = [f"<new{number}>" for number in range(40)]  # more than a word of the mask


def codecs(change):
    backend = tiny.tokenizer("<old>", words=["ab", "abc"]).backend_tokenizer
    base = Tokenizer(backend.to_str(), [])
    change(backend)
    return base, Tokenizer(backend.to_str(), [], base)


@pytest.mark.parametrize(
    ("outputs", "needs_own_index"),
    [
        ({"json": {"type": "object", "properties": {"abc": {"type": "string", "maxLength": 3}}}}, False),
        ({"regex": "[abc]{1,5}"}, False),
        ({"choice": ["abc", "ab", "<b>"]}, False),
        ({"grammar": 'start: "a" <old> /b*/'}, False),
        ({"grammar": 'start: "a" <new3> /b*/'}, True),
        ({"grammar": 'start: "a" <[270]> /b*/'}, True),
        ({"grammar": 'start: "a" <[^0-99]> "b"'}, True),
    ],
)
def test_the_masks_are_those_of_an_index_of_its_own(outputs, needs_own_index):
    base, codec = codecs(lambda backend: backend.add_special_tokens(ADDED))
    base_end = base.encode("<|im_end|>", False)[0]
    more_ends = {codec.encode(ADDED[-1], False)[0], ord("c")}
    ends = {base_end, *more_ends}
    described = []
    own = Grammars(lambda: described.append(1) or codec.describe(), ends)
    shared = SharedIndexGrammars(
        Grammars(base.describe, [base_end]), own, codec.changed_special_tokens(base), more_ends
    )
    form = AnswerFormat(StructuredOutputs.model_validate(outputs), Request().tool_use)
    constraint = shared.constraint(form, b"")
    texts = "<old>", "<new3>", "ab"
    specials = [shared.special_token(text, "") for text in texts]
    assert bool(described) == needs_own_index
    assert specials == [own.special_token(text, "") for text in texts]
    rng = random.Random(0)
    for _ in range(20):
        walks = Walk(constraint), Walk(own.constraint(form, b""))
        for _ in range(12):  # also past an end token, as with ignore_eos
            allowed, expected = (np.flatnonzero(walk.allowed()).tolist() for walk in walks)
            assert allowed == expected
            if not allowed:
                break
            token = rng.choice(allowed)
            for walk in walks:
                walk.write(token)


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: backend.add_tokens(["plain"]),
        lambda backend: backend.add_special_tokens(["abc"]),
        lambda backend: setattr(backend, "normalizer", tokenizers.normalizers.Lowercase()),
        lambda backend: setattr(backend, "model", tiny.tokenizer("<old>", words=["ba"]).backend_tokenizer.model),
    ],
    ids=["a plain token", "a word made special", "a normalizer", "a vocabulary"],
)
def test_a_tokenizer_that_differs_in_plain_text_cannot_share(change):
    base, codec = codecs(change)
    assert codec.changed_special_tokens(base) is None


def test_an_engine_builds_no_index_for_an_adapter_s_own_end_token(start, lm, tmp_path, monkeypatch):
    folder = shutil.copytree(lm.adapters["A"], tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(lm.source)
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.save_pretrained(folder)
    engine = start(lm, [])
    engine.add_adapter("own", folder)
    engine.index_vocabulary()
    monkeypatch.setattr("llguidance.LLTokenizer", None)
    done = tokenizer.eos_token_id
    result = engine.generate("x", "own", structured_outputs={"regex": "yes!*"}, logit_bias={done: 100}, max_tokens=9)
    assert result.choices[0].token_ids == [*b"yes", done]
