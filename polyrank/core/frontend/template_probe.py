"""Finds out what a chat template takes, by rendering stand-ins for conversations.

It finds the forms of content once for each template, and the repairs once for each outline (`outline.py`).
"""

import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, get_args

from cachetools import LRUCache

from polyrank.cancellation import checkpoint
from polyrank.core.frontend.chat_template import (
    ChatTemplate,
    ContentForm,
    ContentForms,
    Render,
    TemplateRefusalError,
)
from polyrank.core.frontend.outline import Outline, shown_tags, tag
from polyrank.errors import RequestError
from polyrank.lora import rendering
from polyrank.sandbox import Sandbox, SandboxError
from polyrank.structure.formats.base import Message
from polyrank.structure.options import Tool
from polyrank.structure.repairs import Repair, Repairs
from polyrank.structure.style import ChatStyle, check_earlier_calls

_Value = TypeVar("_Value")

_FINDINGS = 1 << 14  # of some hundred bytes each
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "name", "arguments": {}}}
_OWN_FIELDS: dict[str, Message] = {
    "call": {"role": "assistant", "tool_calls": [_CALL]},
    "tool": {"tool_call_id": _CALL["id"], "name": "name"},
}
# For each role, the shortest conversation in which templates allow it.
_SAMPLES = {
    "user": ["user"],
    "system": ["system", "user"],
    "assistant": ["user", "assistant", "user"],
    "tool": ["user", "call", "tool"],
}


class SandboxedProbe:
    """Renders with an adapter's template. All the renderings of one probe share the time limit of a single prompt."""

    def __init__(self, sandbox: Sandbox, template: str, seconds: float) -> None:
        self._sandbox = sandbox
        self._template = template
        self._seconds = seconds
        self._seconds_left = seconds

    def __call__(self, conversation: Sequence[Message], variables: Mapping[str, Any]) -> str:
        refusal = "The chat template refused these messages: when it is tried on stand-ins for them"
        if self._seconds_left <= 0:
            problem = f"it needs more than the limit of {self._seconds:g} s of processor time"
            raise RequestError(f"{refusal}, {problem}", "messages")
        try:
            text, seconds = self._sandbox.call(
                rendering.try_rendering, self._template, conversation, variables, seconds=self._seconds
            )
        except SandboxError as error:
            raise RequestError(f"{refusal}, {error}", "messages") from error
        self._seconds_left -= seconds
        if text is None:
            raise ValueError("it refuses the stand-ins")
        return str(text)


class Findings:
    """What the probes of all templates have found, by a digest of what they were asked."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._found: LRUCache[bytes, Any] = LRUCache(_FINDINGS)

    def of(self, question: Any, find: Callable[[], _Value]) -> _Value:
        key = hashlib.sha256(repr(question).encode()).digest()
        with self._lock:
            found: _Value | None = self._found.get(key)
        if found is None:
            found = find()
            with self._lock:
                self._found[key] = found
        return found


class _Trial(NamedTuple):
    refused: bool = False
    missing: str | None = None  # the path of a text that the prompt lacks

    @property
    def passed(self) -> bool:
        return not (self.refused or self.missing)


class TemplateProbe:
    """The probes of one template, whose `variables` hold for every request. `new_render` starts a probe."""

    def __init__(
        self, source: str, variables: Mapping[str, Any], new_render: Callable[[], Render], findings: Findings
    ) -> None:
        self._identity = hashlib.sha256(ascii([source, variables]).encode()).digest()
        self._variables = {"add_generation_prompt": True, **variables}
        self._new_render = new_render
        self._findings = findings

    def content_forms(
        self, unclear: Sequence[ContentForm], preferred: ContentForm | None, forced: bool
    ) -> ContentForms:
        """Returns the forms in which each role's content goes to the template.

        They are `unclear` if the template shows a user's text in neither form. A role that can have the `preferred`
        form has only that. If it is `forced`, a user's message has it in any case.
        """
        found = self._findings.of(self._identity, self._find_forms)
        forms: dict[str, Sequence[ContentForm]] = {}
        for role in found:
            taken = found[role] or forms.get("user", unclear)
            forms[role] = [preferred] if preferred and (preferred in taken or (forced and role == "user")) else taken
        return forms

    def choices(
        self,
        template: ChatTemplate,
        style: ChatStyle,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        scope: bytes,
    ) -> list[Repairs]:
        """Returns the sets of repairs to render a conversation with, until one is not refused.

        It refuses a conversation of which the template leaves something out, however that is repaired.
        """
        check_earlier_calls(messages)
        outline = Outline(messages, tools)

        def search() -> tuple[_Trial, Repairs | None]:
            return _Search(template, style, outline, variables, self._new_render()).run()

        question = self._identity, scope, outline.messages, outline.tools, variables
        as_given, needed = self._findings.of(question, search)
        if needed is None and as_given.missing:
            raise RequestError(f"The chat template leaves {as_given.missing} out of the prompt", as_given.missing)
        # A template that reads the texts may refuse an outline, and yet take the conversation as it is.
        choices: list[Repairs] = [frozenset()] if as_given.refused else []
        return choices if needed is None else [*choices, needed]

    def _find_forms(self) -> dict[str, list[ContentForm]]:
        render = self._new_render()
        found: dict[str, list[ContentForm]] = {}

        def message(kind: str, text: str, form: ContentForm | None = None) -> Message:
            fields = {"role": kind, **_OWN_FIELDS.get(kind, {})}
            form = form or (found[fields["role"]] or found["user"] or ["string"])[0]
            return {**fields, "content": text if form == "string" else [{"type": "text", "text": text}]}

        def takes(role: str, form: ContentForm) -> bool:
            sample = [
                message(kind, tag(0), form) if kind == role else message(kind, "" if kind == "call" else "Hi")
                for kind in _SAMPLES[role]
            ]
            try:
                return 0 in shown_tags(render(sample, self._variables))
            except rendering.TEMPLATE_ERRORS:
                return False

        for role in _SAMPLES:
            found[role] = [form for form in get_args(ContentForm) if takes(role, form)]
        return found


class _Search:
    """Looks for the least repairs with which a template shows all of an outline.

    It adds one repair after another until the outline passes, and then takes back each that it can do without.
    """

    def __init__(
        self, template: ChatTemplate, style: ChatStyle, outline: Outline, variables: Mapping[str, Any], render: Render
    ) -> None:
        self._template = template
        self._style = style
        self._outline = outline
        self._history = style.history(outline.messages, outline.tools)
        self._variables = variables
        self._render = render
        self._trials: list[tuple[Any, _Trial]] = []  # most repairs change nothing, and need no rendering

    def run(self) -> tuple[_Trial, Repairs | None]:
        """Returns how the outline fares as it is, and the repairs that it needs, or None if none are enough."""
        as_given = self._trial(frozenset())
        order = list(Repair)
        growing = (frozenset(order[:count]) for count in range(len(order) + 1))
        needed = next((repairs for repairs in growing if self._trial(repairs).passed), None)
        if needed:
            for repair in 2 * order[::-1]:  # twice, since one may have been needed only beside another
                if repair in needed and self._trial(needed - {repair}).passed:
                    needed -= {repair}
        return as_given, needed

    def _trial(self, repairs: Repairs) -> _Trial:
        checkpoint()
        continues = bool(self._variables.get("continue_final_message"))
        conversation = self._style.conversation(self._history, repairs, continues)
        for earlier, trial in self._trials:
            if earlier == conversation:
                return trial
        messages, variables = conversation
        try:
            texts, _ = self._template.render(messages, {**self._variables, **variables}, self._render)
            trial = _Trial(missing=self._outline.first_missing(" ".join(texts)))
        except TemplateRefusalError:
            trial = _Trial(refused=True)
        self._trials.append((conversation, trial))
        return trial
