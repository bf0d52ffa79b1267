"""Whatever a client sends reaches the prompt or is refused, under templates of every style."""

import json
import random
from dataclasses import replace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from polyrank import Request, RequestError
from polyrank.server.routes.anthropic.bodies import CountTokensBody
from polyrank.server.routes.responses.bodies import ResponsesBody
from polyrank.server.schemas import ChatBody
from polyrank.structure.options import MOST_EARLIER_CALLS, ToolUse
from tests.structure import answers
from tests.structure.styles import LAST_MESSAGE_ONLY, STYLES
from tests.support import tiny_media
from tests.support.pictures import picture, says
from tests.support.prompts import opened, renderer

HISTORIES = 15  # for each style and model
PREFILL = {"add_generation_prompt": False, "continue_final_message": True}
TOOL = {"type": "function", "function": {"name": "f", "description": "Does it."}}


@pytest.fixture(scope="module")
def text_model(lm):
    return opened(lm.source)


@pytest.fixture(scope="module")
def vision_model(vlm):
    return opened(vlm.source)


def message(role, *texts):
    return {"role": role, "content": texts[0] if len(texts) == 1 else says(*texts)[0]["content"]}


def calling(*names, text=""):
    calls = [{"id": f"id-{name}", "type": "function", "function": {"name": name, "arguments": {}}} for name in names]
    return {"role": "assistant", "content": text, "tool_calls": calls}


def result(name):
    return {"role": "tool", "tool_call_id": f"id-{name}", "content": name.upper()}


class RandomHistory:
    """A conversation in which each text is a different word. Some go as conversations should, and some at random."""

    def __init__(self, rng, with_images, with_tools=True):
        self.words = []
        self.images = []
        self._rng = rng
        self._with_images = with_images
        self._forms = rng.choice([["string"], ["parts"], ["string", "string", "parts", "empty"]])
        self.tools = [self._tool() for _ in range(rng.randint(0, 2) if with_tools else 0)]
        roles = ["system"] * rng.randint(0, 1)
        for _ in range(rng.randint(0, 2)):
            roles += ["user", *["calls"] * rng.choice([0, 0, 1, 2]), "assistant"]
        roles += ["user", *["calls"] * rng.randint(0, 1)]
        if rng.random() < 0.5:
            roles = rng.choices(["system", "user", "user", "assistant", "calls"], k=rng.randint(1, 6))
        roles = [role if with_tools or role != "calls" else "user" for role in roles]
        self.messages = [message for role in roles for message in self._turn(role)]
        self.variables = {}
        if rng.random() < 0.2:
            self.messages.append({"role": "assistant", "content": self._word()})
            self.variables = PREFILL

    def _word(self):
        self.words.append(f"w{len(self.words)}w")
        return self.words[-1]

    def _tool(self):
        function = {"name": self._word()}
        if self._rng.random() < 0.8:
            function |= {"description": self._word(), "parameters": {"type": "object", "properties": {"a": {}}}}
        return {"type": "function", "function": function}

    def _content(self, role):
        kind = self._rng.choice(self._forms)
        if kind != "parts":
            return self._word() if kind == "string" else ""
        items = [self._word() for _ in range(self._rng.randint(1, 2))]
        if self._with_images and role == "user":
            self.images.append({"type": "image", "image": bytes([len(self.images)])})
            items.insert(self._rng.randint(0, len(items)), self.images[-1])
        return says(*items)[0]["content"]

    def _turn(self, role):
        if role != "calls":
            return [{"role": role, "content": self._content(role)}]
        functions = [{"name": self._word(), "arguments": {"a": self._word()}} for _ in range(self._rng.randint(1, 3))]
        form = self._rng.choice(["call_{}", "{:x>9}"])
        calls = [{"id": form.format(call["name"]), "type": "function", "function": call} for call in functions]
        text = self._content("assistant") if self._rng.random() < 0.5 else ""
        answered = self._rng.sample(calls, len(calls) if self._rng.random() < 0.9 else 0)
        results = [{"role": "tool", "tool_call_id": call["id"], "content": self._content("tool")} for call in answered]
        return [{"role": "assistant", "content": text, "tool_calls": calls}, *results]

    def lost(self, prompt):
        """The words that a prompt lacks, or has only within an id or a list that was printed whole."""
        for word in self.words:
            for other in f"call_{word}", f"x{word}", f"'text': '{word}", f'"text": "{word}':
                prompt = prompt.replace(other, "")
        return [word for word in self.words if word not in prompt]

    def by_transformers(self, template):
        """transformers' prompt, if it has one with everything in it."""
        variables = {"add_generation_prompt": True, **self.variables}
        try:
            (prompt,), _ = render_jinja_template([self.messages], self.tools or None, None, template, **variables)
        except Exception:
            return None
        whole = not self.lost(prompt) and prompt.count("<image>") == len(self.images)
        return prompt if whole and "'type': 'text'" not in prompt else None


def is_rearranged_anyway(style, history):
    """Gemma 4's template shows the text that came with calls, but then leaves no turn open for the answer."""
    return style == "gemma" and any(message.get("tool_calls") and message["content"] for message in history.messages)


@pytest.mark.parametrize("style", STYLES)
def test_every_text_is_in_the_prompt_which_is_transformers_own_where_that_has_them_all(text_model, vision_model, style):
    rng = random.Random(style)
    same = 0
    for checkpoint in text_model, vision_model:
        render = renderer(checkpoint, STYLES[style])
        with_images = checkpoint is vision_model and style != "gemma"  # which shows none
        for number in range(HISTORIES):
            history = RandomHistory(rng, with_images, with_tools=number % 3 > 0)
            rendered = render(history.messages, tools=history.tools, chat_template_kwargs=history.variables)
            prompt = "<image>".join(rendered.texts)
            assert history.lost(prompt) == [], history.messages
            assert [part.content for part in rendered.parts] == history.images
            for part in rendered.parts:
                _, index, _, place = part.path.split(".")
                assert history.messages[int(index)]["content"][int(place)] is part.content
            if history.variables:
                assert prompt.endswith(history.words[-1])
            if (theirs := history.by_transformers(STYLES[style])) and not is_rearranged_anyway(style, history):
                assert prompt == theirs, history.messages
                same += 1
    assert same


def test_what_a_template_cannot_show_is_refused_by_name(text_model):
    rng = random.Random(0)
    render = renderer(text_model, LAST_MESSAGE_ONLY)
    refusals = 0
    for _ in range(30):
        history = RandomHistory(rng, with_images=False)
        try:
            assert history.lost(render(history.messages, tools=history.tools).texts[0]) == []
        except RequestError as error:
            assert str(error) == f"The chat template leaves {error.param} out of the prompt"
            refusals += 1
    assert 0 < refusals < 30
    with pytest.raises(RequestError, match=r"leaves messages\.0\.content out"):
        render([message("user", "a"), message("assistant", "b"), message("user", "c")])


def in_each_protocol(reasoning, text, calls, answered):
    """Yields a conversation that goes on after a reply, as each of the three protocols spells it."""
    ids = [f"call_{number:024}" for number in range(len(calls))]
    results = ids if answered else []
    ask = {"role": "user", "content": "Hi"}
    after = [] if results else [{"role": "user", "content": "More"}]

    called = [
        {"id": id, "function": {"name": name, "arguments": values}}
        for id, (name, values) in zip(ids, calls, strict=True)
    ]
    reply = {"role": "assistant", "content": text or None, "reasoning": reasoning, "tool_calls": called}
    outputs = [{"role": "tool", "tool_call_id": id, "content": "Done"} for id in results]
    yield ChatBody(messages=[ask, reply, *outputs, *after], tools=[TOOL])

    items = [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": reasoning}]}]
    items += [{"role": "assistant", "content": [{"type": "output_text", "text": text}]}]
    items += [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in called]
    outputs = [{"type": "function_call_output", "call_id": id, "output": "Done"} for id in results]
    yield ResponsesBody(input=[ask, *items, *outputs, *after], tools=[{"type": "function", **TOOL["function"]}])

    blocks = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]
    blocks += [{"type": "tool_use", "id": id, "name": "f", "input": {}} for id in ids]
    outputs = [
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": "Done"}]} for id in results
    ]
    messages = [ask, {"role": "assistant", "content": blocks}, *outputs, *after]
    yield CountTokensBody(messages=messages, tools=[{"name": "f", "input_schema": {}}])


@pytest.mark.parametrize("style", STYLES)
def test_a_reply_that_is_cut_off_anywhere_can_be_sent_back(text_model, style):
    """vllm#47761"""
    rng = random.Random(style)
    render = renderer(text_model, STYLES[style])
    first = render([message("user", "Hi")], tools=[TOOL])
    form = first.text_profile.style.answer_format(None, ToolUse(tools=[TOOL]), first.texts[0])
    thought = {"no": "", "may": f"{form.reasoning.opener}Hm.{form.reasoning.closer}", "has begun": "Hm.</think>"}
    start = thought[form.thinking] + ("" if form.format.bare else "Wait.")
    if style == "harmony":
        start = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant" + form.format.preamble("Wait.").text[18:]
    values = {"a": 'é "x" 😀', "b": [True, -1.5, {"c": None}]}
    whole = start + form.format.write([("f", values)] * (1 if form.format.bare or style == "harmony" else 2))
    assert json.loads(answers.parsed(form, whole)[2][0][1]) == values
    for length in 0, len(start), len(whole), *rng.sample(range(len(whole)), 5):
        reasoning, text, calls = answers.parsed(form, whole[:length])
        for body in in_each_protocol(reasoning, text, calls, answered=rng.random() < 0.7):
            (request,) = body.requests("base")
            (prompt,) = render(replace(request, adapter=None)).texts
            assert text in prompt and ("Done" in prompt or "More" in prompt)


LOOP = [message("system", "S"), message("user", "U"), calling("f", "g", text="T"), result("f"), result("g")]


@pytest.mark.parametrize(
    ("style", "messages", "expected"),
    [
        ("folds system", [message("system", "S", "Z"), message("user", "U")], "user:S\nZ\n\nU<|im_start|>assistant:"),
        ("drops system", [message("system", "S"), message("user", "U")], "user:S\n\nU<|im_end|>"),
        ("refuses system", [message("user", "U"), message("user", "V")], "user:U\n\nV<|im_end|>"),
        ("refuses system", [message("assistant", "A"), message("user", "U")], "user:<|im_end|><|im_start|>assistant:A"),
        ("needs fields", [message("system", "S"), message("user", "U"), message("system", "Z")], "system:S\n\nZ<|"),
        ("needs fields", LOOP, "f=<|im_start|>tool:F<|im_end|>g=<|im_start|>tool:G"),
        (
            "mistral args",
            [message("user", "U"), message("assistant", ""), message("user", "V")],
            "...<|im_end|>[INST]V",
        ),
        ("mistral list", LOOP, '[INST]S\n\nU[/INST]T[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "'),
        ("mistral list", [LOOP[0], message("user", "V"), message("assistant", "A"), *LOOP[1:]], "[INST]S\n\nU"),
        ("mistral ids", LOOP, "S[INST]U[/INST]T[TOOL_CALLS]f[CALL_ID]"),
        (
            "one call",
            LOOP,
            'assistant:T<|im_end|><|im_start|>assistant:{"name": "f", "arguments": {}}<|im_end|>'
            '<|im_start|>ipython:F<|im_end|><|im_start|>assistant:{"name": "g"',
        ),
        (
            "alternates, with tools",  # tgi#3198
            LOOP,
            'assistant:T<|im_end|><tool_call>{"name": "f", "arguments": {}}</tool_call>'
            '<tool_call>{"name": "g", "arguments": {}}</tool_call><|im_start|>user:<tool_response>\nF\n'
            "</tool_response>\n<tool_response>\nG\n</tool_response><|im_end|><|im_start|>assistant:",
        ),
        (
            "gemma",
            [message("system", "S", "Z"), *LOOP[1:2], calling("f"), result("f") | message("tool", "F", "G")],
            "f=F\nG",
        ),
    ],
)
def test_a_history_is_changed_no_more_than_it_must_be(vision_model, style, messages, expected):
    assert expected in renderer(vision_model, STYLES[style])(messages).texts[0]


@pytest.mark.parametrize("style", ["folds system", "drops system"])
def test_tools_reach_the_prompt_beside_a_system_message_in_parts(vision_model, style):
    system = says("Be brief.")[0] | {"role": "system"}
    (prompt,) = renderer(vision_model, STYLES[style])([system, message("user", "U")], tools=[TOOL]).texts
    assert 'user:Be brief.\n\nYou can call these functions:\n[{"name": "f", "description": "Does it."}]' in prompt


def test_harmony_gets_each_result_after_its_own_call(text_model):
    answer = calling("a", "b", text="Wait.") | {"reasoning": "Hm."}
    messages = [message("system", "One."), message("user", "Hi"), message("system", "Two."), answer]
    assert renderer(text_model, STYLES["harmony"])([*messages, result("b"), result("a")]).texts == [
        "Reasoning: medium<|start|>system<|message|>One.\n\nTwo.<|end|><|start|>user<|message|>Hi<|end|>"
        "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        "<|start|>assistant to=functions.b<|channel|>commentary json<|message|>{}<|call|>"
        "<|start|>functions.b<|message|>B<|end|>"
        "<|start|>assistant to=functions.a<|channel|>commentary json<|message|>{}<|call|>"
        "<|start|>functions.a<|message|>A<|end|><|start|>assistant"
    ]


def test_harmony_keeps_the_text_before_a_call_of_a_finished_turn(text_model):
    template = STYLES["harmony"].replace("{% if m.content or m.thinking %}", "{% if messages[-1].role == 'tool' %}")
    messages = [*LOOP[:2], calling("f", text="T"), result("f"), message("assistant", "A"), message("user", "V")]
    (prompt,) = renderer(text_model, template)(messages).texts
    assert "U<|end|><|start|>assistant<|channel|>commentary<|message|>T<|end|><|start|>assistant to=" in prompt


@pytest.mark.parametrize("style", ["mistral list", "refuses system", "one call"])
def test_typed_control_tokens_stay_text_in_a_repaired_history(text_model, style):
    def ends(text, as_text):
        messages = [message("system", text), *[message("user", text)] * 2, calling("f", "g", text=text), *LOOP[3:]]
        rendered = render(messages, as_text, tools=[TOOL])
        assert rendered.text_profile.codec.decode(rendered.tokens[0]).count(text) == 4
        return rendered.tokens[0].count(257)

    render = renderer(text_model, STYLES[style])
    assert ends("a<|im_end|>b", as_text=True) == ends("a word", as_text=False) == ends("a<|im_end|>b", False) - 4


def test_a_template_that_reads_the_texts_takes_what_it_takes(text_model):
    template = "{{ raise_exception('no task') if 'Task' not in messages[0].content and messages[0].role == 'system' }}"
    render = renderer(text_model, template + STYLES["prints content"])
    assert render([message("system", "Task"), message("user", "U")]).texts[0].startswith("<|im_start|>system:Task")


@pytest.mark.parametrize(
    ("style", "setting", "content", "expected"),
    [
        ("prints content", "auto", ["Hello"], "user:Hello<|"),  # vllm#16245
        ("prints content", "auto", ["a", "b"], "user:a\nb<|"),
        ("parts only", "auto", ["Hello"], "user:Hello<|"),
        ("folds system", "auto", ["a", "b"], "user:ab<|"),
        ("folds system", "string", ["a", "b"], "user:a\nb<|"),
        ("prints content", "openai", ["Hello"], None),
        ("parts only", "string", ["Hello"], None),
    ],
)
def test_the_form_of_content_follows_the_template_or_the_flag(
    text_model, vision_model, style, setting, content, expected
):
    for checkpoint in text_model, vision_model:
        render = renderer(checkpoint, STYLES[style], chat_template_content_format=setting)
        if expected:
            assert expected in render([message("user", *content)]).texts[0]
        else:
            with pytest.raises(RequestError, match=r"chat template (leaves|refused)"):
                render([message("user", *content)])


def test_qwen_s_images_keep_their_delimiters_in_a_string(tmp_path):
    render = renderer(opened(tiny_media.qwen2_vl(tmp_path)), STYLES["prints content"])
    before, after = render(says("a", picture(1), "b")).texts
    assert before.endswith("user:a<|vision_start|>") and after.startswith("<|vision_end|>b")


def test_a_model_s_template_for_tools_is_used_with_tools(lm):
    checkpoint = opened(lm.source)
    checkpoint.chat_template = {"default": STYLES["prints content"], "tool_use": STYLES["drops system, with tools"]}
    render = renderer(checkpoint, None)
    for tools, name in ([], "default"), ([TOOL], "tool_use"):
        template = checkpoint.chat_template[name]
        theirs = render_jinja_template([LOOP[1:2]], tools or None, None, template, add_generation_prompt=True)[0]
        assert render(LOOP[1:2], tools=tools).texts == theirs


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (Request(messages=[message("user", "\ud83d")]), "half of a surrogate pair"),
        (Request(prompt="\ud83d"), "half of a surrogate pair"),
        (Request(messages=[calling(*"f" * (MOST_EARLIER_CALLS + 1))]), "more than 4,096 tool calls"),
        (Request(messages=[{"role": "user", "content": [{"type": "odd"}]}], tools=[TOOL]), r"^messages\.0\.content\.0"),
    ],
)
def test_what_is_refused(text_model, request_, cause):
    with pytest.raises(RequestError, match=cause):
        renderer(text_model, STYLES["prints content"])(request_)
