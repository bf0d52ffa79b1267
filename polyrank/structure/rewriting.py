"""Rewrites a JSON schema, as zod and pydantic write them, into the keywords that a grammar can enforce.

Whatever the rewritten schema allows, the original allows. A keyword with no such form stays, so that the grammar's
compiler refuses it by name, or ignores it if the schema is not strict.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from polyrank.structure import patterns
from polyrank.structure.options import MOST_OPTIONAL_PROPERTIES
from polyrank.structure.schema import Budget, follow, resolve
from polyrank.structure.unions import Unions

Json = dict[str, Any]

# The keywords that hold a schema or a list of schemas, and those that hold schemas by name.
_NESTING = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_NAMING = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment", "id"})
_LASTING_REFERENCE = re.compile(r"#(/(\$defs|definitions)/[^/]+)?")  # rewriting moves nothing that these lead to
# zod writes `never` as the `not` of one of these.
_ANYTHING: tuple[Any, ...] = ({}, True, {"$ref": "#/definitions/OpenAiAnyType"})
_IDLE = ("deprecated", "discriminator")  # they constrain nothing, but llguidance trips over them
_LARGEST_BOUND = 9_200_000_000_000_000_000  # llguidance's arithmetic has 64 bits
# llguidance's own dates and times allow February 29 in any year and a 61st second, which pydantic and zod refuse.
_SPELT_FORMATS = patterns.OTHER_FORMATS | {
    name: patterns.STANDARD_FORMATS[name] for name in ("date", "time", "date-time")
}
_STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")


def rewritten(schema: Json, strict: bool, budget: Budget, compiles: Callable[[Json], bool]) -> Json:
    """Returns a schema in enforceable form. The argument is left as it is.

    llguidance refuses some conditions on a string or a number even when it is lenient. Unless the schema is
    `strict`, those are left out, and `compiles` is asked which they are.
    """
    return _Rewriter(schema, strict, budget, compiles).result()


class _Rewriter:
    def __init__(self, root: Json, strict: bool, budget: Budget, compiles: Callable[[Json], bool]) -> None:
        self._root = root
        self._strict = strict
        self._budget = budget
        self._compiles = compiles
        self._unions = Unions(root, budget)
        self._done: dict[int, Any] = {}  # by the original's id
        self._moved: dict[str, str] = {}  # the new reference for each old one
        self._definitions: Json = {}  # those that are added

    def result(self) -> Json:
        result = self._visit(self._root)
        for member, tag in self._unions.tags:
            tagged = self._done.get(id(member))
            if isinstance(tagged, dict):
                _add(tagged, "required", tag)
        if result is False:
            raise ValueError("no value satisfies the schema")
        if self._definitions:
            own = result.get("$defs")
            return {**result, "$defs": (own if isinstance(own, dict) else {}) | self._definitions}
        return dict(result)

    def _visit(self, schema: Any) -> Any:
        self._budget.spend(schema)
        if isinstance(schema, list):
            return list(map(self._visit, schema))
        if not isinstance(schema, dict):
            return schema
        if schema.get("not") in _ANYTHING:
            return False
        if id(schema) not in self._done:
            is_document = schema is not self._root and not str(schema.get("$id", "#")).startswith("#")
            rewrite = self._as_document if is_document else self._rewrite
            self._done[id(schema)] = rewrite(schema)
        return self._done[id(schema)]

    def _as_document(self, schema: Json) -> Json:
        """The references within a schema that has an `$id` start from there."""
        return rewritten(schema, self._strict, self._budget, self._compiles)

    def _rewrite(self, schema: Json) -> Json:
        result = {}
        for name, value in schema.items():
            if name in _NESTING:
                result[name] = self._visit(value)
            elif name in _NAMING and isinstance(value, dict):
                spell = patterns.respelt if name == "patternProperties" else str
                result[name] = {spell(key): self._visit(member) for key, member in value.items()}
            elif name == "$ref" and isinstance(value, str):
                result[name] = self._reference(value)
            elif name not in _IDLE and (name, value) != ("uniqueItems", False):
                result[name] = value
        if "oneOf" in result and self._unions.is_exclusive(schema):
            result = _as_any_of(result)
        if "propertyNames" in result:
            self._name_properties(result)
        if isinstance(result.get("allOf"), list) and not self._strict:
            result["allOf"] = _opened(result["allOf"])
        _check_optional_properties(result)
        self._spell_conditions(result)
        self._fit_numbers(result)
        return result

    def _reference(self, reference: str) -> str:
        """Gives a definition of its own to what a reference leads to, unless it is one already."""
        if _LASTING_REFERENCE.fullmatch(reference) or not reference.startswith("#/"):
            return reference
        if reference not in self._moved:
            try:
                target = resolve(self._root, reference)
            except ValueError:
                return reference  # the compiler refuses it, if it is ever used
            self._budget.spend_on_text(json.dumps(target))
            name, self._moved[reference] = self._new_definition()
            self._definitions[name] = self._visit(target)
        return self._moved[reference]

    def _new_definition(self) -> tuple[str, str]:
        """Returns a name for a definition, and the reference to it."""
        name = f"polyrank-{len(self._definitions)}"
        own = self._root.get("$defs")
        while isinstance(own, dict) and name in own:
            name += "-"
        self._definitions[name] = False
        return name, f"#/$defs/{name}"

    def _name_properties(self, schema: Json) -> None:
        """Replaces `propertyNames`, with which records are written, by `properties` or `patternProperties`."""
        names = follow(self._root, schema["propertyNames"], self._budget)
        if not isinstance(names, dict) or names.get("type", "string") != "string":
            return
        keywords = names.keys() - _ANNOTATIONS - {"type"}
        declared = schema.get("properties", {})
        others = schema.get("additionalProperties", True)
        listed = [names["const"]] if "const" in names else names.get("enum")
        self._budget.spend_on_text(json.dumps(names))
        if not keywords:
            del schema["propertyNames"]
        elif "patternProperties" in schema or not isinstance(declared, dict):
            return
        elif len(keywords) == 1 and isinstance(listed, list):
            if isinstance(others, dict):
                name, reference = self._new_definition()
                self._definitions[name] = others
                others = {"$ref": reference}
            properties = {name: declared.get(name, others) for name in listed if isinstance(name, str)}
            _close(schema, "properties", properties)
        elif not declared and keywords.issubset(_STRING_KEYWORDS):
            pattern = _one_pattern(names)
            if pattern is not None and (self._strict or self._compiles({"type": "string", "pattern": pattern})):
                self._budget.spend_on_text(pattern)
                _close(schema, "patternProperties", {pattern: others})

    def _spell_conditions(self, schema: Json) -> None:
        """Replaces a string's `pattern`, and any `format` that llguidance lacks, by patterns that it can follow."""
        pattern = schema.get("pattern")
        kind = schema.get("format")
        is_own_format = isinstance(kind, str) and kind not in patterns.STANDARD_FORMATS
        found = patterns.conditions(pattern) if isinstance(pattern, str) else []
        if not found and isinstance(kind, str) and kind in _SPELT_FORMATS:
            found = [patterns.whole(_SPELT_FORMATS[kind])]
            del schema["format"]
        elif kind in patterns.FREE_FORMATS or (is_own_format and (found or _has_patterns(schema.get("allOf")))):
            del schema["format"]  # zod gives each format of its own the patterns that define it
        if not found and schema.get("contentEncoding") == "base64" and kind is None:
            found = [patterns.whole(patterns.OTHER_FORMATS["base64"])]
        if not found:
            return
        self._budget.spend_on_text("".join(found))
        schema["pattern"], *more = found
        extra = {"allOf": [{"pattern": condition} for condition in more]} if more else {}
        string = {name: schema[name] for name in _STRING_KEYWORDS if name in schema}
        if not self._strict and not self._compiles({"type": "string", **string, **extra}):
            del schema["pattern"]
        elif extra:
            _add(schema, "allOf", extra)

    def _fit_numbers(self, schema: Json) -> None:
        """Narrows the bounds of a type such as float64 to what llguidance can compute with."""
        for name in "minimum", "exclusiveMinimum":
            if isinstance(schema.get(name), int | float):
                schema[name] = max(schema[name], -_LARGEST_BOUND)
        for name in "maximum", "exclusiveMaximum":
            if isinstance(schema.get(name), int | float):
                schema[name] = min(schema[name], _LARGEST_BOUND)
        step = schema.get("multipleOf")
        if step is not None and not self._strict and not self._compiles({"type": "number", "multipleOf": step}):
            del schema["multipleOf"]


def _has_patterns(parts: Any) -> bool:
    return isinstance(parts, list) and any(isinstance(part, dict) and "pattern" in part for part in parts)


def _add(schema: Json, keyword: str, entry: Any) -> None:
    """Adds an entry to a keyword's list, which may still be the original schema's."""
    earlier = schema.get(keyword, [])
    if not isinstance(earlier, list):
        raise ValueError(f"{keyword} must be an array")
    if entry not in earlier:
        schema[keyword] = [*earlier, entry]


def _as_any_of(schema: Json) -> Json:
    if "anyOf" in schema:
        _add(schema, "allOf", {"anyOf": schema.pop("oneOf")})
    return {"anyOf" if name == "oneOf" else name: value for name, value in schema.items()}


def _close(schema: Json, keyword: str, members: Json) -> None:
    """Gives an object these members, and allows no others."""
    del schema["propertyNames"]
    schema.pop("additionalProperties", None)
    schema[keyword] = members
    schema["additionalProperties"] = False


def _one_pattern(string: Json) -> str | None:
    """Returns the pattern that says all that a string's schema says, if it has only one condition."""
    formats = patterns.STANDARD_FORMATS | patterns.OTHER_FORMATS
    pattern = string.get("pattern")
    kind = string.get("format")
    found = patterns.conditions(pattern) if isinstance(pattern, str) else []
    if not found and isinstance(kind, str) and kind in formats:
        found = [patterns.whole(formats[kind])]
    elif kind is not None and (not found or str(kind) in patterns.STANDARD_FORMATS):
        return None
    if "minLength" in string or "maxLength" in string:
        found.append(patterns.whole(rf"[\s\S]{{{string.get('minLength', 0)},{string.get('maxLength', '')}}}"))
    return found[0] if len(found) == 1 else None


def _opened(parts: list[Any]) -> list[Any]:
    """Lets each object of an intersection have the others' properties. zod closes each, which nothing satisfies."""
    closed = {id(part) for part in parts if isinstance(part, dict) and part.get("additionalProperties") is False}
    if len(closed) < 2:
        return parts
    return [{**part, "additionalProperties": True} if id(part) in closed else part for part in parts]


def _check_optional_properties(schema: Json) -> None:
    properties = schema.get("properties")
    required = schema.get("required")
    if isinstance(properties, dict):
        names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
        if len(properties.keys() - names) > MOST_OPTIONAL_PROPERTIES:
            raise ValueError(f"an object has more than the limit of {MOST_OPTIONAL_PROPERTIES:,} optional properties")
