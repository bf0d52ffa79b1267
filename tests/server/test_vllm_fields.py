"""vLLM's fields for cutting a prompt, restricting tokens and shaping the text."""

import itertools

import pytest
import tokenizers
import torch

from polyrank import Request, RequestError, SamplingParams
from polyrank.core.frontend.detokenizer import IncrementalDetokenizer
from polyrank.core.frontend.input_processor import _token_rules
from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.core.frontend.truncation import Truncation
from tests.support.engines import checked_engine, eventually, greedy, is_idle, random_prompt, together
from tests.support.pictures import picture, says
from tests.support.restricted import RESTRICTED, check_restricted
from tests.support.route_checks import openai_error
from tests.support.scripted import saying
from tests.support.serving import serving

END = 257


@pytest.fixture(scope="module")
def engine(lm):
    with checked_engine(lm, ["A"], depth=2, max_model_len=64) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine, strict_fields=True) as client:
        yield client


def complete(http, **fields):
    reply = http.post("/v1/completions", json={"prompt": "x", "temperature": 0, "return_token_ids": True} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]


def test_restricted_and_free_answers_in_one_batch(engine, lm):
    prompts = [random_prompt(9, seed) for seed in range(4)]
    restricted = [Request(prompt=prompt, adapter="A", params=RESTRICTED) for prompt in prompts]
    *results, free = together(engine, [*restricted, greedy(prompts[0], "A")])
    lm.check(free, "A")
    for result in results:
        check_restricted(lm, result, "A")


def test_restrictions_outlast_preemption_and_speculation(start, lm):
    speculation = {"method": "ngram", "num_speculative_tokens": 3}
    engine = start(lm, [], kv_cache_memory_bytes=8 * 8192, max_model_len=64, speculative_config=speculation)
    params = RESTRICTED.model_copy(update={"max_tokens": 50})
    requests = [Request(prompt=random_prompt(14, seed), params=params) for seed in range(4)]
    for result in together(engine, requests):
        check_restricted(lm, result, None)
    assert engine.stats().preemptions


def spaced_tokenizer():
    """The word "ab" is two tokens at the start of a text, and one after a space."""
    pieces = {"a": 0, "b": 1, " ": 2, " a": 3, " ab": 4}
    return tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [(" ", "a"), (" a", "b")]))


def test_a_bad_word_is_banned_after_a_space_too_and_the_prompt_does_not_start_one(http, engine):
    with saying(engine, "b ab"):
        answer = complete(http, prompt="a", bad_words=[" ab"], max_tokens=4)["token_ids"]
    assert answer[:3] == list(b"b a") and answer[3] != ord("b")
    rules = _token_rules(SamplingParams(bad_words=["ab"]), Tokenizer(spaced_tokenizer(), ()), vocabulary=5)
    assert rules.mask.tolist() == [0b01111] and list(rules.banned_after([0])) == [1]


def test_restrictions_and_a_grammar_apply_together(engine):
    fields = {"allowed_token_ids": [*b"abx", END], "bad_words": ["aa", "bb"]}
    result = engine.generate("x", n=16, temperature=5, seed=0, structured_outputs={"regex": "[a-c]{6}"}, **fields)
    assert {choice.text for choice in result.choices} == {"ababab", "bababa"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [320]}, "outside the model's 320 tokens"),
        ({"allowed_token_ids": [2**70]}, "outside the model's 320 tokens"),
        ({"allowed_token_ids": [97], "bad_words": ["aa"]}, "no choice for token 2"),
        ({"allowed_token_ids": [END], "min_tokens": 1}, "no choice for token 1"),
        ({"allowed_token_ids": [97], "guided_regex": "ab"}, "no choice for token 2"),
        ({"bad_words": [" "]}, "bad_words.0"),
        ({"bad_words": ["a"] * 257}, "bad_words"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": 60, "prompt": "x" * 99}, "maximum context length"),
        ({"truncation_side": "middle"}, "truncation_side"),
        ({"priority": 2**63}, "priority"),
    ],
)
def test_what_cannot_be_answered_gets_a_400(http, fields, words):
    reply = http.post("/v1/completions", json={"prompt": "x"} | fields)
    assert reply.status_code == 400
    assert words in openai_error(reply)


def test_the_stop_string_or_token_can_be_kept(http, engine):
    def text(script, **fields):
        eventually(lambda: is_idle(engine))  # a step may be in flight after the last answer's end
        with saying(engine, script):
            return complete(http, include_stop_str_in_output=True, **fields)["text"]

    assert text("one, two. three", stop=["o.", "three"]) == "one, two."
    assert text("one, two", stop_token_ids=[ord(",")]) == "one,"
    assert text("one") == "one"
    assert text("one", skip_special_tokens=False) == "one<|im_end|>"


def words_tokenizer():
    """It puts [CLS] and [SEP] around a text, and decodes with a space between any two tokens."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, unk_token="c"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(["[CLS]", "[SEP]"])
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 4), ("[CLS]", 3))
    return backend


@pytest.mark.parametrize(
    ("skip", "spaces", "expected"),
    [(False, True, "a [CLS] [SEP] b [SEP]"), (False, False, "a [CLS][SEP] b [SEP]"), (True, False, "a b")],
)
def test_spaces_between_special_tokens(http, skip, spaces, expected):
    codec = Tokenizer(words_tokenizer(), ())
    stream = IncrementalDetokenizer(codec, [], (), skip, spaces_between_special_tokens=spaces)
    assert "".join(stream.push(token, may_stop=True) for token in (0, 3, 4, 1, 4)) == expected
    assert complete(http, skip_special_tokens=skip, spaces_between_special_tokens=spaces, max_tokens=1)


def test_truncation_is_the_tokenizer_s_own():
    codec = Tokenizer(words_tokenizer(), ())
    reference = words_tokenizer()
    text = " ".join("abc"[word] for word in torch.randint(3, (200,), generator=torch.manual_seed(0)))
    for side, limit in itertools.product(("left", "right"), (3, 9, 201, 202, 999)):
        reference.enable_truncation(limit, direction=side)
        truncation = Truncation(limit, side == "left", codec)
        tokens = codec.encode(truncation.shorten([text])[0], add_special_tokens=True)
        assert truncation.cut([tokens], added_special_tokens=True) == [reference.encode(text).ids]


def test_a_prompt_is_cut_and_billed_as_cut(http):
    def prompt(**fields):
        return bytes(complete(http, max_tokens=4, **fields)["prompt_token_ids"])

    long = "€" * 100_000 + "0123456789"
    assert prompt(prompt=long, truncate_prompt_tokens=4) == b"6789"
    assert prompt(prompt=long, truncate_prompt_tokens=-1) == long.encode()[-60:]
    assert prompt(prompt=list(b"abcdef"), truncate_prompt_tokens=2, truncation_side="right") == b"ab"
    assert prompt(prompt="abc", truncate_prompt_tokens=10**6) == b"abc"
    assert complete(http, prompt="abcdef", truncate_prompt_tokens=3, echo=True, max_tokens=0)["text"] == "def"

    chat = {"messages": [{"role": "user", "content": long}], "max_tokens": 1, "truncate_prompt_tokens": 15}
    reply = http.post("/v1/chat/completions", json=chat | {"return_token_ids": True}).json()
    assert reply["prompt_token_ids"] == [*b"789", END, 256, *b"assistant:"]
    assert reply["usage"]["prompt_tokens"] == 15
    assert http.post("/v1/chat/completions", json=chat | {"truncation_side": "right"}).status_code == 400


def test_truncation_moves_media_and_never_cuts_them(start, vlm):
    engine = start(vlm, [])
    messages = [{"role": "user", "content": [{"type": "text", "text": "Some earlier words"}]}, *says(picture(1))]
    whole = engine.chat(messages, max_tokens=1).prompt_token_ids
    (result,) = engine.batch([greedy(messages, truncate_prompt_tokens=len(whole) - 9)])
    assert result.prompt_token_ids == whole[9:]
    vlm.check(result, None, vlm.inputs(messages)[1])
    last = whole[::-1].index(vlm.model.config.image_token_id)
    with pytest.raises(RequestError, match="would cut into the prompt's media"):
        engine.chat(messages, params=SamplingParams(max_tokens=1), truncate_prompt_tokens=last + 1)
