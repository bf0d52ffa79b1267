"""JSON that is read and written in pieces is the same as if it were done at once."""

import json
import sys

import pytest
from hypothesis import example, given, settings, strategies
from pydantic_core import from_json, to_json

from polyrank.errors import RequestError
from polyrank.server import json_pieces, long_strings

TEXTS = strategies.text('a,:"\\[]{}\n é中😀', max_size=40)
SCALARS = strategies.none() | strategies.booleans() | strategies.integers(-99, 10**9) | strategies.just(-1.5e-7) | TEXTS
VALUES = strategies.recursive(
    SCALARS, lambda inner: strategies.lists(inner) | strategies.dictionaries(TEXTS, inner), max_leaves=25
)
QUICK = settings(max_examples=150, deadline=None, derandomize=True, database=None)


@pytest.fixture(autouse=True, scope="module")
def small_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_pieces, "PIECE_BYTES", 24)
        patch.setattr(json_pieces, "_PIECE_VALUES", 3)
        patch.setattr(json_pieces, "_MOST_JOINED", 2)
        yield


def outcome(parse, text):
    try:
        return repr(parse(text))
    except ValueError:
        return "refused"


@QUICK
@given(VALUES, strategies.booleans(), strategies.sampled_from([None, 30]), strategies.randoms())
def test_parsing_agrees_with_the_native_parser_even_on_damaged_text(value, ensure_ascii, indent, luck):
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent).encode()
    assert repr(json_pieces.parse(text)) == repr(value)
    for _ in range(4):
        at = luck.randrange(len(text))
        damaged = text[:at] + luck.choice([b"", b",", b'"', b"\\", b"]", b"\xff", b"\\ud83d"]) + text[at + 1 :]
        assert outcome(json_pieces.parse, damaged) == outcome(from_json, damaged), damaged


@pytest.mark.parametrize("text", [b"[,1,2]", b"[1,,2]", b"[1,]", b'{"a":1,}', b"[" * 999, b"1 2", b"", b'"a'])
def test_what_is_not_json_is_refused(text):
    assert outcome(json_pieces.parse, text) == "refused"


def test_an_object_is_refused_as_soon_as_it_has_too_many_keys(monkeypatch):
    monkeypatch.setattr(json_pieces, "MOST_MEMBERS", 50)
    largest = dict.fromkeys(map(str, range(50)))
    assert json_pieces.parse(to_json([largest] * 51)) == [largest] * 51
    unfinished = to_json({"all": largest | {"one more": 1}})[:-2] + b", ?"
    with pytest.raises(RequestError, match="more than 50 keys"):
        json_pieces.parse(unfinished)


@QUICK
@given(VALUES)
@example({"text": '😀"\n' * 40, "empty": [[], {}, (), ""], "pairs": [(1, 2)] * 9})
def test_writing_agrees_with_the_native_writer(value):
    assert b"".join(json_pieces.write(value)) == to_json(value)
    assert b"".join(json_pieces.write({"lazy": iter([value, value]), "none": iter(())})) == to_json(
        {"lazy": [value, value], "none": []}
    )


def test_no_native_call_gets_more_than_a_piece(monkeypatch):
    value = {"ids": [[7] * 999], "text": "é\n" * 999, "keys": dict.fromkeys(map(str, range(999)))}
    sizes = []
    monkeypatch.setattr(json_pieces, "from_json", lambda text: sizes.append(len(text)) or from_json(text))
    pieces = list(json_pieces.write(value))
    assert json_pieces.parse(b"".join(pieces)) == value
    assert max(sizes) <= 2 + json_pieces.PIECE_BYTES
    assert max(map(len, pieces)) <= 2 * json_pieces.PIECE_BYTES


@pytest.mark.parametrize("last", "aé中😀")
def test_a_long_string_is_filled_in_pieces_and_is_like_any_other(monkeypatch, last):
    copy = long_strings._copy_characters
    lengths = []
    monkeypatch.setattr(long_strings, "_copy_characters", lambda *call: lengths.append(call[-1]) or copy(*call))
    expected = "a" * 999 + last
    text = json_pieces.parse(json.dumps(expected).encode())
    assert sum(lengths) == 1000 and max(lengths) <= json_pieces.PIECE_BYTES
    assert {text: 1}[expected] and sys.getsizeof(text) == sys.getsizeof(expected)
    assert sys.getrefcount(text) == sys.getrefcount(expected)
