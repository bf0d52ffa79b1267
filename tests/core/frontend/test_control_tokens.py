"""Control tokens that are typed in messages stay text, under the server's or a tenant's setting."""

import base64
import json
import random
import re
import shutil

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from polyrank import RequestError
from polyrank.core.frontend.chat_template import ChatTemplate
from polyrank.core.frontend.control_tokens import ControlTokens
from polyrank.core.frontend.masking import render_conversation
from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.lora import rendering
from polyrank.structure.options import Tool
from polyrank.structure.style import ChatStyle, masked_message
from tests.support.engines import checked_engine
from tests.support.pictures import encoded, picture
from tests.support.serving import serving

SPECIAL = ["<|start|>", "<|end|>", "[INST]"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|user|>", "<result>", "</result>"]
ORDINARY = ["<table>", "polyrank", "\n\n"]
TEMPLATE = (
    "{{ note }}{% for t in tools or [] %}{{ t | tojson }}"
    "{% for key, value in t.function.parameters.items() %}<{{ key }}>{{ value }};{% endfor %}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }} {{ m.name }}"
    "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{% if m.role == 'tool' %}<result>{% endif %}"
    "{% for part in m.content.split('~') %}{{ part | replace('/no_think', '') | trim }}{% endfor %}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.arguments | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}"
)
WITHOUT_TOOLS = "{{ note }}{% for m in messages %}<|start|>{{ m.content | trim }}<|end|>{% endfor %}<result>"


def byte_tokenizer():
    vocabulary = {letter: number for number, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary | {"ab": 256}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(MARKERS + ORDINARY)
    return backend


def encoder(backend, source):
    codec = Tokenizer(backend, ())
    control_tokens = ControlTokens(codec, source, ())
    style = ChatStyle(source, None, "auto")
    template = ChatTemplate(lambda *given: rendering.render(source, *given), {}, [], lambda: {"user": ["string"]})

    def encode(messages, tools=(), note="", as_text=True):
        def conversation(mask):
            history, variables = style.conversation(style.history(messages, tools, mask))
            return history, variables | {"note": mask(note)}

        rendered = render_conversation(template, conversation, control_tokens if as_text else None)
        return (rendered.mask or codec).encode(rendered.texts[0], False)

    return encode


def conversation_of(text):
    parameters = {text(): text(), "properties": {text(): {"enum": [text()]}}}
    tool = Tool(function={"name": "f", "description": text(), "parameters": parameters})
    arguments = json.dumps({text(): [text()]}).replace("<", "\\u003c")
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    messages = [
        {"role": "system", "content": text()},
        {"role": "user", "name": text(), "content": [{"type": "text", "text": text()} for _ in range(2)]},
        {"role": "assistant", "content": text(), "reasoning": text(), "tool_calls": [call]},
        {"role": "tool", "content": text()},
    ]
    return messages, [tool], text()


@pytest.mark.parametrize("source", [TEMPLATE, WITHOUT_TOOLS], ids=["template's tools", "written tools"])
def test_no_string_adds_a_control_token_or_loses_its_text(source):
    backend = byte_tokenizer()
    encode = encoder(backend, source)
    control = set(map(backend.token_to_id, SPECIAL + MARKERS))
    generator = random.Random(0)

    def structure(tokens):
        return [token for token in tokens if token in control]

    def piece():
        token = generator.choice(SPECIAL + MARKERS)
        cut = generator.randrange(1, len(token))
        joint = generator.choice([" ~ ", "/no_think"])
        typed = [token, token[:cut], token[cut:], token[1:-1], token[:cut] + joint + token[cut:]]
        return generator.choice(typed if generator.random() < density else [*ORDINARY, "ab", " ", "a<b", "\U00017000"])

    expected = structure(encode(*conversation_of(lambda: "x"), as_text=False))
    outcomes = []
    for density in [0, 0.03, 0.1, 0.9] * 25:  # noqa: B007
        conversation = conversation_of(lambda: "".join(piece() for _ in range(generator.randint(1, 3))))
        on = encode(*conversation)
        off = encode(*conversation, as_text=False)
        assert structure(on) == expected
        assert backend.decode(on, False) == backend.decode(off, False)
        assert on.count(backend.token_to_id("<table>")) == off.count(backend.token_to_id("<table>"))
        assert (on == off) == (structure(off) == expected)
        outcomes.append(on == off)
    assert 30 < sum(outcomes) < 70


def test_an_answer_keeps_the_markers_of_its_leading_thought():
    backend = byte_tokenizer()
    encode = encoder(backend, TEMPLATE)
    for content in "<think>a</think>b", "<think>a":
        messages = [{"role": "assistant", "content": content}]
        assert encode(messages) == encode(messages, as_text=False)
    content = "<think>a<|end|></think>b</think>"
    for role, count in ("assistant", 1), ("user", 0):
        tokens = encode([{"role": role, "content": content}])
        assert [tokens.count(backend.token_to_id(text)) for text in ("</think>", "<|end|>")] == [count, 1]


def test_templates_that_escape_refuse_or_sort():
    backend = byte_tokenizer()
    source = (
        "{{ raise_exception('no ' + note) if '[INST]' in note or 'bad' in note }}"
        "{{ messages[0].content | tojson(ensure_ascii=True) }}{{ messages[0].get('more', {}) | dictsort }}<|end|>"
    )
    encode = encoder(backend, source)
    tokens = encode([{"role": "user", "content": "<|end|>"}], note="[INST]")
    assert backend.decode(tokens) == '"<|end|>"[]'
    with pytest.raises(RequestError, match="no <bad>"):
        encode([{"role": "user", "content": "x"}], note="<bad>")
    messages = [{"role": "user", "content": "\U00017000", "more": {"<": 1, "b": 2}}]
    assert encode(messages) == encode(messages, as_text=False)


class MarkedImage:
    name = "image"
    placeholder = "<image>"
    part_types = ("image",)
    precomputed = ()
    delimiters = ("", "")
    marker = re.compile(r"<\|image_\d+\|>")


def test_a_marker_goes_on_placing_its_image():
    codec = Tokenizer(byte_tokenizer(), ())
    template = ChatTemplate(
        lambda messages, _: messages[0]["content"], {}, [MarkedImage()], lambda: {"user": ["string"]}
    )
    message = {"content": [{"type": "image", "image": "<"}, {"type": "text", "text": "<|end|><|image_1|>b"}]}
    rendered = render_conversation(
        template, lambda mask: ([masked_message(message, mask)], {}), ControlTokens(codec, "", ())
    )
    assert [codec.decode(rendered.mask.encode(text, False), True) for text in rendered.texts] == ["<|end|>", "b"]
    assert rendered.parts[0].content["image"] == "<"


def test_a_token_across_the_slices_of_a_long_text_is_found_once():
    control_tokens = ControlTokens(Tokenizer(byte_tokenizer(), ()), "", ())
    for length in 65533, 65536:
        assert len(list(control_tokens.in_text("x" * length + "<|end|>" * 2))) == 2


@pytest.mark.parametrize("normalized", [False, True])
def test_neither_normalisation_nor_the_vocabulary_forms_a_control_token(normalized):
    pieces = [("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "▁</s>a")]
    backend = tokenizers.Tokenizer(models.Unigram(pieces, 0))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<unk>", AddedToken("</s>", normalized=normalized, rstrip=True)])
    encode = encoder(backend, "{{ messages[0].content }}</s> a")
    for content in "a</s>é", "a\uff1c/s>é":
        messages = [{"role": "user", "content": content}]
        assert encode(messages, as_text=False).count(1) == 2
        assert list(map(backend.id_to_token, encode(messages))) == [*"▁a</s>", "<unk>", "</s>", "a"]


def test_a_tenant_s_setting_on_each_route_and_under_an_adapter_s_own_text(lm, tmp_path):
    end = lm.processor.eos_token
    folder = shutil.copytree(lm.adapters["A"], tmp_path / "adapter")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ note }}{{ eos_token }}")
    messages = [{"role": "user", "content": f"a{end}b"}]
    with checked_engine(lm, []) as engine, serving(engine) as http:
        engine.add_adapter("own", folder)

        def post(path, **body):
            return http.post(path, json={"model": engine.name} | body).raise_for_status().json()

        def counts():
            own = post("/tokenize", model="own", messages=messages, chat_template_kwargs={"note": end})
            return [
                post("/v1/chat/completions", messages=messages, max_tokens=1)["usage"]["prompt_tokens"],
                post("/v1/responses", input=messages, max_output_tokens=16)["usage"]["input_tokens"],
                post("/v1/messages/count_tokens", messages=messages)["input_tokens"],
                own["count"],
                post("/tokenize", prompt=end)["count"],
            ]

        before = counts()
        assert http.put("/admin/tenants/default", json={"control_tokens": "text"}).json()["control_tokens"] == "text"
        assert [new - old for old, new in zip(before, counts(), strict=True)] == [
            typed * (len(end) - 1) for typed in (1, 1, 1, 2, 0)
        ]
        http.put("/admin/tenants/default", json={"control_tokens": None})
        assert counts() == before


def test_the_server_s_setting_with_a_token_split_over_parts_beside_an_image(vlm):
    tokenizer = vlm.processor.tokenizer
    typed = "<fake_token_around_image>"
    url = f"data:image/png;base64,{base64.b64encode(encoded(picture(0))).decode()}"
    image = {"type": "image_url", "image_url": {"url": url}}
    parts = [image, {"type": "text", "text": typed[:5]}, {"type": "text", "text": f"{typed[5:]}<image>"}]
    with checked_engine(vlm, [], control_tokens="text") as engine, serving(engine) as http:

        def tokens():
            return http.post("/tokenize", json={"messages": [{"role": "user", "content": parts}]}).json()["tokens"]

        on = tokens()
        http.put("/admin/tenants/default", json={"control_tokens": "tokens"})
        off = tokens()
    assert tokenizer.decode(on) == tokenizer.decode(off)
    assert len(on) - len(off) == len(typed) - 1
    assert f"{typed}<image>" in tokenizer.decode(on, skip_special_tokens=True)
