"""How a template's formats are chosen, and how a conversation is arranged for it."""

import json
from typing import get_args

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from polyrank import RequestError
from polyrank.structure import detection
from polyrank.structure.options import ReasoningParserName, ToolParserName, ToolUse
from polyrank.structure.style import ChatStyle
from tests.structure.templates import GEMMA4, TEMPLATES, arranged, style_of

ASK = [{"role": "user", "content": "Hi"}]


def calling(*names, arguments="{}", **fields):
    calls = [{"id": f"call_{name}", "function": {"name": name, "arguments": arguments}} for name in names]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


def result(name):
    return {"role": "tool", "tool_call_id": f"call_{name}", "content": name.upper()}


@pytest.mark.parametrize(
    ("family", "tool_parser", "reasoning_parser"),
    [
        ("qwen", "qwen3_xml", "qwen3"),
        ("qwen", "qwen3_coder", "deepseek_r1"),
        ("glm lines", "glm45", "glm45"),
        ("glm", "glm47", "glm47"),
        ("gemma", "gemma4", "gemma4"),
        ("harmony", "openai", "openai_gptoss"),
        ("lfm2", "lfm2", "none"),
        ("granite", "granite", "none"),
        ("mistral", "mistral", "mistral"),
    ],
)
def test_vllm_s_names_choose_what_the_template_does(family, tool_parser, reasoning_parser):
    template = TEMPLATES[family]
    assert detection.tool_format(template, None) is ChatStyle("", tool_parser, "auto").format
    assert detection.reasoning_format(template, "auto") is detection.reasoning_format("", reasoning_parser)


def test_the_flags_take_every_name():
    assert set(get_args(ToolParserName)) == detection.TOOL_PARSERS.keys()
    assert set(get_args(ReasoningParserName)) == {"auto", *detection.REASONING_PARSERS}


def test_harmony_gets_the_default_of_a_choice_as_text():
    given = {
        "level": {"enum": [1, 2], "default": 1},
        "either": {"oneOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "unit": {"enum": ["C", "F"], "default": "C"},
        "count": {"type": "integer", "default": 3},
    }
    use = ToolUse(tools=[{"type": "function", "function": {"name": "f", "parameters": {"properties": given}}}])
    _, variables = arranged(style_of("harmony"), ASK, use.tools)
    shown = variables["tools"][0]["function"]["parameters"]["properties"]
    assert [schema["default"] for schema in shown.values()] == ["1", "null", "C", 3]
    assert use.callable[0].parameters["properties"]["level"]["default"] == 1


def test_gemma_s_text_before_a_call_is_kept_by_a_template_that_shows_no_thoughts():
    style = ChatStyle(GEMMA4.replace("m.reasoning", "false"), None, "auto")
    history, _ = arranged(style, [*ASK, calling("a", content="Wait."), result("a")])
    assert history[1]["content"] == "Wait."


@pytest.mark.parametrize("field", ["m.reasoning_content", "''"])
def test_mistral_s_thought_is_shown_once(field):
    template = TEMPLATES["mistral"].replace("{{ m.content }}", "{{ " + field + " }}{{ m.content }}")
    history, _ = arranged(ChatStyle(template, None, "auto"), [*ASK, calling("a", reasoning="Hm."), result("a")])
    assert render_jinja_template([history], chat_template=template)[0][0].count("Hm.") == 1
    assert history[1]["tool_calls"][0]["id"] == history[2]["tool_call_id"]


def test_arguments_that_were_cut_off_anywhere_can_be_sent_back():
    whole = json.dumps({"a": 'é"x😀', "b": [True, -1.5, {"c": None}]})
    seen = []
    for length in range(len(whole) + 1):
        history, _ = arranged(style_of("qwen"), [calling("f", arguments=whole[:length])])
        seen.append(history[0]["tool_calls"][0]["function"]["arguments"])
    assert seen[0] == {} and {"a": 'é"'} in seen and seen[-1] == json.loads(whole)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (calling("f", arguments='{"a": 1} {"b": 2}'), "not JSON: trailing characters"),
        (calling("f", arguments='{"a": "\ud83d"}'), "not JSON"),
        (calling("f", arguments="[1]"), "not a JSON object"),
    ],
)
def test_earlier_calls_that_are_refused(message, cause):
    with pytest.raises(RequestError, match=cause):
        arranged(style_of("qwen"), [message])


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (r'{"a": "\ud83d", "\uDE00": "\\ud83d \ud83d\ude00"}', {"a": "\ufffd", "\ufffd": r"\ud83d 😀"}),
        (r'{"a": "\ud83d and', {"a": "\ufffd and"}),
        ('{"a": ' + "[" * 70, None),
        ('{"a": ' + "[" * 300, None),
        ('{"a": ' + "1" * 5000, None),
    ],
    ids=["half a pair", "half a pair, cut off", "deep", "deeper", "long number"],
)
def test_odd_arguments_that_a_model_can_write_can_be_sent_back(arguments, shown):
    (message,), _ = arranged(style_of("gemma"), [calling("f", arguments=arguments)])
    assert message["tool_calls"][0]["function"]["arguments"] == (shown or {"arguments": arguments})


@pytest.mark.parametrize(
    "syntax",
    [
        "<tool_calls><tool_call>f<arg_key>",
        "ipython <arg_key>",
        '<tool_call><invoke name="f">',
        "ipython <tool_calls>",
        "ipython <function=f>{}",
    ],
)
def test_a_format_that_only_resembles_a_known_one_is_unknown(syntax):
    assert detection.tool_format("{{ tools }}" + syntax, None) is None
