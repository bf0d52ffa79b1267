"""Small chat templates that write calls and thoughts as each family's own do."""

from transformers.utils.chat_template_utils import render_jinja_template

from polyrank.structure.options import ToolUse
from polyrank.structure.repairs import Repair
from polyrank.structure.style import ChatStyle

_TOOLS = "{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }};{% endfor %}"

# The thought is opened in the prompt. Objects and arrays are JSON, and all else is as Python prints it.
QWEN_XML = _TOOLS + (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ '\n' if not loop.first else '\n\n' if m.content }}"
    "<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for key, value in c.function.arguments.items() %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n<think>\n{{ '\n</think>\n\n' if enable_thinking is false }}"
)


def _glm(gap):
    """A string is printed as it is, and all else as JSON. The model opens its own thought."""
    return _TOOLS + (
        "{% for m in messages %}<|im_start|>{{ m.role }}"
        "{% if m.role == 'assistant' %}GAP<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{% if m.content %}GAP{{ m.content }}{% endif %}"
        "{% for c in m.tool_calls %}GAP<tool_call>{{ c.function.name }}GAP"
        "{% for key, value in c.function.arguments.items() %}<arg_key>{{ key }}</arg_key>GAP"
        "<arg_value>{{ value if value is string else value | tojson }}</arg_value>GAP{% endfor %}"
        "</tool_call>{% endfor %}<|im_end|>{% endfor %}"
        "<|im_start|>assistant{% if enable_thinking is false %}GAP<think></think>{% endif %}"
    ).replace("GAP", "{{ '" + gap + "' }}")


# Results go into the model's own turn, which stays open after them unless the calls came with content.
# A system message and a result are printed as they are given.
GEMMA4 = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for key, item in v | dictsort %}{{ key }}:{{ show(item) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is iterable %}[{% for item in v %}{{ show(item) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    f"{_TOOLS}"
    "{% set turn = namespace(open=false) %}{% for m in messages if m.role != 'tool' %}"
    "{% if not turn.open %}<|turn>{{ m.role }}\n{% endif %}"
    "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}<tool_call|>"
    "{% endfor %}{% for c in m.tool_calls %}{% for r in messages if r.tool_call_id == c.id %}"
    "<|tool_response>{{ c.function.name }}={{ r.content }}{% endfor %}{% endfor %}"
    "{{ m.content if m.content is string or m.role == 'system' else m.content | map(attribute='text') | join }}"
    "{% set turn.open = m.tool_calls and not m.content %}{{ '<turn|>' if not turn.open }}{% endfor %}"
    "{% if messages[-1].role != 'tool' %}<|turn>assistant\n{% endif %}"
)

# It shows the first system message and a message's first call, and takes a result for that of the latest call.
HARMONY = _TOOLS + (
    "Reasoning: {{ reasoning_effort | default('medium') }}{% set latest = namespace(name='') %}"
    "{% for m in messages %}{% if m.tool_calls is defined %}{% set latest.name = m.tool_calls[0].function.name %}"
    "{{ raise_exception('both content and thinking') if m.content and m.thinking }}"
    "{% if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}"
    "<|end|>{% endif %}<|start|>assistant to=functions.{{ latest.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ latest.name }}<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'user' or loop.first %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}<|start|>assistant"
)


def _turns(head, after_content):
    turn = "<|im_start|>{{ m.role }}:{{ m.content }}" + after_content + "<|im_end|>"
    return head + "{% for m in messages %}" + turn + "{% endfor %}<|im_start|>assistant:"


# These two list the tools, but leave earlier calls out.
LFM2 = _turns("List of tools: [" + _TOOLS + "]", "")
GRANITE = _turns("<|start_of_role|>" + _TOOLS + "To call one, write <|tool_call|>", "")

_CHECKED_ID = "{{ raise_exception('an id has nine characters') if c.id | length != 9 }}"
MISTRAL = _turns(
    _TOOLS + "Think within [THINK] and [/THINK]",
    "{% for c in m.tool_calls %}" + _CHECKED_ID + "[TOOL_CALLS]{{ c.function.name }}[ARGS]"
    "{{ c.function.arguments | tojson }}{% endfor %}",
)
MISTRAL_LIST = _turns(
    _TOOLS,
    "{% for c in m.tool_calls %}" + _CHECKED_ID + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
    """{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ']' if loop.last }}{% endfor %}""",
)

TEMPLATES = {
    "qwen": QWEN_XML,
    "glm": _glm(""),
    "glm lines": _glm("\n"),
    "gemma": GEMMA4,
    "harmony": HARMONY,
    "lfm2": LFM2,
    "granite": GRANITE,
    "mistral": MISTRAL,
    "mistral list": MISTRAL_LIST,
}


def style_of(family):
    return ChatStyle(TEMPLATES[family], None, "auto")


def arranged(style, messages, tools=()):
    """The messages and variables for a template, with ids that Mistral's take."""
    return style.conversation(style.history(messages, ToolUse(tools=tools).tools), frozenset({Repair.SHORTEN_IDS}))


def prompt_of(family, messages, tools=()):
    history, variables = arranged(style_of(family), messages, tools)
    return render_jinja_template([history], chat_template=TEMPLATES[family], **variables)[0][0]
