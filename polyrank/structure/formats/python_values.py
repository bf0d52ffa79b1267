"""Values that are written as Python's literals or as JSON, in any mixture."""

import re
from collections.abc import Sequence

from pydantic_core import from_json

from polyrank.structure.formats.value_grammar import WORDS, MemberSyntax, ValueGrammar
from polyrank.structure.lark import one_of, regex
from polyrank.structure.reader import json_characters
from polyrank.structure.schema import Alternative

QUOTES = ("'", '"')
ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[^ux\n])"

# The escapes that a model may write. Half of a surrogate pair is not among them, since no prompt could hold it.
_HEX = "[0-9a-fA-F]"
_CODE_POINT = rf"[0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_VALID_ESCAPE = rf"\\(u({_CODE_POINT})|x{_HEX}{{2}}|[^ux\n])"
_STRING_KEYWORDS = ("type", "minLength", "maxLength", "format")
_STRING_PIECE = re.compile(rf"{ESCAPE}|[^\\]+|\\")
# Its repeat is not possessive: Python before 3.11.5 gets that wrong here. It never backtracks, as the end is optional.
_STRING_OR_WORD = re.compile(r"""(['"])((?:(?!\1)[^\\]|\\.)*)(\1?)|True|False|None""", re.DOTALL)


def string_as_json(characters: str) -> str:
    """Translates the characters between a Python string's quotes to those between a JSON string's."""

    def translate(found: re.Match[str]) -> str:
        piece = found[0]
        if piece == "\\'":
            return "'"
        if piece.startswith("\\x"):
            return f"\\u00{piece[2:]}"
        return piece if re.match(r'\\["\\/bfnrtu]', piece) else json_characters(piece)

    return _STRING_PIECE.sub(translate, characters)


def value_as_json(text: str) -> str | None:
    """Returns a whole value as JSON, or None if the text is no value."""

    def translate(found: re.Match[str]) -> str:
        return f'"{string_as_json(found[2])}"' if found[3] else WORDS.get(found[0], found[0])

    translated = _STRING_OR_WORD.sub(translate, text.strip())
    try:
        from_json(translated, allow_inf_nan=False)
    except ValueError:
        return None
    return translated


def _spellings(text: str) -> list[str]:
    characters = json_characters(text)
    return [f'"{characters}"', "'" + characters.replace('\\"', '"').replace("'", "\\'") + "'"]


class PythonGrammar(ValueGrammar):
    line_breaks_in_strings = True

    def _string(self, schema: Alternative) -> str:
        if "enum" in schema:
            return self._builder.terminal(one_of(*(spelt for text in schema["enum"] for spelt in _spellings(text))))
        characters = self._characters(schema)
        banned = "\\\\" if self.line_breaks_in_strings else "\\\\\\n"
        if characters == "TEXT":
            quoted = [regex(f"{quote}([^{quote}{banned}]|{_VALID_ESCAPE})*{quote}") for quote in QUOTES]
            return self._builder.terminal(" | ".join(quoted))
        # An escape would hide a character from the schema's conditions, so only the JSON form may have them.
        plain = regex(f"[^'{banned}]*")
        single_quoted = self._builder.terminal(f'"\'" ({characters} & {plain}) "\'"')
        as_json = {name: schema[name] for name in _STRING_KEYWORDS if name in schema}
        if "patterns" in schema:
            as_json["allOf"] = [{"pattern": pattern} for pattern in schema["patterns"]]
        return f"({single_quoted} | {self._json(as_json)})"

    def _member_syntax(self) -> MemberSyntax:
        return MemberSyntax(key=self._key, other_key=self._other_key, value=self._value)

    def _key(self, name: str) -> str:
        return f'{one_of(*_spellings(name))} ":" " "?'

    def _other_key(self, names: Sequence[str]) -> str:
        # Beside names that the schema has, an escape could spell one of those.
        key = regex(r"""'[^'\\\n]*'|"[^"\\\n]*["]""") if names else self._string({})
        return f'{self._except(key, [quote + name + quote for name in names for quote in QUOTES])} ":" " "?'
