"""Tool calls and reasoning: what the model is shown, what it may write, and how that is read."""

import json
import random

import jsonschema
import pytest

from polyrank import RequestError
from polyrank.structure.form import AnswerFormat
from polyrank.structure.formats.json_calls import HERMES, LLAMA, PHI
from polyrank.structure.options import ToolUse
from tests.support.engines import checked_engine
from tests.support.scripted import TEMPLATES, marked_model, saying

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 5}, "unit": {"enum": ["c", "f"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Of a city", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
ASK = [{"role": "user", "content": "Hi"}]
AWKWARD = r'{"unit": "c", "city": "é}\"{\\", "more": {"name": "x", "arguments": [{}]}}'
CALL = '{"name": "weather", "arguments": ' + AWKWARD + "}"
TIME = '{"name": "time", "arguments": {}}'
BOTH = [("weather", AWKWARD), ("time", "{}")]


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    oracle = marked_model(tmp_path_factory.mktemp("marked"))
    made = {
        name: checked_engine(oracle, chat_template=each, kv_cache_memory_bytes=4 << 20)
        for name, each in TEMPLATES.items()
    }
    made["forced"] = checked_engine(
        oracle, chat_template=TEMPLATES["other"], tool_call_parser="hermes", reasoning_parser="qwen3"
    )
    thought = "{{ '<think>' ~ m.reasoning ~ '</think>' if m.reasoning }}{{ m.content }}"
    made["thinking"] = checked_engine(oracle, chat_template=TEMPLATES["hermes"].replace("{{ m.content }}", thought))
    made["unparsed"] = checked_engine(oracle, reasoning_parser="none")
    yield made
    for engine in made.values():
        engine.close()


def said(engine, script, messages=ASK, **options):
    with saying(engine, script):
        return engine.chat(messages, "A", **{"max_tokens": 250, "temperature": 0, **options}).choices[0]


def calls(choice):
    return [(each.name, each.arguments) for each in choice.tool_calls]


@pytest.mark.parametrize(
    ("template", "script", "text", "expected"),
    [
        (
            "hermes",
            f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{TIME}\n</tool_call>",
            "Let me see.",
            BOTH,
        ),
        ("hermes", list(f"<tool_call>\n{TIME}\n</tool_call>".encode()), "", BOTH[1:]),
        ("hermes", 'No <tool> and {"name": 1}\n', 'No <tool> and {"name": 1}\n', []),
        ("plain", f"<tool_call>\n{TIME}\n</tool_call>", "", BOTH[1:]),
        ("forced", f"<tool_call>\n{TIME}\n</tool_call>", "", BOTH[1:]),
        ("llama", '{"name": "weather", "parameters": ' + AWKWARD + "}", "", BOTH[:1]),
        ("llama", '<|python_tag|>{"type": "function", "name": "time", "parameters": {}}', "", BOTH[1:]),
        ("llama", '{"name": "Ada", "parameters": 1}', '{"name": "Ada", "parameters": 1}', []),
        ("llama", '{"name": "time"', '{"name": "time"', []),
        ("phi", f"Well.<|tool_call|>[{CALL}, {TIME}]<|/tool_call|>", "Well.", BOTH),
        ("phi", "Noon.", "Noon.", []),
    ],
)
def test_the_model_chooses(engines, template, script, text, expected):
    choice = said(engines[template], script, tools=TOOLS)
    assert (choice.text, calls(choice)) == (text, expected)
    assert choice.finish_reason == ("tool_calls" if expected else "stop")
    assert len({each.id for each in choice.tool_calls}) == len(expected)


def test_a_call_is_well_formed_whatever_the_model_wants(engines):
    choice = said(
        engines["hermes"],
        '<tool_call>\n{"name": "wrong!!", "arguments": [1, 2]}',
        tools=TOOLS,
        logit_bias={125: 9, 34: 5},
    )
    assert choice.finish_reason == "tool_calls"
    assert all(name in ("weather", "time") and isinstance(json.loads(values), dict) for name, values in calls(choice))


@pytest.mark.parametrize("template", ["hermes", "llama", "phi", "plain"])
@pytest.mark.parametrize(
    ("options", "names", "most"),
    [
        ({"tool_choice": "required"}, {"weather", "time"}, 99),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"weather", "time"}, 1),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, {"weather"}, 1),
    ],
)
def test_a_forced_call_follows_its_schema(engines, template, options, names, most):
    variables = {"thought": "closed"}
    result = engines[template].chat(
        ASK, "A", tools=TOOLS, n=10, seed=0, temperature=5, max_tokens=500, chat_template_kwargs=variables, **options
    )
    ended = [each for each in result.choices if each.finish_reason != "length"]
    assert len(ended) >= 7 and {name for each in ended for name, _ in calls(each)} == names
    for choice in ended:
        assert (choice.text, choice.finish_reason) == ("", "tool_calls") and 1 <= len(choice.tool_calls) <= most
        for name, arguments in calls(choice):
            jsonschema.validate(json.loads(arguments), CITY if name == "weather" else {"const": {}})


def test_a_strict_tool_follows_its_schema_when_freely_chosen(engines):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    ((_, arguments),) = calls(said(engines["hermes"], f"<tool_call>\n{CALL}", tools=strict, parallel_tool_calls=False))
    jsonschema.validate(json.loads(arguments), CITY)


def test_with_none_the_tools_are_shown_but_no_call_is_read(engines):
    script = f"<tool_call>\n{TIME}\n</tool_call>"
    assert said(engines["hermes"], script, tools=TOOLS, tool_choice="none").text == script


def test_tools_beside_a_schema(engines):
    options = {"tools": TOOLS, "structured_outputs": {"json": {"type": "array"}}}
    assert calls(said(engines["hermes"], f"<tool_call>\n{TIME}\n</tool_call>", **options)) == BOTH[1:]
    assert said(engines["hermes"], list(b'["<tool_call>"]'), **options).text == '["<tool_call>"]'
    with pytest.raises(RequestError, match="set tool_choice"):
        said(engines["llama"], "", **options)


def test_a_call_that_is_cut_off_says_so(engines):
    choice = said(engines["hermes"], f"<tool_call>\n{CALL}", tools=TOOLS, max_tokens=41)
    assert (choice.finish_reason, calls(choice)) == ("length", [("weather", AWKWARD[:6])])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "hermes",
            [
                'system:[{"type": "function", "function": {"name": "time"}}]',
                '<tool_call>time{"zone": "é"}',
                "tool:noon",
            ],
        ),
        (
            "phi",
            [
                'Be brief.<|tool|>[{"name": "time"}]<|/tool|>',
                '<|tool_call|>[{"name": "time", "arguments": {"zone": "é"}}]<|/tool_call|>',
                "tool_response:noon",
            ],
        ),
        (
            "plain",
            [
                'Be brief.\n\nYou can call these functions:\n[{"name": "time"}]',
                '<tool_call>\n{"name": "time", "arguments": {"zone": "é"}}\n</tool_call>',
                "user:<tool_response>\nnoon\n</tool_response>",
            ],
        ),
    ],
)
def test_tools_calls_and_results_reach_the_prompt(engines, template, expected):
    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": '{"zone": "é"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *ASK,
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "noon"})
    engine = engines[template]
    prompt = engine.codec.decode(engine.chat(messages, tools=TOOLS[1:], max_tokens=1).prompt_token_ids)
    assert [each for each in expected if each not in prompt] == []


def test_tenants_share_a_system_message_only_with_the_same_tools(engines):
    engine, messages = engines["plain"], [{"role": "system", "content": "Shared."}, *ASK]
    cached = []
    for tenant, tools in ("a", TOOLS), ("b", TOOLS), ("c", TOOLS[:1]):
        engine.tenants.put(tenant, {})
        cached.append(engine.chat(messages, tools=tools, tenant=tenant, max_tokens=1).cached_tokens)
    assert cached[0] == cached[2] == 0 and cached[1] > 300


@pytest.mark.parametrize(
    ("template", "options", "cause"),
    [
        ("other", {"tools": TOOLS}, "--tool-call-parser"),
        ("hermes", {"tool_choice": "required"}, "not among the tools"),
        ("hermes", {"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "not among the tools"),
        ("hermes", {"tools": TOOLS * 2}, "one name"),
        ("hermes", {"tools": [{"function": {"name": 'a"b'}}]}, "tools.0.function.name"),
        (
            "hermes",
            {"tools": [{"function": {"name": "a", "strict": True, "parameters": {"type": "array"}}}]},
            "not an object",
        ),
        (
            "hermes",
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{a"}}]}]},
            "not JSON",
        ),
    ],
)
def test_what_is_refused(engines, template, options, cause):
    with pytest.raises(RequestError, match=cause):
        said(engines[template], "", **options)


@pytest.mark.parametrize(
    ("engine", "thought", "script", "reasoning", "text"),
    [
        ("hermes", None, "<think>\nOne.\n\nTwo </thin\n</think>\n\nSo.", "One.\n\nTwo </thin", "So."),
        ("hermes", None, "So <think> it is.", "", "So <think> it is."),
        ("hermes", None, "<think>\nNo end", "No end", ""),
        ("hermes", "open", "One.</think>So.", "One.", "So."),
        ("hermes", "closed", "<think>So.", "", "<think>So."),
        ("forced", None, "<think>One.</think>So.", "One.", "So."),
        ("unparsed", None, "<think>One.</think>So.", "", "<think>One.</think>So."),
        ("plain", None, "<think>One.</think>So.", "", "<think>One.</think>So."),
    ],
)
def test_reasoning_comes_apart(engines, engine, thought, script, reasoning, text):
    choice = said(engines[engine], script, chat_template_kwargs={"thought": thought})
    assert (choice.reasoning, choice.text) == (reasoning, text)


@pytest.mark.parametrize(("thought", "start"), [(None, "<think>\n"), ("open", "")])
@pytest.mark.parametrize("spelt", [False, True])
def test_a_schema_and_tools_apply_after_the_thought(engines, thought, start, spelt):
    def script(rest):
        whole = f"{start}Not {{JSON}}, no <tool_call \n</think>\n\n{rest}"
        return list(whole.encode()) if spelt else whole

    options = {"chat_template_kwargs": {"thought": thought}}
    choice = said(engines["hermes"], script("Sure, here"), structured_outputs={"json": CITY}, **options)
    assert (choice.reasoning, choice.finish_reason) == ("Not {JSON}, no <tool_call ", "stop")
    jsonschema.validate(json.loads(choice.text), CITY)
    choice = said(engines["hermes"], script(f"<tool_call>\n{TIME}\n</tool_call>"), tools=TOOLS, **options)
    assert (choice.reasoning, choice.text, calls(choice)) == ("Not {JSON}, no <tool_call ", "", BOTH[1:])


@pytest.mark.parametrize(
    ("begun", "reasoning"),
    [
        ("<think>One", "\n two."),
        ("<think>One</think>So", ""),
        ("<think>One</think>So.<think>And", "\n two."),
        ("Well. <think>One", "\n two."),
    ],
)
def test_a_thought_can_be_continued(engines, begun, reasoning):
    """verifiers#179"""
    messages = [*ASK, {"role": "assistant", "content": begun}]
    variables = {"add_generation_prompt": False, "continue_final_message": True}
    choice = said(engines["hermes"], "\n two.", messages, chat_template_kwargs=variables)
    assert (choice.reasoning, choice.reasoning + choice.text) == (reasoning, "\n two.")


def test_a_thought_that_the_template_opened_can_be_continued(engines):
    messages = [*ASK, {"role": "assistant", "content": "", "reasoning": "One"}]
    variables = {"add_generation_prompt": False, "continue_final_message": "reasoning"}
    choice = said(engines["thinking"], " two.</think>So.", messages, chat_template_kwargs=variables)
    assert (choice.reasoning, choice.text) == (" two.", "So.")


def test_a_thought_cannot_end_the_answer_before_its_schema(engines):
    choice = said(engines["hermes"], "<think>Done", structured_outputs={"choice": ["a"]}, max_tokens=12)
    assert choice.finish_reason == "length" or choice.text == "a"


@pytest.mark.parametrize("seed", range(30))
def test_any_split_of_the_text_reads_the_same(seed):
    rng = random.Random(seed)
    style = rng.choice([HERMES, LLAMA, PHI])
    thought, text = ("".join(rng.choices(["a", "\n", "<", "</th", "<tool", "{", " "], k=9)).strip("\n") for _ in "12")
    made = rng.choices(BOTH, k=rng.randint(0, 1 if style.bare else 3))
    text = "" if made and style.bare else text
    whole = f"<think>\n{thought}\n</think>\n\n{text}"
    whole += style.write([(name, json.loads(values)) for name, values in made]) if made else ""
    reader, cuts = (
        AnswerFormat(None, ToolUse(tools=TOOLS), style, "may").parser(),
        sorted(rng.choices(range(len(whole)), k=40)),
    )
    parts = [reader.read(whole[a:b], last=b is None) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert ("".join(each.reasoning for each in parts), "".join(each.text for each in parts)) == (thought, text)
    pieces = [piece for each in parts for piece in each.tool_calls]
    assert [piece.name for piece in pieces if piece.id] == [name for name, _ in made]
    for index, (_, values) in enumerate(made):
        assert "".join(piece.arguments for piece in pieces if piece.index == index) == values
