"""Reads a function's JSON schema, for the formats whose arguments are not JSON. llguidance reads it for the others."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from polyrank.cancellation import checkpoint
from polyrank.errors import RequestError

Alternative = dict[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "object", "array")
_MOST_STEPS = 100_000
_ENTRIES_IN_A_STEP = 32  # of a list, an object or a text in a schema

_SHAPES: dict[str, Any] = {
    "$ref": str, "anyOf": list, "oneOf": list, "allOf": list, "type": str | list, "enum": list, "const": object,
    "properties": dict, "required": list, "additionalProperties": dict | bool,
    "items": dict | bool, "prefixItems": list, "minItems": int, "maxItems": int,
    "minLength": int, "maxLength": int, "pattern": str, "format": str,
    "minimum": int | float, "maximum": int | float, "exclusiveMinimum": int | float, "exclusiveMaximum": int | float,
    "multipleOf": int | float,
}  # fmt: skip
_UNENFORCED = frozenset({
    "not", "if", "oneOf", "$dynamicRef", "$recursiveRef", "patternProperties", "propertyNames", "minProperties",
    "maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties", "uniqueItems",
    "contains", "unevaluatedItems",
})  # fmt: skip
_PYTHON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object", list: "array"}


def types_of(schema: dict[str, Any]) -> list[str]:
    """Returns the types that a schema allows. An integer is a number too."""
    stated = schema.get("type", TYPES)
    names = [stated] if isinstance(stated, str) else list(stated)
    return [name for name in TYPES if name in names or (name == "integer" and "number" in names)]


def _exactly(value: Any) -> Alternative:
    if isinstance(value, dict):
        properties = {name: {"const": member} for name, member in value.items()}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "minItems": len(value), "maxItems": len(value)}
    return {"type": _PYTHON_TYPES.get(type(value), "null"), "enum": [value]}


class Budget:
    """Bounds the work on one request's schemas, since references can make a short one expand without limit."""

    def __init__(self, field: str = "tools") -> None:
        self._field = field
        self._steps = 0

    def spend(self, *values: Any) -> None:
        """Counts one step, and more for long lists and objects among the values that it handles."""
        self._count(sum(len(value) for value in values if isinstance(value, list | dict)))

    def spend_on_text(self, text: str) -> None:
        """Counts a text that is copied into a schema."""
        self._count(len(text))

    def _count(self, entries: int) -> None:
        checkpoint()
        self._steps += 1 + entries // _ENTRIES_IN_A_STEP
        if self._steps > _MOST_STEPS:
            raise RequestError(f"The schemas expand to more than {_MOST_STEPS:,} parts", self._field)


def resolve(root: Any, reference: str) -> Any:
    """Returns the part of a schema that a `$ref` leads to."""
    target = root
    if not re.match("#(/|$)", reference):
        raise ValueError(f"the reference {reference} is no path within the schema")
    try:
        for step in unquote(reference).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"the reference {reference} leads nowhere") from error
    return target


def follow(root: Any, schema: Any, budget: Budget) -> Any:
    """Returns what a schema stands for if it is only a reference that can be resolved, and otherwise the schema."""
    budget.spend()
    while isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
        budget.spend()
        if any(name != "$ref" and (name in _SHAPES or name in _UNENFORCED or name == "$id") for name in schema):
            break
        try:
            schema = resolve(root, schema["$ref"])
        except ValueError:
            break
    return schema


def _in_today_s_draft(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns a schema without the earlier drafts' forms for tuples and exclusive bounds, which zod still writes."""
    schema = dict(schema)
    after_tuple = schema.pop("additionalItems", True)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = after_tuple
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    return schema


class Schema:
    """One function's schema.

    What cannot be enforced raises a ValueError if it is `strict`, and is ignored otherwise.
    """

    def __init__(self, root: dict[str, Any], strict: bool, budget: Budget) -> None:
        self.root = root
        self.strict = strict
        self._budget = budget

    def cannot_enforce(self, what: str) -> None:
        if self.strict:
            raise ValueError(f"{what} cannot be enforced in this model's format for tool calls")

    def alternatives(self, schema: Any) -> list[Alternative]:
        """Returns schemas of one type each, without references or combinations, whose union is this part of the root.

        Constants come as an `enum` of scalars, or as an object or array that allows nothing else. A string has a list
        of `patterns`.
        """
        return [alternative for plain in self._expand([schema], {}) for alternative in self._by_type(plain)]

    def _expand(self, parts: list[Any], merged: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yields each way to satisfy both `merged` and all of `parts`."""
        self._budget.spend(parts, *merged.values())
        if not parts:
            yield merged
            return
        first, *rest = parts
        if first is False:
            return
        keywords = self._keywords(first)
        if "$ref" in keywords:
            rest.append(resolve(self.root, keywords.pop("$ref")))
        if "const" in keywords:
            rest.append({"enum": [keywords.pop("const")]})
        if "oneOf" in keywords:
            rest.append({"anyOf": keywords.pop("oneOf")})
        rest += keywords.pop("allOf", [])
        options = keywords.pop("anyOf", [True])
        merged = self._merge(merged, keywords)
        for option in options:
            yield from self._expand(rest if option is True else [option, *rest], merged)

    def _keywords(self, schema: Any) -> dict[str, Any]:
        """Returns the keywords that constrain a value, each with a value of the right shape."""
        if not isinstance(schema, dict):
            if schema is not True:
                self.cannot_enforce(f"the schema {schema!r}")
            return {}
        self._budget.spend(schema, *schema.values())
        keywords = {}
        for name, value in _in_today_s_draft(schema).items():
            if name in _UNENFORCED and (name, value) != ("uniqueItems", False):
                self.cannot_enforce(name)
            if name not in _SHAPES:
                continue
            stated_types = value if isinstance(value, list) else [value]
            if isinstance(value, _SHAPES[name]) and (name != "type" or all(kind in TYPES for kind in stated_types)):
                keywords[name] = value
            else:
                self.cannot_enforce(f"{name}: {value!r}")
        if "patternProperties" in schema:  # it is ignored, so its properties must pass as additional ones
            keywords.pop("additionalProperties", None)
        if "pattern" in keywords:
            keywords["patterns"] = [keywords.pop("pattern")]
        return keywords

    def _merge(self, first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
        merged = second | first
        for name in first.keys() & second.keys():
            if name == "type":
                merged[name] = [kind for kind in types_of(first) if kind in types_of(second)]
            elif name in ("required", "patterns"):
                merged[name] = first[name] + second[name]
            elif name == "enum":
                allowed = set(map(repr, second[name]))
                merged[name] = [value for value in first[name] if repr(value) in allowed]
            elif name.startswith(("min", "exclusiveMin")):
                merged[name] = max(first[name], second[name])
            elif name.startswith(("max", "exclusiveMax")):
                merged[name] = min(first[name], second[name])
            elif name == "properties":
                merged[name] = first[name] | second[name] | first[name]
                for key in first[name].keys() & second[name].keys():
                    if first[name][key] != second[name][key]:
                        self.cannot_enforce(f"a combination of schemas that each have the property {key}")
            elif first[name] != second[name]:
                self.cannot_enforce(f"a combination of schemas that each have {name}")
        for closing, opening in ("additionalProperties", "properties"), ("items", "prefixItems"):
            if any(
                part.get(closing, True) is not True and part.get(opening) != merged.get(opening)
                for part in (first, second)
            ):
                self.cannot_enforce(f"{closing} in a combination of schemas")
        return merged

    @staticmethod
    def _by_type(schema: dict[str, Any]) -> list[Alternative]:
        types = types_of(schema)
        if "enum" not in schema:
            return [schema | {"type": kind} for kind in types if kind != "integer" or "number" not in types]
        strings = [value for value in schema["enum"] if isinstance(value, str)]
        others = [_exactly(value) for value in schema["enum"] if not isinstance(value, str)]
        listed = [{"type": "string", "enum": strings}, *others] if strings else others
        return [alternative for alternative in listed if alternative["type"] in types]
