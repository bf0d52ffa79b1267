"""Schemas in the forms that zod and pydantic write, and large ones. No model runs."""

import enum
import json
import pathlib
import random
import re
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from polyrank import RequestError
from polyrank.structure import patterns
from polyrank.structure.form import AnswerFormat
from polyrank.structure.options import MOST_OPTIONAL_PROPERTIES, StructuredOutputs, ToolUse
from tests.structure import answers
from tests.structure.test_formats import NOT_JSON, form_of, tool, written

USES = ["response_format", "granite", *NOT_JSON]


def allows(use, schema, strict=True):
    """Returns a function that tells whether an answer may be a value, as a response or as a forced call's arguments."""
    if use == "response_format":
        form = AnswerFormat(StructuredOutputs(json=schema, **({} if strict else {"strict": False})), ToolUse())
    else:
        form = form_of(use, [tool("get", schema, strict=strict)], tool_choice="required")
    answers.compiled(form)
    write = json.dumps if use == "response_format" else lambda value: written(use, value)
    return lambda value: answers.refusal(form, write(value)) is None


def holding(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"], "additionalProperties": False}


def of_type(annotation):
    return pydantic.create_model("Holder", a=(annotation, ...)).model_json_schema()


def string(**keywords):
    return {"type": "string", **keywords}


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}}


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    next: Annotated["Branch | Leaf", Field(discriminator="kind")]


class Colour(enum.StrEnum):
    RED = "red"
    TEAL = "teal"


TAGGED = [holding({"const": "x"}), holding({"enum": ["y", 1]})]
# By name: a schema, values that it allows, and values that it does not.
ENFORCED = {
    "a record": (holding(record(string())), [{"k": 1}], [{"k": "1"}]),
    "a record with listed keys": (of_type(dict[Colour, int]), [{}, {"red": 1, "teal": 2}], [{"blue": 1}]),
    "a union with default tags": (
        of_type(Annotated[Branch | Leaf, Field(discriminator="kind")]),
        [{"kind": "branch", "next": {"kind": "leaf"}}],
        [{}, {"kind": "twig"}, {"kind": "branch"}],
    ),
    "a reference into a union": (
        holding(
            {"type": "array", "prefixItems": [{"oneOf": TAGGED}, {"$ref": "#/properties/a/prefixItems/0/oneOf/1"}]}
        ),
        [[{"a": "x"}, {"a": 1}]],
        [[{"a": "x"}, {"a": "x"}]],
    ),
    "an optional item": (holding({"items": {"anyOf": [{"not": {}}, string()]}, "type": "array"}), [["x"]], [[1]]),
    "draft 7's tuple": (
        holding({"type": "array", "items": [string()], "additionalItems": {"type": "null"}}),
        [["x", None]],
        [[None], ["x", "y"]],
    ),
    "draft 4's bound": (holding({"type": "integer", "minimum": 1, "exclusiveMinimum": True}), [2], [1]),
    "an intersection": (
        holding({"allOf": [{"type": "object", "properties": {name: {"type": "null"}}} for name in "bc"]}),
        [{"b": None, "c": None}],
        [{"c": 1}],
    ),
    "two patterns": (
        holding(string(format="ends_with", allOf=[{"pattern": "^a"}, {"pattern": "z$"}])),
        ["abz"],
        ["ab", "bz"],
    ),
    "an email's look-aheads": (
        holding(string(format="email", pattern=r"^(?!\.)(?!.*\.\.)[\w.]+@([a-z]+\.)+[a-z]{2,}$")),
        ["a.b@c.de"],
        [".a@c.de", "a..b@c.de", "a@c"],
    ),
    "a password's look-aheads": (holding(string(pattern=r"^(?=.*[A-Z])(?=.*\d).{4,}$")), ["ab1C"], ["ab1c", "A1"]),
    "JavaScript's dialect": (holding(string(pattern=r"^{[^[\]]\>[^]?}$")), ["{a>b}"], ["{[>}"]),
    "zod's own format": (holding(string(format="cuid2", pattern="^[0-9a-z]+$")), ["a1"], ["A"]),
    "a URL": (of_type(pydantic.HttpUrl), ["https://example.com/a?b=1"], ["example"]),
    "an address": (of_type(pydantic.IPvAnyAddress), ["10.0.0.1", "fe80::1"], ["10.0.0.256", "1::2::3"]),
    "a UUID's version": (
        of_type(pydantic.UUID4),
        ["00000000-0000-4000-8000-000000000000"],
        ["00000000-0000-1000-8000-000000000000"],
    ),
    "a double's bounds": (holding({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}), [-2.5], ["x"]),
    "a leap day": (holding(string(format="date")), ["2024-02-29"], ["2023-02-29"]),
    "base64": (holding(string(contentEncoding="base64")), ["YQ=="], ["YQ"]),
    "a path": (of_type(pathlib.Path), ["/a b"], []),
    "a deprecated field": (holding({"type": "integer", "deprecated": True}), [1], ["x"]),
}


@pytest.mark.parametrize("name", ENFORCED)
def test_a_schema_is_enforced_in_every_use(name):
    """email-mcp#58, club-3090#45"""
    schema, valid, invalid = ENFORCED[name]
    before = json.dumps(schema)
    for use, strict in [*((use, True) for use in USES), ("granite", False)]:
        is_allowed = allows(use, schema, strict)
        assert [value for value in valid + invalid if is_allowed({"a": value})] == valid, use
    assert json.dumps(schema) == before


@pytest.mark.parametrize("names", [string(pattern=r"^x\d$"), string(minLength=2)])
def test_a_condition_on_keys_holds_in_json_and_is_named_elsewhere(names):
    schema = holding(record(names))
    is_allowed = allows("response_format", schema)
    assert [is_allowed({"a": {key: 1}}) for key in ("x1", "y")] == [True, False]
    with pytest.raises(RequestError, match="patternProperties"):
        allows("gemma", schema)
    assert allows("gemma", schema, strict=False)({"a": {"x1": 1}})


UNENFORCEABLE = {
    "uniqueItems": (of_type(set[int]), [1, 1]),
    "oneOf": (holding({"oneOf": [string(minLength=2), string(maxLength=3)]}), "ab"),
    "multipleOf": (holding({"type": "number", "multipleOf": 0.07}), 1),
    "zoneinfo": (holding(string(format="zoneinfo")), "Nowhere"),
    "backreferences": (holding(string(pattern=r"^(a|b)\1$", maxLength=2)), "ab"),
    "look-around": (holding(string(pattern="^a(?!b).$")), "ab"),
}


@pytest.mark.parametrize("cause", UNENFORCEABLE)
def test_what_cannot_be_enforced_is_named_if_strict_and_otherwise_ignored(cause):
    schema, value = UNENFORCEABLE[cause]
    for use in USES:
        with pytest.raises(RequestError, match=cause):
            allows(use, schema)
        is_allowed = allows(use, schema, strict=False)
        assert is_allowed({"a": value}) and not is_allowed({})


@pytest.mark.parametrize(
    "members",
    [
        [{"type": "integer"}, {"type": "number"}],
        [{"const": 1}, {"enum": [1.0, 2]}],
        [{"type": "object", "properties": {"a": {"const": tag}}} for tag in "xy"],
        [{"properties": {"a": {"const": tag}}, "required": ["a"]} for tag in "xy"],
    ],
)
def test_a_union_whose_members_overlap_is_not_taken_for_any_of(members):
    schema = {"oneOf": [{"$ref": "#/$defs/0"}, {"$ref": "#/$defs/1"}], "$defs": dict(zip("01", members, strict=True))}
    with pytest.raises(RequestError, match="oneOf"):
        allows("response_format", schema)


@pytest.mark.parametrize("ahead", [r"!\.", r"!.*\.\.", "!.*a{2}", "!.*b", "![.a]*$", "!$", "=a|.*b$", "=.{2,3}$"])
def test_a_look_ahead_s_conditions_match_the_same_texts(ahead):
    pattern = f"^(?{ahead})[ab.]*$"
    conditions = patterns.conditions(pattern)
    assert len(conditions) == 2
    conditions = [condition.replace("[^[.a]]", "[^.a]") for condition in conditions]  # Python cannot nest classes
    rng = random.Random(ahead)
    for _ in range(200):
        text = "".join(rng.choices("ab.", k=rng.randint(0, 5)))
        assert all(re.search(condition, text) for condition in conditions) == bool(re.search(pattern, text)), text


def test_a_large_choice():
    texts = [f"label {number}" for number in range(2000)]
    form = AnswerFormat(StructuredOutputs(choice=texts), ToolUse())
    assert [answers.refusal(form, text) for text in ("label 1999", "label 1", "label 2000")] == [
        None,
        None,
        "label 2000",
    ]


@pytest.mark.parametrize("use", USES)
def test_optional_properties_up_to_the_limit(use):
    def schema(count):
        properties = {f"p{number:04}": {"type": "integer"} for number in range(count)}
        return {"type": "object", "properties": properties, "additionalProperties": False}

    is_allowed = allows(use, schema(MOST_OPTIONAL_PROPERTIES))
    assert is_allowed({"p0000": 1, "p0001": 2, "p0499": 3}) and not is_allowed({"p0000": 1, "q": 2})
    with pytest.raises(RequestError, match=f"limit of {MOST_OPTIONAL_PROPERTIES:,} optional properties"):
        allows(use, schema(MOST_OPTIONAL_PROPERTIES + 1))


def test_a_small_schema_cannot_be_rewritten_to_a_huge_one():
    names = {"enum": [f"{number:0100}" for number in range(500)]}
    records = {"anyOf": [record({"$ref": "#/$defs/names"}) for _ in range(100)], "$defs": {"names": names}}
    addresses = {"anyOf": [string(format="ipvanyinterface") for _ in range(5000)]}
    for schema in records, addresses:
        with pytest.raises(RequestError, match="expand to more than"):
            allows("response_format", schema)
