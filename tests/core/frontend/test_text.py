"""Streamed text equals the text decoded at once."""

import random

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from polyrank.core.frontend.detokenizer import IncrementalDetokenizer
from polyrank.core.frontend.tokenizer import Tokenizer
from tests.support import tiny


def sentencepiece_like():
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(
        models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


BYTES, PIECES = (Tokenizer(each.backend_tokenizer.to_str(), ()) for each in (tiny.tokenizer(), sentencepiece_like()))
seeded = settings(max_examples=300, derandomize=True, database=None, deadline=None)


def streamed(codec, tokens, prompt=(), stops=()):
    stream, deltas = IncrementalDetokenizer(codec, prompt, stops, skip_special_tokens=True), []
    for token in tokens:
        if not stream.stopped:
            deltas.append(stream.push(token, may_stop=True))
    return [*deltas, stream.flush()]


def test_a_character_of_three_tokens_arrives_whole():
    """llama.cpp#4446"""
    assert streamed(BYTES, list("a€b".encode())) == ["a", "", "", "€", "b", ""]


@seeded
@given(st.lists(st.sampled_from([*"a €😀".encode(), 0xFF, 256, 319]), max_size=12))
def test_any_tokens_stream_to_their_decoding(tokens):
    assert "".join(streamed(BYTES, tokens)) == BYTES.decode(tokens, skip_special_tokens=True)


@seeded
@given(st.text("ab €", min_size=1, max_size=4), st.text("ab €😀", max_size=8))
def test_spaces_survive_sentencepiece(prompt, answer):
    head = PIECES.encode(prompt + "b", False)
    tail = PIECES.encode(prompt + "b" + answer, False)[len(head) :]
    assert "".join(streamed(PIECES, tail, head)) == answer
    assert b"".join(map(PIECES.token_bytes, tail)) == answer.encode()


@seeded
@given(st.text("ab€", max_size=12), st.lists(st.text("ab€", min_size=1, max_size=4), min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_to_be_completed(text, stops):
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert "".join(streamed(BYTES, text.encode(), stops=stops)) == (text[: min(ends)[1]] if ends else text)


@settings(seeded, max_examples=150)
@given(
    st.lists(st.sampled_from([*b"ab<", 256]), max_size=8),
    st.lists(st.sampled_from(["ab", "<|im_start|>", "a<|im_start|>b", "<|im_", "|>a", "b<", "><|"]), min_size=1),
)
def test_a_skipped_special_token_counts_in_stop_strings(tokens, stops):
    """vllm#2123. The reference looks at both texts afresh after each character."""
    characters = [(letter, token != 256) for token in tokens for letter in BYTES.decode([token])]
    shown = [letter if is_shown else "" for letter, is_shown in characters]
    cuts = []
    for end in range(len(characters) + 1):
        spelt = "".join(letter for letter, _ in characters[:end])
        text = "".join(shown[:end])
        cuts += [text.removesuffix(stop) for stop in stops if text.endswith(stop)]
        cuts += ["".join(shown[: end - len(stop)]) for stop in stops if spelt.endswith(stop)]
        if cuts and (end == len(characters) or characters[end - 1][1] or spelt.endswith("|>")):
            break
    assert "".join(streamed(BYTES, tokens, stops=stops)) == min(cuts, key=len, default="".join(shown))


def test_token_bytes_are_exact():
    assert b"".join(map(BYTES.token_bytes, range(257))) == bytes(range(256)) + b"<|im_start|>"


def test_a_special_token_as_a_stop_string_ends_the_request(start, lm):
    choice = start(lm, []).generate("x", logit_bias={256: 100}, stop="<|im_start|>", max_tokens=9).choices[0]
    assert (choice.text, choice.token_ids, choice.stop_string) == ("", [256], "<|im_start|>")


@pytest.mark.parametrize("min_tokens", [0, 5])
def test_a_stop_string_ends_the_request(start, lm, min_tokens):
    engine = start(lm)
    choice = engine.generate("x", logit_bias={65: 100}, stop="AAA", max_tokens=400, min_tokens=min_tokens).choices[0]
    assert (choice.text, choice.finish_reason) == ("AA" if min_tokens else "", "stop")
    assert len(choice.tokens) == max(3, min_tokens)


def test_whole_pieces_give_the_deltas_of_decoding_in_context():
    spellings = [*bytes_to_unicode().values(), "Ġab", "âĤ¬", "aâ", "Ĥ¬b", "ï¿½"]  # " ab", "€", its parts, U+FFFD
    backend = tokenizers.Tokenizer(models.BPE({spelling: n for n, spelling in enumerate(spellings)}, []))
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<end>"])
    backend.add_tokens(["<é think>"])
    quick, in_context = (Tokenizer(backend.to_str(), ()) for _ in range(2))
    in_context._byte_level = False
    generator = random.Random(0)
    choices = [*map(spellings.index, "aâĤ¬ÿ"), *range(256, 264)]
    for _ in range(1000):
        prompt, tokens = (generator.choices(choices, k=length) for length in (3, 8))
        assert streamed(quick, tokens, prompt, ["b€"]) == streamed(in_context, tokens, prompt, ["b€"])
    assert {*quick.pieces.values()} >= {"a", " ab", "€"} and not any(in_context.pieces.values())


@pytest.mark.parametrize("unit", ["\ufffd".encode(), b"\x80", b"\xe2", b"\xf0\x9f"])
def test_a_run_of_replacement_characters_takes_linear_time(unit, monkeypatch):
    tokens = [*unit * 1000, *"é中".encode()]
    decode = BYTES.decode
    decoded = []
    monkeypatch.setattr(BYTES, "decode", lambda ids, *rest: decoded.append(len(ids)) or decode(ids, *rest))
    stream = IncrementalDetokenizer(BYTES, (), (), False)
    assert "".join(stream.push(token, False) for token in tokens) + stream.flush() == decode(tokens)
    assert max(decoded) <= 64


@pytest.mark.parametrize("placeholders", [(), ("<image>",)])
def test_a_tokenizer_that_only_adds_tokens_shares_the_base_s_vocabulary(placeholders, monkeypatch):
    backend = tiny.tokenizer("<image>", words=["ab", "abc"]).backend_tokenizer
    base = Tokenizer(backend.to_str(), placeholders)
    backend.add_special_tokens(["<|a long new token|>"])
    backend.add_tokens([tokenizers.AddedToken("cab", lstrip=True)])
    whole = Tokenizer(backend.to_str(), placeholders)
    parsed = []
    from_str = tokenizers.Tokenizer.from_str
    monkeypatch.setattr(tokenizers.Tokenizer, "from_str", lambda text: parsed.append(text) or from_str(text))
    shared = Tokenizer(backend.to_str(), placeholders, base)
    assert parsed and not any('"abc"' in text for text in parsed)
    assert (shared.describe(), shared.longest_token) == (backend.to_str(), whole.longest_token)
    text = "abc  cab<|a long new token|><image>"
    assert shared.encode(text, False) == whole.encode(text, False) != base.encode(text, False)

    other = tiny.tokenizer("<image>", words=["ba"]).backend_tokenizer
    assert Tokenizer(other.to_str(), placeholders, base).encode("baba", False) == [256, 256]
