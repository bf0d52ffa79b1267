"""The tools of a Responses request. The model sees each as a function."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from polyrank.server.fields import Lenient
from polyrank.server.schemas import Items
from polyrank.server.translation import ByType, Json
from polyrank.structure.options import MOST_TOOLS, NAME_PATTERN

Name = Annotated[str, Field(pattern=NAME_PATTERN)]

CUSTOM_ARGUMENT = "input"  # a custom tool's function has only this argument, which holds the text
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
    "additionalProperties": False,
}


def function_name(name: str, namespace: str | None) -> str:
    """Returns the name by which the model knows a tool."""
    return f"{namespace}__{name}" if namespace else name


class FunctionTool(Lenient):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FreeText(Lenient):
    type: Literal["text"]


class CustomTool(Lenient):
    """A tool that takes free text."""

    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: Annotated[FreeText, ByType()] | None = None


class Namespace(Lenient):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, ByType()]] = Field(max_length=MOST_TOOLS)


class Offer(NamedTuple):
    """A tool that the model may call, and the namespace that it is in."""

    tool: FunctionTool | CustomTool
    namespace: Namespace | None = None

    @property
    def function_name(self) -> str:
        return function_name(self.tool.name, self.namespace.name if self.namespace else None)

    def for_chat(self) -> Json:
        tool = self.tool
        function: Json = {"name": self.function_name, "description": tool.description}
        if self.namespace and self.namespace.description and tool is self.namespace.tools[0]:
            function["description"] = f"{self.namespace.description}\n{tool.description or ''}".rstrip()
        if isinstance(tool, CustomTool):
            function |= {"parameters": _CUSTOM_PARAMETERS, "strict": True}
        else:
            function |= {"parameters": tool.parameters, "strict": tool.strict}
        return {"type": "function", "function": function}


def offers_of(tools: list[FunctionTool | CustomTool | Namespace]) -> list[Offer]:
    offers = []
    for tool in tools:
        if isinstance(tool, Namespace):
            offers += [Offer(member, tool) for member in tool.tools]
        else:
            offers.append(Offer(tool))
    return offers


class ChosenTool(Lenient):
    type: Literal["function", "custom"]
    name: Name
    namespace: Name | None = None

    def for_chat(self) -> Json:
        return {"type": "function", "function": {"name": function_name(self.name, self.namespace)}}


class ChosenTools(Lenient):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChosenTool] = Field(max_length=MOST_TOOLS)

    def for_chat(self) -> Json:
        subset = {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": subset}
