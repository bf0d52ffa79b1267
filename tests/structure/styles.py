"""Small chat templates, each as strict or as forgetful as one kind of published template."""

from tests.structure.templates import TEMPLATES

_ANSWER = "{{ '<|im_start|>assistant:' if add_generation_prompt }}"
_TOOLS = "{{ tools | tojson if tools }}"
_SYSTEM_APART = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}"
)
_ALTERNATE = "{{ raise_exception('roles must alternate') if (m.role == 'user') != (loop.index0 is even) }}"
_PARTS = "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}"
_EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}"
_TURN = "<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>"
_HERMES = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"


def _loop(body, over="messages"):
    return "{% for m in " + over + " %}" + body + "{% endfor %}"


def _mistral(user, calls, assistant="{{ m.content }}", head=""):
    """Calls and results are outside the alternation, and an id has nine characters."""
    return (
        _SYSTEM_APART
        + _loop(_ALTERNATE, "turns if m.role != 'tool' and not m.tool_calls")
        + head
        + _loop(
            "{% for id in m.tool_calls | map(attribute='id') | list + ([m.tool_call_id] if m.role == 'tool' else []) %}"
            "{{ raise_exception('an id has nine characters') if id | length != 9 }}{% endfor %}"
            "{% if m.role == 'user' %}[INST]" + user + "[/INST]{% elif m.tool_calls %}" + calls + "<|im_end|>"
            "{% elif m.role == 'assistant' %}" + assistant + "<|im_end|>"
            "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]"
            "{% else %}{{ raise_exception('no such role') }}{% endif %}",
            "turns",
        )
    )


MISTRAL = {
    # As v0.3's and Nemo's, it shows the system message only if the user spoke last, and no text beside calls.
    "mistral list": _mistral(
        "{{ system + '\n\n' if system and loop.last }}{{ '' + m.content }}",
        "[TOOL_CALLS] [{% for c in m.tool_calls %}{{ (c.function | tojson)[:-1] }}"
        """, "id": "{{ c.id }}"}{{ ', ' if not loop.last }}{% endfor %}]""",
        head=_TOOLS,
    ),
    # As Small 3.2's, it shows only a system message's first part, and no text beside calls.
    "mistral ids": _mistral(
        _EITHER,
        "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
        "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
        _EITHER,
        head="{{ system if system is string else system[0].text }}" + _TOOLS,
    ),
    # As Ministral 3's, it refuses an empty answer.
    "mistral args": _mistral(
        _EITHER,
        _EITHER + "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}"
        "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
        "{{ raise_exception('an answer needs text') if not m.content }}" + _EITHER,
        head="{{ system }}" + _TOOLS,
    ),
}

STYLES = {
    **TEMPLATES,
    **MISTRAL,
    "prints content": _loop(_TURN) + _ANSWER,
    "parts only": _loop("<|im_start|>{{ m.role }}:" + _PARTS + "<|im_end|>") + _ANSWER,
    "first part only": _loop(
        "{{ m.role }}:{% if m.role == 'user' %}" + _PARTS + "{% else %}{{ m.content[0].text }}{% endif %};"
    ),
    # As Gemma 3's, it puts a system message's first part in the first turn.
    "folds system": _SYSTEM_APART
    + _loop(
        _ALTERNATE + "<|im_start|>{{ m.role }}:"
        "{{ (system if system is string else system[0].text) + '\n\n' if system and loop.first }}" + _EITHER,
        "turns",
    )
    + _ANSWER,
    "refuses system": _loop("{{ raise_exception('no system') if m.role == 'system' }}" + _ALTERNATE + _TURN) + _ANSWER,
    "drops system": _loop(_TURN, "messages if m.role in ['user', 'assistant']") + _ANSWER,
    "drops system, with tools": _TOOLS + _loop(_TURN + _HERMES, "messages if m.role != 'system'") + _ANSWER,
    "alternates, with tools": _SYSTEM_APART
    + "{{ system }}"
    + _TOOLS
    + _loop(_ALTERNATE + _TURN + _HERMES, "turns")
    + _ANSWER,
    # As Llama 3's, it takes one call in a message, and no text beside it.
    "one call": _TOOLS
    + _loop(
        "{% if m.tool_calls %}{{ raise_exception('one call') if m.tool_calls | length > 1 }}"
        "<|im_start|>assistant:{{ m.tool_calls[0].function | tojson }}<|im_end|>"
        "{% else %}<|im_start|>{{ 'ipython' if m.role == 'tool' else m.role }}:{{ m.content }}<|im_end|>{% endif %}"
    )
    + _ANSWER,
    # It fails without the fields that a client may leave out, and without a question.
    "needs fields": "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    "{{ t.function.parameters.properties | list }}{% endfor %}"
    "{{ raise_exception('no question') if 'user' not in messages | map(attribute='role') }}"
    + _loop(
        "{{ raise_exception('system goes first') if m.role == 'system' and not loop.first }}"
        "{{ m.name + '=' if m.role == 'tool' }}" + _TURN + _HERMES
    )
    + _ANSWER,
    "tools in a field": _loop(_TURN + "{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}") + _ANSWER,
}
LAST_MESSAGE_ONLY = "{{ messages[-1].content }}"
