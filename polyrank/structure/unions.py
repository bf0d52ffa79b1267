"""Tells whether a `oneOf` is as good as an `anyOf`, which is all that a grammar can enforce.

It is if no value can satisfy two of its members, as in a discriminated union.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from polyrank.structure.schema import TYPES, Budget, follow, types_of

Json = dict[str, Any]
Constants = frozenset[str | float | None]


@dataclass(frozen=True)
class _Outline:
    """Some of what a schema demands of a value."""

    types: frozenset[str] = frozenset(TYPES)
    values: Constants | None = None  # if it lists the only ones
    tags: tuple[tuple[str, Constants], ...] = ()  # the properties that list theirs
    required: frozenset[str] = frozenset()

    def excludes(self, other: "_Outline") -> bool:
        shared = self.types & other.types
        if not shared or (self.values and other.values and self.values.isdisjoint(other.values)):
            return True
        theirs = dict(other.tags)
        return shared == {"object"} and any(
            name in theirs and values.isdisjoint(theirs[name]) and (name in self.required or name in other.required)
            for name, values in self.tags
        )


class Unions:
    def __init__(self, root: Json, budget: Budget) -> None:
        self._root = root
        self._budget = budget
        # The members that must be made to require a property. pydantic does not list a tag that has a default as
        # required, though it needs the tag to choose a member.
        self.tags: list[tuple[Json, str]] = []

    def is_exclusive(self, union: Json) -> bool:
        """Returns whether no value satisfies two members of a schema's `oneOf`, once they require their `tags`."""
        if not isinstance(union["oneOf"], list):
            return False
        discriminator = union.get("discriminator")
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        earlier: list[_Outline] = []
        tagged = []
        for member in union["oneOf"]:
            outlines = []
            for leaf in self._leaves(member):
                is_tagged = isinstance(tag, str) and tag in _properties(leaf)
                tagged += [(leaf, str(tag))] if is_tagged else []
                outline = self._outline(leaf, [tag] if is_tagged else [])
                for _ in range(1 + len(outline.tags) // 8):
                    self._budget.spend(earlier)
                if not all(map(outline.excludes, earlier)):
                    return False
                outlines.append(outline)
            earlier += outlines
        self.tags += tagged
        return True

    def _leaves(self, schema: Any) -> Iterator[Json]:
        """Yields schemas that are not unions, and that together allow all that this one does."""
        schema = follow(self._root, schema, self._budget)
        if not isinstance(schema, dict):
            yield from [] if schema is False else [{}]
            return
        members = schema.get("oneOf", schema.get("anyOf"))
        if isinstance(members, list) and not schema.keys() & {"properties", "$ref", "$id"}:
            for member in members:
                yield from self._leaves(member)
        else:
            yield schema

    def _outline(self, schema: Json, also_required: list[Any]) -> _Outline:
        # Before the draft of 2019, the keywords beside a $ref do not count. An $id changes where references lead.
        if "$ref" in schema or "$id" in schema:
            return _Outline()
        required = schema.get("required")
        names = [*(required if isinstance(required, list) else ()), *also_required]
        self._budget.spend(names)
        tags = ((name, self._values(declared)) for name, declared in _properties(schema).items())
        return _Outline(
            types=frozenset(types_of(schema) if isinstance(schema.get("type"), str | list) else TYPES),
            values=self._values(schema),
            tags=tuple((name, values) for name, values in tags if values is not None),
            required=frozenset(name for name in names if isinstance(name, str)),
        )

    def _values(self, schema: Any) -> Constants | None:
        schema = follow(self._root, schema, self._budget)
        if not isinstance(schema, dict) or "$ref" in schema:
            return None
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        self._budget.spend(listed)
        if not isinstance(listed, list) or any(isinstance(value, list | dict) for value in listed):
            return None
        # In JSON 1 and 1.0 are the same value, but 1 and true are not.
        return frozenset(json.dumps(value) if isinstance(value, str | bool) else value for value in listed)


def _properties(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}
