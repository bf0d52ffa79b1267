"""Each family's format, without a model: what its grammar allows, and how that is read, whole and in pieces."""

import random

import jsonschema
import numpy as np
import pytest

from polyrank import RequestError
from polyrank.structure.options import StructuredOutputs, ToolUse
from tests.structure import answers
from tests.structure.templates import TEMPLATES, prompt_of, style_of

ASK = [{"role": "user", "content": "Hi"}]
NOT_JSON = ["qwen", "glm", "gemma", "lfm2"]
TYPED = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "ratio": {"type": "number"},
        "on": {"type": "boolean"},
        "items": {"type": "array"},
        "more": {"$ref": "#/$defs/more"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "code": {"enum": ["1", 2, None]},
    },
    "$defs": {"more": {"type": "object"}},
}


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters, **fields}}


TOOLS = [tool("get", TYPED), tool("get.time")]


def form_of(family, tools=TOOLS, outputs=None, **options):
    outputs = outputs and StructuredOutputs(**outputs)
    return style_of(family).answer_format(outputs, ToolUse(tools=tools, **options), prompt_of(family, ASK))


def read(form, text):
    assert not form.constrains or answers.refusal(form, text) is None
    return answers.read(form, answers.tokens_of(text), random.Random(0))


def xml(*pairs, name="get"):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def written(family, arguments):
    """Returns an answer with one call of `get`."""
    return ("</think>" if family == "qwen" else "") + style_of(family).format.write([("get", arguments)])


TIME = ("get.time", {})
XML_TIME = xml(name="get.time")
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("qwen", "Hm.\n</think>\n\nNo <function=get>.", ("Hm.", "No <function=get>.", [])),
        ("qwen", f"Hm.\n</think>\n\nWait.\n\n{XML_TIME}\n{XML_TIME}", ("Hm.", "Wait.", [TIME, TIME])),
        ("qwen", f"</think>{XML_TIME}{XML_TIME}\n", ("", "", [TIME, TIME])),
        ("glm", "\n<think>Hm.</think>\nNo <tool.", ("Hm.", "No <tool.", [])),
        ("glm", "\n<thin air", ("", "\n<thin air", [])),
        (
            "glm",
            "Wait.\n<tool_call>get.time\n\n</tool_call>\n<tool_call>get\n<arg_key>a b</arg_key>\n"
            "<arg_value>\n</arg_ke>\n</arg_value><arg_key>on</arg_key><arg_value>true</arg_value>\n</tool_call>\n",
            ("", "Wait.", [TIME, ("get", {"a b": "\n</arg_ke>\n", "on": True})]),
        ),
        ("gemma", "<|channel>thought\nHm.\n<channel|>So.", ("Hm.", "So.", [])),
        (
            "gemma",
            'Wait.<|tool_call>call:get{a b:<|"|>x},"y:\\n<|"|>, <|"|>k:<|"|>:[None,{n: -1.5e3},[]]}<tool_call|>'
            "<|tool_call>call:get.time{}<tool_call|>",
            ("", "Wait.", [("get", {"a b": 'x},"y:\\n', "k:": [None, {"n": -1500}, []]}), TIME]),
        ),
        ("harmony", f"{ANALYSIS}<|channel|>final<|message|> So <|.", ("Hm.", " So <|.", [])),
        ("harmony", " to=functions.get.time<|channel|>commentary json<|message|>{}", ("", "", [TIME])),
        (
            "harmony",
            f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{\n  "on":true}',
            ("Hm.", "Wait.", [("get", {"on": True})]),
        ),
        ("harmony", f"{ANALYSIS}<|channel|>analysis to=functions.get<|message|>{{}}", ("Hm.", "", [("get", {})])),
        (
            "lfm2",
            r"""<|tool_call_start|>[get(a='it\'s "\xe9\d', b=["),",None], c={'k': true}), get.time()]"""
            "<|tool_call_end|>",
            ("", "", [("get", {"a": "it's \"é\\d", "b": ["),", None], "c": {"k": True}}), TIME]),
        ),
        ("granite", '<tool_call>[{"name": "get.time", "arguments": {}}]', ("", "", [TIME])),
        ("mistral", "[THINK]Hm.[/THINK]So.[TOOL_CALLS]get.time[CALL_ID]abcdefgh1[ARGS]{}", ("Hm.", "So.", [TIME])),
        ("mistral list", '[TOOL_CALLS] [{"name": "get.time", "arguments": {}, "id": "abcdefgh1"}]', ("", "", [TIME])),
    ],
)
def test_an_answer_comes_apart(family, text, expected):
    assert read(form_of(family), text) == expected


@pytest.mark.parametrize(
    ("family", "text", "reasoning", "content"),
    [
        ("qwen", "No end </think", "No end </think", ""),
        ("gemma", "So<|channel>thought\nHm.<channel|> it is.<channel|>", "Hm.", "So it is."),
        ("harmony", f"{ANALYSIS}{ANALYSIS}<|channel|>final<|message|>So.<|end|>", "Hm.\nHm.", "So."),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>So.", "Hm.", "So."),
        ("harmony", f"{ANALYSIS}<|channel|>fin", "Hm.", ""),
        ("harmony", "No header.", "", "No header."),
    ],
)
def test_without_a_grammar_no_marker_reaches_the_client(family, text, reasoning, content):
    assert read(form_of(family, tools=[]), text) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("text", "12", "12"),
        ("text", "null", "null"),
        ("text", '\n  {"a": "</parameter>"}\n', '\n  {"a": "</parameter>"}\n'),
        ("text", "", ""),
        ("count", "12", 12),
        ("count", "twelve", "twelve"),
        ("ratio", "-0.5", -0.5),
        ("ratio", "NaN", "NaN"),
        ("on", "True", True),
        ("on", "false", False),
        ("items", "['None', None]", ["None", None]),
        ("items", r'["\ud83d"]', r'["\ud83d"]'),
        ("more", '{\n  "a": 1\n}', {"a": 1}),
        ("maybe", "None", None),
        ("maybe", "12", "12"),
        ("code", "1", "1"),
        ("code", "2", 2),
        ("unknown", "12", 12),
        ("unknown", "012", "012"),
        ("unknown", "[1] and more", "[1] and more"),
    ],
)
def test_the_schema_gives_an_xml_value_its_type(key, text, value):
    for family in "qwen", "glm":
        (_, arguments), *_ = read(form_of(family), written(family, {key: text}))[2]
        assert repr(arguments) == repr({key: value})


def test_a_forced_call_of_glm_may_start_on_a_new_line():
    call = "\n<tool_call>get.time\n</tool_call>"
    assert read(form_of("glm lines", tool_choice="required"), call * 2) == ("", "", [TIME, TIME])
    one = form_of("glm lines", tool_choice="required", parallel_tool_calls=False)
    assert answers.refusal(one, call * 2) == f"{call}\n<tool_call>"


@pytest.mark.parametrize(
    ("schema", "shape"),
    [
        ({"type": "string"}, lambda text: text),
        ({"type": "array"}, lambda text: [text]),
        ({"type": "array", "items": {"type": "string", "maxLength": 200}}, lambda text: [text]),
        ({"type": "object"}, lambda text: {text: 1}),
        ({"type": "object", "properties": {"b": {}}}, lambda text: {text: 1}),
    ],
)
def test_no_value_of_glm_holds_its_own_end(schema, shape):
    form = form_of("glm", [tool("get", {"properties": {"a": schema}}, strict=True)])
    near = {"a": shape("<</arg_value </arg_values><")}
    assert read(form, written("glm", near))[2] == [("get", near)]
    refused = answers.refusal(form, list(written("glm", {"a": shape("<</arg_value>!")}).encode()))
    assert refused.endswith("<</arg_value>!" if schema["type"] == "string" else "<</arg_value>")


@pytest.mark.parametrize("value", ["", "a<", "1a", "tru", 1, True, None, ["1"]])
def test_glm_s_tags_may_be_tokens_or_spelt_out(value):
    schema = {"properties": {"a": {"type": ["string", "integer", "boolean", "null", "array"]}}}
    form = form_of("glm", [tool("get", schema, strict=True)])
    text = written("glm", {"a": value})
    assert len(answers.tokens_of(text)) < len(text) - 30
    for tokens in answers.tokens_of(text), list(text.encode()):
        assert answers.refusal(form, tokens) is None
        assert repr(answers.read(form, tokens, random.Random(0))[2]) == repr([("get", {"a": value})])


_PIECES = [*"ab1 \n\t\\\"',:=<>{}[]()é犬😀", "null", "True", "</para", "<tool", "<|", "\\n", "call:get{"]


def random_text(rng):
    return "".join(rng.choices(_PIECES, k=rng.randint(0, 8)))


def random_value(rng, depth=2):
    kind = rng.randrange(6 if depth else 4)
    if kind == 4:
        return [random_value(rng, depth - 1) for _ in range(rng.randint(0, 2))]
    if kind == 5:
        return {key: random_value(rng, depth - 1) for key in rng.sample(["a", "B", "c d", "犬"], rng.randint(0, 2))}
    return [random_text(rng), rng.randint(-99, 99), rng.uniform(-1, 1), rng.choice([None, True, False])][kind]


def random_call(rng):
    values = {
        "text": random_text(rng),
        "count": rng.randint(-99, 99),
        "ratio": rng.uniform(-1, 1) * 10 ** rng.randint(-9, 9),
        "on": rng.random() < 0.5,
        "items": [random_value(rng), random_value(rng)],
        "more": {"value": random_value(rng)},
        "code": rng.choice(["1", 2, None]),
    }
    return rng.choice([TIME, *[("get", {key: value for key, value in values.items() if rng.random() < 0.6})] * 3])


@pytest.mark.parametrize("family", TEMPLATES)
def test_what_a_template_writes_is_allowed_and_reads_back_under_any_split(family):
    rng = random.Random(family)
    prompt = prompt_of(family, ASK, TOOLS)
    for choice in ["auto", "required"] * 5:
        calls = [random_call(rng) for _ in range(1 if family == "harmony" else rng.randint(1, 2))]
        thought = f"Hm{random_text(rng)}." if family not in ("lfm2", "granite", "mistral list") else ""
        called = [{"id": "call_1", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
        answer = {"role": "assistant", "content": None, "reasoning": thought, "tool_calls": called}
        later = prompt_of(family, [*ASK, answer, {"role": "tool", "tool_call_id": "call_1", "content": "Noon"}], TOOLS)
        assert later.startswith(prompt)
        text = later.removeprefix(prompt)
        for end in "<|im_end|>", "<|tool_response>", "<|call|>":
            text = text.partition(end)[0]
        assert read(form_of(family, tool_choice=choice), text) == (thought, "", calls)


@pytest.mark.parametrize("family", ["qwen", "glm", "gemma", "harmony", "mistral"])
def test_any_jumble_of_markers_reads_the_same_under_any_split(family):
    rng = random.Random(family)
    form = form_of(family, tools=[])
    halves = [marker[:4] for marker in form.markers]
    pieces = [*form.markers * 2, *halves, "analysis", "final", "thought", " to=functions.get", "a", " ", "\n", "\n"]
    for _ in range(150):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 12)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=4))
        whole = answers.parsed(form, text)
        assert answers.parsed(form, text, cuts) == answers.parsed(form, text, range(len(text) + 1)) == whole, text


@pytest.mark.parametrize("family", NOT_JSON)
def test_a_call_that_is_cut_off_has_the_start_of_its_arguments(family):
    form = form_of(family)
    text = written(family, {"text": 'a"\\\x01é', "count": 12, "items": [None, {"a": "b"}]})
    [(_, whole)] = answers.parsed(form, text)[2]
    starts = [arguments for end in range(len(text)) for _, arguments in answers.parsed(form, text[:end])[2]]
    assert len(set(starts)) > 10 and all(map(whole.startswith, starts))


STRICT = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 4},
        "Age": {"type": ["integer", "null"], "minimum": 0, "maximum": 120},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-\\d$|^x$"},
        "day": {"type": "string", "format": "date"},
        "either": {
            "anyOf": [{"type": "string", "maxLength": 4}, {"type": "boolean"}, {"type": "integer", "maximum": 0}]
        },
        "fixed": {"enum": ["it's", "", 1.5, [1], {"a": None}]},
        "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, {"const": "犬"}], "items": False, "minItems": 1},
        "tree": {"$ref": "#/$defs/tree"},
    },
    "required": ["name", "tree"],
    "additionalProperties": False,
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {"leaves": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}},
            "additionalProperties": False,
        }
    },
}


def random_answer(form, rng, start=""):
    """Returns tokens that are drawn from those that the grammar allows, with a liking for any that end something."""
    weights = np.ones(32 * answers.compiled(form).words)
    weights[list(b"\n\"',]})")] = 8
    weights[256:] = 20
    walk = answers.Walk(answers.compiled(form))
    for token in answers.tokens_of(start):
        walk.write(token)
    while walk.tokens[-1:] != [answers.END]:
        chances = weights * walk.allowed()
        walk.write(int(rng.choice(len(weights), p=chances / chances.sum())))
    return walk.tokens[:-1]


@pytest.mark.parametrize("family", [family for family in TEMPLATES if family != "glm lines"])
def test_whatever_a_strict_grammar_allows_is_valid(family):
    form = form_of(family, [tool("get", STRICT, strict=True)], tool_choice={"function": {"name": "get"}})
    validator = jsonschema.Draft202012Validator(STRICT, format_checker=jsonschema.FormatChecker())
    keys = set()
    for seed in range(25 if family in NOT_JSON else 8):
        tokens = random_answer(form, np.random.default_rng(seed))
        _, content, [(name, arguments)] = answers.read(form, tokens, random.Random(seed))
        assert (content, name) == ("", "get")
        validator.validate(arguments)
        keys |= arguments.keys()
    assert family not in NOT_JSON or keys == STRICT["properties"].keys()


@pytest.mark.parametrize(
    ("family", "start"),
    [
        ("qwen", "</think><tool_call>\n<function=get>\n<parameter=a>\n"),
        ("glm", "<tool_call>get<arg_key>a</arg_key><arg_value>"),
        ("gemma", "<|tool_call>call:get{a:"),
        ("lfm2", "<|tool_call_start|>[get(a="),
    ],
)
def test_whatever_an_open_schema_allows_can_be_read_and_sent_back(family, start):
    schema = {"properties": {"a": {"type": ["array", "object"]}}, "additionalProperties": family != "qwen"}
    form = form_of(family, [tool("get", schema)], tool_choice="required", parallel_tool_calls=False)
    for seed in range(15):
        tokens = random_answer(form, np.random.default_rng(seed), start)
        _, _, [(name, arguments)] = answers.parsed(form, answers.detokenized(form, tokens))
        assert isinstance(answers.read(form, tokens, random.Random(seed))[2][0][1], dict)
        called = [{"id": "1", "function": {"name": name, "arguments": arguments}}]
        prompt_of(family, [*ASK, {"role": "assistant", "content": "", "tool_calls": called}]).encode()


@pytest.mark.parametrize("family", NOT_JSON)
def test_a_schema_holds_only_a_strict_or_forced_call(family):
    wrong = written(family, {"name": "Too long", "tree": {}})
    assert answers.refusal(form_of(family, [tool("get", STRICT)]), wrong) is None
    for form in (
        form_of(family, [tool("get", STRICT, strict=True)]),
        form_of(family, [tool("get", STRICT)], tool_choice="required"),
    ):
        assert answers.refusal(form, wrong).endswith("Too l")
        assert answers.refusal(form, written(family, {"name": "Ada"}))
        assert answers.refusal(form, written(family, {"name": "Ada", "tree": {}})) is None


@pytest.mark.parametrize("family", NOT_JSON)
def test_a_keyword_that_cannot_be_enforced_is_named_if_the_tool_is_strict(family):
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(RequestError, match="uniqueItems"):
        answers.compiled(form_of(family, [tool("get", schema, strict=True)]))
    lenient = form_of(family, [tool("get", schema)], tool_choice="required")
    assert read(lenient, written(family, {"a": [1, 1]}))[2] == [("get", {"a": [1, 1]})]


@pytest.mark.parametrize("family", NOT_JSON)
@pytest.mark.parametrize(
    ("keywords", "valid", "invalid"),
    [
        ({"maxLength": 200}, 'a <|"| </parameter> é', "a" * 201),
        ({"type": ["string", "array"], "minLength": 2, "maxLength": 200}, "a[", "a"),
        ({"pattern": "b+|^c$"}, "abba", "ac"),
        ({"pattern": "(^a$)|(^b$)"}, "b", "xax"),
        ({"pattern": "(?i)^a$"}, "A", "xa"),
        ({"pattern": "^$"}, "", "a"),
        ({"format": "date"}, "2000-02-29", "1900-02-29"),
    ],
)
def test_a_string_s_conditions_hold(family, keywords, valid, invalid):
    form = form_of(family, [tool("get", {"properties": {"a": {"type": "string", **keywords}}}, strict=True)])
    assert read(form, written(family, {"a": valid}))[2] == [("get", {"a": valid})]
    assert answers.refusal(form, written(family, {"a": invalid}))


@pytest.mark.parametrize("family", [*NOT_JSON, "granite"])
def test_a_look_behind_is_ignored_unless_the_tool_is_strict(family):
    schema = {"properties": {"enum": {"type": "string", "pattern": r"^.+(?<!a)$", "maxLength": 2}}}
    form = form_of(family, [tool("get", schema)], tool_choice="required")
    assert answers.refusal(form, written(family, {"enum": ".a"})) is None
    assert answers.refusal(form, written(family, {"enum": "abc"}))
    with pytest.raises(RequestError, match="look-around"):
        answers.compiled(form_of(family, [tool("get", schema, strict=True)]))


def test_a_schema_that_expands_without_end_is_refused():
    levels = {str(level): {"anyOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(40)}
    schema = {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": levels | {"40": {"type": "string"}}}
    with pytest.raises(RequestError, match="expand to more than"):
        form_of("qwen", [tool("get", schema)])


@pytest.mark.parametrize(
    ("family", "thought"),
    [
        ("qwen", "Hm.\n</think>\n\n"),
        ("glm lines", "\n<think>Hm.</think>\n"),
        ("gemma", "<|channel>thought\nHm.<channel|>"),
        ("harmony", f"{ANALYSIS}<|channel|>final <|constrain|>json<|message|>"),
        ("mistral", "[THINK]Hm.[/THINK]"),
    ],
)
def test_a_response_format_applies_after_the_thought(family, thought):
    for tools in [], TOOLS:
        form = form_of(family, tools, {"json": {"type": "array"}})
        value = '["<|end|><channel|><tool_call>"]'
        tokens = [*answers.tokens_of(thought), *value.encode()]
        assert answers.read(form, tokens, random.Random(0)) == ("Hm.", value, [])
        assert read(form, f"{thought}[1]") == ("Hm.", "[1]", [])
        assert answers.refusal(form, f"{thought}Sure") == f"{thought}S"
        assert answers.refusal(form, thought) == f"{thought}<|im_end|>"
