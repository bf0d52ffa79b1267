"""How a template's formats are chosen, and how a conversation is arranged for it."""

import json
from types import SimpleNamespace
from typing import get_args

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from polyrank import RequestError
from polyrank.core.frontend.chat_template import ChatTemplate, checks_for_strings
from polyrank.structure import detection
from polyrank.structure.options import MOST_EARLIER_CALLS, ReasoningParserName, ToolParserName, ToolUse
from polyrank.structure.style import ChatStyle
from tests.structure.templates import GEMMA4, TEMPLATES, prompt_of, style_of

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


def test_harmony_gets_each_result_after_its_own_call():
    answer = calling("a", "b", content="Wait.", reasoning="Hm.")
    systems = [{"role": "system", "content": text} for text in ("One.", "Two.")]
    prompt = prompt_of("harmony", [systems[0], *ASK, systems[1], answer, result("b"), result("a")])
    assert prompt == (
        "Reasoning: medium<|start|>system<|message|>One.\n\nTwo.<|end|><|start|>user<|message|>Hi<|end|>"
        "<|start|>assistant<|channel|>analysis<|message|>Hm.\n\nWait.<|end|>"
        "<|start|>assistant to=functions.b<|channel|>commentary json<|message|>{}<|call|>"
        "<|start|>functions.b<|message|>B<|end|>"
        "<|start|>assistant to=functions.a<|channel|>commentary json<|message|>{}<|call|>"
        "<|start|>functions.a<|message|>A<|end|><|start|>assistant"
    )


def test_harmony_gets_the_default_of_a_choice_as_text():
    given = {
        "level": {"enum": [1, 2], "default": 1},
        "either": {"oneOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "unit": {"enum": ["C", "F"], "default": "C"},
        "count": {"type": "integer", "default": 3},
    }
    use = ToolUse(tools=[{"type": "function", "function": {"name": "f", "parameters": {"properties": given}}}])
    _, variables = style_of("harmony").conversation(ASK, use.tools)
    shown = variables["tools"][0]["function"]["parameters"]["properties"]
    assert [schema["default"] for schema in shown.values()] == ["1", "null", "C", 3]
    assert use.callable[0].parameters["properties"]["level"]["default"] == 1


def test_gemma_s_text_before_a_call_is_kept_by_a_template_that_shows_no_thoughts():
    style = ChatStyle(GEMMA4.replace("m.reasoning", "false"), None, "auto")
    history, _ = style.conversation([*ASK, calling("a", content="Wait."), result("a")], [])
    assert history[1]["content"] == "Wait."


def test_a_multimodal_gemma_gets_a_system_message_and_results_as_text():
    def render(conversation, variables):
        return render_jinja_template([conversation], chat_template=GEMMA4, **variables)[0][0]

    image = SimpleNamespace(part_types=["image_url"], precomputed=[], placeholder="<image>")
    template = ChatTemplate(render, {}, [image], string_content=False, takes_strings=checks_for_strings(GEMMA4))
    in_parts = result("a") | {"content": [{"type": "text", "text": "Noon"}]}
    system = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    history, _ = style_of("gemma").conversation([system, *ASK, calling("a"), in_parts], [])
    [prompt], _ = template.render(history, {})
    assert prompt.startswith("<|turn>system\nBe brief.<turn|>")
    assert prompt.endswith("<tool_call|><|tool_response>a=Noon")


@pytest.mark.parametrize("field", ["m.reasoning_content", "''"])
def test_mistral_s_thought_is_shown_once(field):
    template = TEMPLATES["mistral"].replace("{{ m.content }}", "{{ " + field + " }}{{ m.content }}")
    history, _ = ChatStyle(template, None, "auto").conversation([*ASK, calling("a", reasoning="Hm."), result("a")], [])
    assert render_jinja_template([history], chat_template=template)[0][0].count("Hm.") == 1
    assert history[1]["tool_calls"][0]["id"] == history[2]["tool_call_id"]


def test_arguments_that_were_cut_off_anywhere_can_be_sent_back():
    whole = json.dumps({"a": 'é"x😀', "b": [True, -1.5, {"c": None}]})
    seen = []
    for length in range(len(whole) + 1):
        history, _ = style_of("qwen").conversation([calling("f", arguments=whole[:length])], [])
        seen.append(history[0]["tool_calls"][0]["function"]["arguments"])
    assert seen[0] == {} and {"a": 'é"'} in seen and seen[-1] == json.loads(whole)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (calling("f", arguments='{"a": 1} {"b": 2}'), "not JSON: trailing characters"),
        (calling("f", arguments=r'{"a": "\ud83d"}'), "not JSON"),
        (calling("f", arguments='{"a": "\ud83d"}'), "not JSON"),
        (calling("f", arguments="[1]"), "not a JSON object"),
        (calling(*"f" * (MOST_EARLIER_CALLS + 1)), "more than 4,096 tool calls"),
    ],
)
def test_earlier_calls_that_are_refused(message, cause):
    with pytest.raises(RequestError, match=cause):
        style_of("qwen").conversation([message], [])
