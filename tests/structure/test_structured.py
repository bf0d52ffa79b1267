"""Structured outputs. The model is random, so only the grammar keeps it right."""

import json
import re

import jsonschema
import pytest
import torch

from polyrank import Request, RequestError, SamplingParams
from polyrank.cli import main
from polyrank.structure.constraint import Constraint
from tests.support.engines import greedy, is_idle, random_prompt, together
from tests.support.failures import STEP_FAILED
from tests.support.internals import (
    runner_of,
)
from tests.support.oracle import TOLERANCE

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
        "code": {"anyOf": [{"type": "null"}, {"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"}]},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "dog", "犬"]}},
}


def held(outputs, adapter=None, **fields):
    params = SamplingParams(**{"max_tokens": 300, "temperature": 1, **fields}, structured_outputs=outputs)
    return Request(prompt="Say:", adapter=adapter, params=params)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 100),
        ({"depth": 2, "kv_cache_memory_bytes": 30 * 8192}, 24),
        ({"kernels": "reference"}, 8),
        ({"speculative_config": {"prompt_lookup_min": 1}}, 8),
    ],
)
def test_every_sampled_answer_validates_beside_free_ones_that_equal_peft(start, lm, options, count):
    engine, names = start(lm, max_num_seqs=16, **options), ["A", None, "B", "C"]
    requests = [held({"json": PERSON}, names[seed % 4], seed=seed) for seed in range(count)]
    for at in range(count, 0, -2):
        requests.insert(at, greedy(random_prompt(9, at % 3), "D", 20))
    texts = set()
    for request, result in zip(requests, engine.batch(requests), strict=True):
        if request.adapter == "D":
            lm.check(result, "D")
        else:
            assert result.choices[0].finish_reason == "stop"
            jsonschema.validate(json.loads(result.text), PERSON)
            texts.add(result.text)
    assert len(texts) == count
    assert bool(engine.stats().preemptions) == ("depth" in options)


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"regex": r"\d{3}-[aé]{2,4}/"}, r"[0-9]{3}-[aé]{2,4}/"),
        ({"regex": '"\n[a/]/ b|c'}, '"\n[a/]/ b|c'),
        ({"choice": ['say "yes"', "no", "nö\n", "😀"]}, r'say "yes"|no|nö\n|😀'),
        ({"choice": ["", "a"]}, "|a"),
        ({"grammar": 'root ::= "(" root ")" | [xy]'}, r"\(*[xy]\)*"),
        ({"grammar": 'start: WORD ("," WORD)~2\nWORD: /[a-c]{2}/'}, r"[a-c]{2}(,[a-c]{2}){2}"),
        ({"json": '{"const": {"a": [1, 2]}}', "disable_any_whitespace": True}, r'\{"a": \[1, 2\]\}'),
    ],
)
def test_each_kind(start, lm, outputs, pattern):
    (result,) = start(lm, ["A"]).batch([held(outputs, "A", n=12, seed=0)])
    assert all(re.fullmatch(pattern, each.text) and each.finish_reason == "stop" for each in result.choices)
    assert len({each.text for each in result.choices}) > 1 or "json" in outputs


def test_any_object(start, lm):
    (result,) = start(lm, []).batch([held({"json_object": True}, n=8, seed=0, logit_bias={34: 6, 125: 4})])
    assert all(isinstance(json.loads(each.text), dict) for each in result.choices)


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
@pytest.mark.parametrize("depth", [1, 2])
def test_greedy_takes_peft_s_best_allowed_token(start, lm, mode, depth):
    engine = start(lm, ["A"], logprobs_mode=mode, depth=depth)
    (result,) = engine.batch([held({"regex": "[a-z]{20}"}, "A", temperature=0, logprobs=0)])
    tokens = result.choices[0].tokens[:20]
    expected = lm.logprobs("A", result.prompt_token_ids, [each.id for each in tokens])[:, 97:123]
    assert [each.id for each in tokens] == (97 + expected.argmax(1)).tolist()
    best = (expected if mode == "raw_logprobs" else expected.log_softmax(1)).amax(1)
    assert (torch.tensor([each.logprob for each in tokens]) - best).abs().max() < TOLERANCE


@pytest.mark.expects_failure(STEP_FAILED)
@pytest.mark.parametrize("depth", [1, 2])
def test_a_grammar_keeps_its_place_when_a_step_fails(start, lm, depth):
    engine, requests = start(lm, [], depth=depth), [held({"json": PERSON}, seed=seed) for seed in range(3)]
    expected, launch, steps = [each.text for each in engine.batch(requests)], runner_of(engine).launch, []

    def failing(step):
        wait = launch(step)
        steps.append(step)
        return (lambda: 1 / 0) if len(steps) == 9 else wait

    runner_of(engine).launch = failing
    assert [each.text for each in together(engine, requests)] == expected


@pytest.mark.parametrize(
    ("outputs", "fields", "cause"),
    [
        ({"regex": "(a"}, {}, "unclosed group"),
        ({"json": "{"}, {}, "cannot be read"),
        ({"json": {"type": "array", "uniqueItems": True}}, {}, "uniqueItems"),
        ({"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, {}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, {}, "nsatisfiable"),
        ({"json": {"$ref": "other.json"}}, {}, "other.json"),
        ({"grammar": "start: missing"}, {}, "missing"),
        ({"regex": "a"}, {"min_tokens": 3}, "min_tokens"),
    ],
)
def test_a_grammar_that_cannot_be_followed_is_refused_with_its_cause(start, lm, outputs, fields, cause):
    with pytest.raises(RequestError, match=cause):
        start(lm, []).batch([held(outputs, **fields)])


def test_a_grammar_that_fails_on_the_way_fails_alone(start, lm, monkeypatch):
    fill = Constraint.fill

    def derailed(self, mask, index):
        if index == 3:
            self._matcher.consume_token(0)
        fill(self, mask, index)

    monkeypatch.setattr(Constraint, "fill", derailed)
    engine = start(lm, ["A"])
    with pytest.raises(RequestError, match="grammar could not be followed"):
        engine.batch([held({"regex": "[a-z]{9}"})])
    lm.check(engine.batch([greedy([1, 2], "A")])[0], "A")
    assert is_idle(engine)


def test_the_benchmark(lm, tmp_path):
    main(["bench", "structured", lm.source, "--repeats", "1", "--json", str(tmp_path / "out")])
    figures = json.loads((tmp_path / "out").read_text())["free requests"]
    beside = [figures[f"tokens_per_second_beside_{each}"] for each in ("free", "schemas")]
    assert figures["slowdown"] == pytest.approx(beside[0] / beside[1])
