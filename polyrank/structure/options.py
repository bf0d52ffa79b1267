"""The request options that shape an answer: structured outputs and tools."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

MOST_GRAMMAR_CHARACTERS = 1 << 20
MOST_OPTIONAL_PROPERTIES = 512  # of one object; the parser's time for a token grows with their square
MOST_TOOLS = 256
NAME_PATTERN = r"^[a-zA-Z0-9_.:-]{1,128}$"  # of a function
MOST_EARLIER_CALLS = 4096  # some templates take quadratic time in them

ToolParserName = Literal[
    "hermes", "llama3_json", "phi4_mini_json", "granite", "granite4", "mistral", "qwen3_xml", "qwen3_coder", "gemma4",
    "openai", "lfm2", "glm45", "glm47",
]  # fmt: skip
ReasoningParserName = Literal[
    "auto", "none", "qwen3", "deepseek_r1", "mistral", "gemma4", "openai_gptoss", "glm45", "glm47"
]

_Source = Annotated[str, Field(max_length=MOST_GRAMMAR_CHARACTERS)]


class _Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True)


class StructuredOutputs(_Options):
    """A constraint on the answer, with vLLM's fields.

    Set exactly one of `json`, `json_object`, `regex`, `choice` and `grammar`.
    """

    json_schema: dict[str, Any] | _Source | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: _Source | None = None
    choice: Annotated[list[str], Field(min_length=1, max_length=1 << 16, fail_fast=True)] | None = None
    grammar: _Source | None = None  # Lark or GBNF
    disable_any_whitespace: bool = False
    strict: bool = True  # otherwise a schema's keywords that cannot be enforced are ignored

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = self.json_schema, self.json_object or None, self.regex, self.choice, self.grammar
        if sum(kind is not None for kind in kinds) != 1:
            raise ValueError("set exactly one of json, json_object, regex, choice and grammar")
        return self


class Named(_Options):
    name: str = Field(pattern=NAME_PATTERN)


class Function(Named):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Options):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(_Options):
    type: Literal["function"] = "function"
    function: Named


class ToolSubset(_Options):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=MOST_TOOLS, fail_fast=True)


class AllowedTools(_Options):
    """Limits the calls to some of the tools. The prompt still has them all, so its cached prefix stays valid."""

    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


ToolChoice = Literal["none", "auto", "required"] | NamedTool | AllowedTools


class ToolUse(_Options):
    tools: list[Tool] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _choice_is_possible(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("tools has two functions of one name")
        if (self.forced and not self.callable) or not (self._chosen_names or set()).issubset(names):
            raise ValueError("tool_choice asks for a function that is not among the tools")
        return self

    @property
    def forced(self) -> bool:
        if isinstance(self.tool_choice, AllowedTools):
            return self.tool_choice.allowed_tools.mode == "required"
        return self.tool_choice not in ("none", "auto")

    @property
    def _chosen_names(self) -> set[str] | None:
        """The functions that `tool_choice` names, or None if it allows any."""
        if isinstance(self.tool_choice, AllowedTools):
            return {tool.function.name for tool in self.tool_choice.allowed_tools.tools}
        if isinstance(self.tool_choice, NamedTool):
            return {self.tool_choice.function.name}
        return set() if self.tool_choice == "none" else None

    @property
    def callable(self) -> list[Function]:
        chosen = self._chosen_names
        return [tool.function for tool in self.tools if chosen is None or tool.function.name in chosen]

    @property
    def several(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool)
