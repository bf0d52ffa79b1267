"""Turns a schema's `pattern` and `format` into regular expressions that llguidance can follow.

Schemas are written in JavaScript's dialect or Python's. llguidance reads Rust's, which has no look-around.
"""

import re
from collections.abc import Iterator

from polyrank.cancellation import checked

_CLASS = r"\[\^?\]?(?:\\.|[^\]\\])*+\]"
# An escape, a class, a count or a character.
_PIECE = re.compile(rf"\\[pPux]\{{[\w=]*\}}|\\.|{_CLASS}?|\{{(?:\d++,?\d*+|,\d++)\}}|.", re.DOTALL)
_ONE = rf"{_CLASS}|\\[^\w]|\\[dDsSwWnrt]|[^\\()\[\]{{}}|*+?^$.]"  # an expression for one character
_RESPELT = {"{": r"\{", "}": r"\}", r"\<": "<", r"\>": ">", r"\0": r"\x00", r"\Z": "$"}
_MOST_LOOK_AHEADS = 8
_LONGEST_RESPELT = 1 << 14  # Python's `re` holds the GIL while it reads a pattern

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_PERIOD = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_EMAIL = r"[\w%+-]+(\.[\w%+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*"
_URI_NAME = r"([\w.~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})"  # one character of it
_URI_CHARACTER = f"({_URI_NAME}|[/?])"
_URI_HOST = r"//([\w.~:-]+@)?[\w.~-]*(:\d*)?"
_URI_QUERY = rf"(\?{_URI_CHARACTER}*)?(#{_URI_CHARACTER}*)?"
_URI_PATH = rf"({_URI_HOST}(/{_URI_NAME}*)*|/?({_URI_NAME}+(/{_URI_NAME}*)*)?)"
_URI = rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_PATH}{_URI_QUERY}"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_IPV4_PREFIX = r"/(3[0-2]|[12]?\d)"
_IPV6_PREFIX = r"/(12[0-8]|1[01]\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"


def _groups(fewest: int, most: int) -> str:
    """Returns the expression for some of an IPv6 address's groups."""
    groups = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(0, fewest - 1)},{most - 1}}}" if most else ""
    return f"({groups})?" if groups and not fewest else groups


def _base64(letters: str) -> str:
    return f"([{letters}]{{4}})*([{letters}]{{2}}==|[{letters}]{{3}}=)?"


_IPV6 = "(" + "|".join([_groups(8, 8), *(f"{_groups(left, left)}::{_groups(0, 7 - left)}" for left in range(8))]) + ")"

# JSON Schema's formats that llguidance has too. These expressions serve the arguments that are not JSON.
STANDARD_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_PERIOD})?|{_PERIOD}|\d+W)",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "email": _EMAIL,
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
}
# Those that llguidance lacks, most of them pydantic's.
OTHER_FORMATS = {
    **{
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for version in range(1, 9)
    },
    "base64": _base64("A-Za-z0-9+/"),
    "byte": _base64("A-Za-z0-9+/"),
    "base64url": _base64("A-Za-z0-9_-"),
    "fraction": r"-?\d+(\.\d+|/[1-9]\d*)?",
    "idn-email": _EMAIL,
    "name-email": rf"\w+( \w+)* <{_EMAIL}>|{_EMAIL}",
    "iri": _URI,
    "url": _URI,
    "multi-host-uri": _URI,
    "uri-reference": rf"{_URI}|(({_URI_HOST}|[\w.~-]+)(/{_URI_NAME}*)*|(/{_URI_NAME}+)*/?){_URI_QUERY}",
    "json-pointer": "(/([^~/]|~[01])*)*",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": f"{_IPV4}({_IPV4_PREFIX})?",
    "ipv6interface": f"{_IPV6}({_IPV6_PREFIX})?",
    "ipvanyinterface": f"{_IPV4}({_IPV4_PREFIX})?|{_IPV6}({_IPV6_PREFIX})?",
}
FREE_FORMATS = ("binary", "password", "path", "file-path", "directory-path")  # any text has them

# Patterns with a look-ahead that `conditions` has no rule for, and the format whose texts they all match.
_KNOWN_PATTERNS = {
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": "duration",
}


def whole(expression: str) -> str:
    """Returns the pattern for the texts that an expression matches from start to end."""
    return f"^(?:{expression})$"


def branches(pattern: str) -> Iterator[list[str]]:
    """Yields the pieces of each of a regular expression's outermost alternatives."""
    depth = 0
    branch: list[str] = []
    for piece in checked(_PIECE.findall(pattern)):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            yield branch
            branch = []
        else:
            branch.append(piece)
    yield branch


def respelt(pattern: str) -> str:
    """Returns a pattern in Rust's dialect, apart from any look-around and back-reference."""
    if len(pattern) > _LONGEST_RESPELT:
        return pattern
    pattern = re.sub(r"(?<!\\)\[\^\](?=[*+?{])", r"[\\s\\S]", pattern)
    return "".join(map(_respelt_piece, checked(_PIECE.findall(pattern))))


def _respelt_piece(piece: str) -> str:
    if piece.startswith("{,"):
        return "{0" + piece[1:]
    if piece.startswith("[") and "&&" not in piece and not re.search(r"\[:\w+:\]", piece):  # those are Rust's own
        return "[" + re.sub(r"\\.|[\[~]", lambda found: _respelt_in_class(found[0]), piece[1:])
    return _RESPELT.get(piece, piece)


def _respelt_in_class(piece: str) -> str:
    return f"\\{piece}" if piece in ("[", "~") else _RESPELT.get(piece, piece)


def conditions(pattern: str) -> list[str]:
    """Returns patterns such that a text which matches all of them matches this one.

    Each look-ahead at the pattern's start becomes a pattern of its own, where there is a rule for it. Any other stays,
    for llguidance to refuse.
    """
    if pattern in _KNOWN_PATTERNS:
        return [whole(STANDARD_FORMATS[_KNOWN_PATTERNS[pattern]])]
    if len(pattern) > _LONGEST_RESPELT:
        return [pattern]
    pattern = respelt(pattern)
    pieces, *other_branches = branches(pattern)
    if other_branches or pieces[:1] != ["^"]:
        return [pattern]
    found: list[str] = []
    start = 1
    while "".join(pieces[start : start + 3]) in ("(?=", "(?!") and len(found) < _MOST_LOOK_AHEADS:
        end = _end_of_group(pieces, start)
        body = "".join(pieces[start + 3 : end - 1]).removeprefix("^")
        condition = _starting_with(body) if pieces[start + 2] == "=" else _not_starting_with(body)
        if condition is None or "".join(pieces[end : end + 1]).startswith(("*", "+", "?", "{")):
            return [pattern]
        found.append(condition)
        start = end
    return ["^" + "".join(pieces[start:]), *found]


def _end_of_group(pieces: list[str], start: int) -> int:
    depth = 0
    for index in checked(range(start, len(pieces))):
        depth += (pieces[index] == "(") - (pieces[index] == ")")
        if not depth:
            return index + 1
    raise ValueError("a pattern has an unclosed group")


def _starting_with(expression: str) -> str:
    return "|".join("^" + "".join(branch) for branch in branches(expression))


def _not_starting_with(expression: str) -> str | None:
    """Returns a pattern for the texts that do not start with a match, if the expression has one of the usual forms."""
    if expression == "$":
        return r"[\s\S]"
    if found := re.fullmatch(_ONE, expression):
        return f"^$|^{_other_than(found[0])}"
    if found := re.fullmatch(rf"({_ONE})\*\$", expression):
        return _other_than(found[1])
    if found := re.fullmatch(rf"\.\*({_ONE})", expression):
        return whole(f"{_other_than(found[1])}*")
    if found := re.fullmatch(rf"\.\*({_ONE})(?:\1|\{{2,?\}})", expression):
        return whole(f"(?:(?:{found[1]})?{_other_than(found[1])})*(?:{found[1]})?")
    return None


def _other_than(character: str) -> str:
    return f"[^{character}]" if character[0] in "[\\" else f"[^{re.escape(character)}]"
