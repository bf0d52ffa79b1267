"""The XML calls of Qwen3.5 and Qwen3-Coder, in which every tag and value is on a line of its own.

A call is `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`.
"""

import re
from collections.abc import Sequence

from polyrank.structure.formats.base import Call
from polyrank.structure.formats.xml_calls import NAME, XmlCalls, XmlGrammar, value_text
from polyrank.structure.lark import GrammarBuilder, literal, regex
from polyrank.structure.options import ToolUse

_VALUE_END = "</parameter>\n"  # with its line break, so that a string may mention the tag


class QwenXmlCalls(XmlCalls):
    head = re.compile(r"<function=([^>]+)>\n")
    tag = re.compile(rf"<parameter=({NAME})>\n|</function>")
    value_ends = (f"\n{_VALUE_END}", _VALUE_END)

    def grammar(self, builder: GrammarBuilder, use: ToolUse) -> str:
        calls = []
        for function in use.callable:
            head = literal(f"<function={function.name}>\n")
            calls.append(f"{head} {_Grammar(builder, function, use.forced).arguments()}")
        call = builder.rule(f'"\\n" ({" | ".join(calls)}) "</function>\\n" {builder.marker(self.closer)}')
        # Templates differ on the line break after a call. One that had to lead to another call would force that call.
        line = f'{call} "\\n"?'
        return f"{line} ({builder.marker(self.opener)} {line})*" if use.several else line

    def write(self, calls: Sequence[Call]) -> str:
        lines = []
        for name, arguments in calls:
            lines += [self.opener, f"<function={name}>"]
            for key, value in arguments.items():
                lines += [f"<parameter={key}>", value_text(value), "</parameter>"]
            lines += ["</function>", self.closer]
        return "\n".join(lines)


class _Grammar(XmlGrammar):
    value_end = _VALUE_END
    before_end = "\n"
    line_breaks_in_strings = False  # within an object or array, so that they cannot hold the value's end

    def _tag(self, name: str) -> str:
        return literal(f"<parameter={name}>\n")

    def _other_tag(self, names: Sequence[str]) -> str:
        return self._except(regex(rf"<parameter={NAME}>\n"), [f"<parameter={name}>\n" for name in names])


QWEN_XML = QwenXmlCalls()
