"""Renders requests under any chat template, as the front end does, with no engine."""

from types import SimpleNamespace

from polyrank import Request
from polyrank.core.config import EngineConfig
from polyrank.core.frontend.prompt import PromptBuilder
from polyrank.core.frontend.text_profile import TextProfiles

_NO_CORE = SimpleNamespace(grammars=lambda *given: None)


def renderer(checkpoint, template, **settings):
    """Returns a function from a request, or its messages and other fields, to its `RenderedPrompt`."""
    config = EngineConfig(model=checkpoint.source, chat_template=template, **settings)
    profile = TextProfiles(checkpoint, config, None, _NO_CORE).base
    builder = PromptBuilder(config, checkpoint)

    def render(messages, as_text=False, **fields):
        request = messages if isinstance(messages, Request) else Request(messages=messages, **fields)
        return builder.render(request, profile, 1 << 20, as_text, b"")

    return render


def opened(folder):
    return EngineConfig(model=str(folder)).open_checkpoint()
