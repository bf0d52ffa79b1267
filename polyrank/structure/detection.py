"""Chooses the formats of tool calls and reasoning, from a chat template's source or a parser's name."""

import re

from polyrank.structure.formats import glm, harmony, mistral
from polyrank.structure.formats.base import ToolFormat
from polyrank.structure.formats.gemma4 import GEMMA4, GEMMA4_WITHOUT_THOUGHTS
from polyrank.structure.formats.glm import GLM
from polyrank.structure.formats.harmony import HARMONY, HarmonyCalls
from polyrank.structure.formats.json_calls import FUNCTOOLS, GRANITE, HERMES, LLAMA, PHI
from polyrank.structure.formats.lfm2 import LFM2
from polyrank.structure.formats.mistral import MISTRAL, MISTRAL_LIST
from polyrank.structure.formats.qwen_xml import QWEN_XML
from polyrank.structure.reasoning import GEMMA4_CHANNEL, GLM_THINK, MISTRAL_THINK, THINK_TAGS, ReasoningFormat

Reasoning = ReasoningFormat | HarmonyCalls | None  # Harmony is one format for both

# The names are vLLM's.
TOOL_PARSERS: dict[str, ToolFormat] = {
    "hermes": HERMES,
    "llama3_json": LLAMA,
    "phi4_mini_json": PHI,
    "granite": GRANITE,
    "granite4": HERMES,
    "mistral": MISTRAL,
    "qwen3_xml": QWEN_XML,
    "qwen3_coder": QWEN_XML,
    "gemma4": GEMMA4,
    "openai": HARMONY,
    "lfm2": LFM2,
    "glm45": GLM,
    "glm47": GLM,
}
REASONING_PARSERS: dict[str, Reasoning] = {
    "none": None,
    "qwen3": THINK_TAGS,
    "deepseek_r1": THINK_TAGS,
    "mistral": MISTRAL_THINK,
    "gemma4": GEMMA4_CHANNEL,
    "openai_gptoss": HARMONY,
    "glm45": GLM_THINK,
    "glm47": GLM_THINK,
}
# The templates of MiniMax and others have these beside the markers of a known format.
_OF_UNKNOWN_FORMATS = ("<invoke name=", "<tool_calls>")


def lists_tools_as_phi(template: str) -> bool:
    """Returns whether the template takes the tools from a field of the system message, as Phi-4's does."""
    return "<|tool|>" in template and "functools" not in template


def lists_tools(template: str) -> bool:
    """Returns whether the template uses the variable `tools`."""
    return not lists_tools_as_phi(template) and bool(re.search(r"{[{%][^}]*\btools\b", template))


def shows_reasoning(template: str) -> bool:
    """Returns whether the template reads a message's reasoning from a field of its own."""
    return bool(re.search(r"""[.'"](reasoning|reasoning_content)\b""", template))


def _is_harmony(template: str) -> bool:
    return f"{harmony.CHANNEL}final{harmony.MESSAGE}" in template


def tool_format(template: str, parser: str | None) -> ToolFormat | None:
    """Returns the format of calls, or None if the template asks for one that is not known."""
    if "functools" in template and parser in (None, "phi4_mini_json"):
        return FUNCTOOLS
    if mistral.OPENER in template and parser in (None, "mistral"):
        return MISTRAL if mistral.ARGUMENTS in template else MISTRAL_LIST
    if parser:
        return TOOL_PARSERS[parser]
    if lists_tools_as_phi(template):
        return PHI
    if _is_harmony(template):
        return HARMONY
    if not lists_tools(template):
        return HERMES
    if any(marker in template for marker in _OF_UNKNOWN_FORMATS):
        return None
    if glm.KEY in template:
        return GLM if GLM.opener in template else None
    if HERMES.opener in template:
        if "<function=" not in template:
            return HERMES
        if "<parameter=" in template:
            return QWEN_XML
    if GEMMA4.opener in template:
        return GEMMA4 if shows_reasoning(template) else GEMMA4_WITHOUT_THOUGHTS
    if LFM2.opener in template or re.search(r"List of tools: (<\|tool_list_start\|>)?\[", template):
        return LFM2
    if GRANITE.opener in template and "<|start_of_role|>" in template:
        return GRANITE
    return LLAMA if "ipython" in template and "<function=" not in template else None


def reasoning_format(template: str, parser: str) -> Reasoning:
    if parser != "auto":
        return REASONING_PARSERS[parser]
    if _is_harmony(template):
        return HARMONY
    think_tags = GLM_THINK if glm.KEY in template else THINK_TAGS
    for candidate in GEMMA4_CHANNEL, think_tags, MISTRAL_THINK:
        if candidate.opener in template or candidate.closer in template:
            return candidate
    return None
